"""What llama.cpp's convert_hf_to_gguf.py does to the tensors of each architecture."""
