"""The quantization methods. A new one is a file here and a line in `methods.METHODS`."""
