"""Pairs each weight of the source with its counterpart in the quantized checkpoint."""
