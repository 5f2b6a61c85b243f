"""Rules of the `auxiliary` step."""
