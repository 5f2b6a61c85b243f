"""Rules that only safetensors checkpoints need."""
