"""Hugging Face checkpoints: a folder with config.json and safetensors files, float or quantized."""
