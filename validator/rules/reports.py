"""Rules of the `reports` step."""
