# Hold out each class in turn, and train on all the others.
#   vpeg holdout tune/leave_one_out.yaml data=DIR out=DIR
# For another data type, add recipe=NAME or recipe=FILE.yaml.
recipe: penn_keypoints
name: leave_one_out
seeds: [0]
development: [tennis_forehand, baseball_swing]
