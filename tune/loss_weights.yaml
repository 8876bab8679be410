# Search the four weights of Eq. 14 and that of the energy score. A weight of 0 disables a loss.
#   vpeg search tune/loss_weights.yaml data=DIR out=DIR
# Trials train on the paper's three classes, and are ranked on the two development classes.
recipe: penn_keypoints
name: loss_weights
method: optuna
trials: 24
steps: 800
generalise: true
development: [tennis_forehand, baseball_swing]
classes:
  train: [golf_swing, pullup, tennis_serve, tennis_forehand, baseball_swing]
  test: [baseball_pitch]
validation: {times: 3}
space:
  loss.reconstruction: {low: 0.3, high: 3, log: true}
  loss.variance: [0, 0.0001, 0.001, 0.01]
  loss.discriminator: {low: 0.1, high: 3, log: true}
  loss.generator: [0, 0.001, 0.01, 0.1]
  loss.energy: [0, 0.3, 1]
