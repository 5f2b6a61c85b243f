"""The `outputs` step for GGUF, which runs the file itself in llama.cpp."""
