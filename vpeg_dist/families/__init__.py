"""The registry of model families, what they share, and one package for each."""
