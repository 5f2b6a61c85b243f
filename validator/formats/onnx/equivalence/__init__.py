"""Shows whether two ONNX graphs compute the same. docs/internals/graph.md describes the method."""
