"""Fuzzy clustering of grey levels."""
