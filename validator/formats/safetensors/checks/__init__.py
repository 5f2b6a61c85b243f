"""The steps for checkpoints. Only this package makes findings."""
