"""Evaluation of video models: metrics, compared methods, scoring and images."""
