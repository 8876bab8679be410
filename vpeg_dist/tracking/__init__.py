"""MLflow integration: runs, the model registry and the pyfunc entry point."""
