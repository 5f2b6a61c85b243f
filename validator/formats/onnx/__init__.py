"""ONNX files: reading, the graph index, quantization schemes, and matching a model to its source."""
