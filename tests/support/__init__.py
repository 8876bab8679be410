"""Synthetic data, pipelines and process control that several test modules share."""
