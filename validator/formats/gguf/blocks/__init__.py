"""Block types: their layouts, and their codecs in Python."""
