"""Follows llama.cpp's converter from a checkpoint to a GGUF file, and back."""
