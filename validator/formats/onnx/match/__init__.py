"""Which layer and which constant of a quantized model stands for which of its source."""
