"""Settings schemas and their loader. No module here imports torch, Ray or MLflow."""
