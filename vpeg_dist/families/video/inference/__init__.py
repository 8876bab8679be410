"""Inference for video models: the frame codec, the forecaster and the model classes."""
