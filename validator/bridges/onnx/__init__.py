"""From a checkpoint to ONNX: which tensor each constant of an export stands for, and whether it is in its place."""
