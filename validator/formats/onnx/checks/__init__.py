"""The steps for ONNX models. Only this part of the format makes findings."""
