"""The `graph` step."""
