"""The float view of a model: what it computes once quantization, casts and fusions are taken out."""
