"""Rules of the `metadata` step."""
