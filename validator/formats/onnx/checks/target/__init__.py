"""The `target` step for ONNX."""
