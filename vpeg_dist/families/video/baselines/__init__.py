"""Baseline models that predict pixels directly."""
