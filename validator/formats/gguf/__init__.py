"""GGUF files: headers, shards, tensor types and their codecs."""
