"""Execution on Ray: clusters, resource plans, training workers, the index service and tuning."""
