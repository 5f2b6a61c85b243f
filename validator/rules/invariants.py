"""Rules of the `invariants` step."""
