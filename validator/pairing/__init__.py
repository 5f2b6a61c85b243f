"""From paths to pairs of a quantized model and its source."""
