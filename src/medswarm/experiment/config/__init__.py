"""Settings, recipes, and the rules of `auto`."""
