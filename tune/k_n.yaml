# Search the example count K and the training sample count N. The paper's Table 3 covers K = 2 to 7.
#   vpeg search tune/k_n.yaml data=DIR out=DIR
# Trials train on the paper's three classes, and are ranked on the two development classes.
recipe: penn_keypoints
name: k_n
method: grid
steps: 800
generalise: true
development: [tennis_forehand, baseball_swing]
classes:
  train: [golf_swing, pullup, tennis_serve, tennis_forehand, baseball_swing]
  test: [baseball_pitch]
validation: {times: 2}
space:
  examples.k: [2, 3, 4, 5, 6, 7, 10, 20, 40, 80]
  samples.n: [5, 20]
