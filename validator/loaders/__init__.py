"""What llama.cpp and transformers do with a file. The facts are in `data/`, which `scripts/loaders` writes."""
