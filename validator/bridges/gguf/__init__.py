"""From a checkpoint to GGUF: what llama.cpp's converter makes of each tensor, setting and token."""
