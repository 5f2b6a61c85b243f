"""Rules of the `fuzzy` step."""
