"""Metrics, statistics, explanations and the report."""
