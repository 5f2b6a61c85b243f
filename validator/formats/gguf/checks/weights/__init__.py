"""Is each tensor of a GGUF model identical to its source, or a faithful encoding of it?"""
