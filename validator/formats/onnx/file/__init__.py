"""Reading an ONNX file into an index of its graphs, with the weights left on disk."""
