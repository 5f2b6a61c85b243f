"""Rules for what one file can show about itself, without a source."""
