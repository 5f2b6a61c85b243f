"""What the names that a quantizer leaves in a file say about its rounding."""

from __future__ import annotations

import re

from validator.formats.onnx.match.operands import Operand, Role
from validator.weights.pair import Rounding

# What onnxruntime's quantizers add to a weight's name: static and dynamic, MatMulNBits in its two forms, and
# MatMulBnb4. Its GPTQ goes through Neural Compressor, which writes `_Q4G32`.
_NEAREST_SUFFIX = re.compile(r"(_quantized|_Q\d|_Bnb4)$")


def rounding_of(operand: Operand) -> Rounding:
    found = operand.found
    if operand.role is not Role.WEIGHT or found is None:
        return Rounding.UNKNOWN
    return Rounding.UNKNOWN
