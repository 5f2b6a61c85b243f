"""Rules of the `graph` step."""
