"""Hyperparameter searches and hold-out studies, with their statistics and reports."""
