"""The LightningDataModules, and their batches."""
