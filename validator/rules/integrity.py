"""Rules of the `integrity` step."""
