"""Networks, their LightningModules, and scikit-learn estimators."""
