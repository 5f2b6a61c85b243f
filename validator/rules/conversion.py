"""Rules for a model that is checked against the checkpoint that it was converted from."""
