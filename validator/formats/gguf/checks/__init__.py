"""The steps for GGUF models. Only this part of the format makes findings."""
