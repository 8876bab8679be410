"""Layers, losses, random streams and samplers that the model families share."""
