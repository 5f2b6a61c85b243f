"""Rules of the `gguf` step."""
