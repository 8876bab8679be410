"""Evaluation code shared by all model families: statistics, HTML pages and reports."""
