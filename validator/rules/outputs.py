"""Rules of the `outputs` step."""
