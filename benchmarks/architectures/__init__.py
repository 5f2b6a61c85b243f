"""Tiny pairs of every architecture that llama.cpp converts, and what is generated from them."""
