"""Configuration, run directories, cross-validation and search."""
