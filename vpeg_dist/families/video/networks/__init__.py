"""Networks that take frames as input: disentanglers, appearance losses and a classifier."""
