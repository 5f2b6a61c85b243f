"""Reading a GGUF file: headers, shards and tensor types."""
