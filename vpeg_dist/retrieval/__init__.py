"""Retrieval keys, FAISS shards and the example selection rules. No module imports torch."""
