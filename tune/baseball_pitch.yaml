# The paper's unseen-class experiment (4.6), with every control and three seeds.
#   vpeg holdout tune/baseball_pitch.yaml data=DIR out=DIR
recipe: penn_keypoints
name: baseball_pitch
held_out: [baseball_pitch]
seeds: [0, 1, 2]
development: [tennis_forehand, baseball_swing]
classes:
  train: [golf_swing, pullup, tennis_serve]
