# Compare the two critics with no critic. Trials are ranked on the two development classes.
#   vpeg search tune/critic.yaml data=DIR out=DIR
recipe: penn_keypoints
name: critic
method: grid
steps: 800
generalise: true
development: [tennis_forehand, baseball_swing]
classes:
  train: [golf_swing, pullup, tennis_serve, tennis_forehand, baseball_swing]
  test: [baseball_pitch]
validation: {times: 1}
space:
  critic: [none, discriminator, energy]
