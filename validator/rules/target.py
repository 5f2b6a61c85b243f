"""Rules of the `target` step."""
