"""Cohorts: their sources, audit, folds and cache."""
