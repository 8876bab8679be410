"""Errors, terminal output, logging, registries and process configuration."""
