"""llama.cpp's own codecs, in a child process."""
