"""Rules about the source: whether there is one, and whether it can serve."""
