"""The commands prepare, train, evaluate and predict, each as a sequence of stages."""
