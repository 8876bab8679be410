"""Predictors of motion features, and their critics."""
