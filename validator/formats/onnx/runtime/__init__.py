"""Running ONNX models: their inputs, the copies that are run, and the child process that runs them."""
