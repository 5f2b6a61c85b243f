"""What the traces that a quantizer leaves in a file say about its rounding."""

from __future__ import annotations

import re

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.match.operands import Operand, Role
from validator.weights.pair import Rounding

# What onnxruntime's static and dynamic quantizers write as the producer, and add to a weight's name.
_PRODUCER = "onnx.quantize"
_SUFFIX = "_quantized"
# Its weight-only quantizers keep the producer. Their GPTQ goes through Neural Compressor, which writes `_Q4G32`.
_WEIGHT_ONLY_SUFFIX = re.compile(r"_(Q\d|Bnb4)$")
# Quark uses onnxruntime's names, whether it tunes or not.
_TUNING_PRODUCER = "quark"


def rounding_of(model: OnnxModel, operand: Operand) -> Rounding:
    """A later tool can tune the codes and keep the names, so no ONNX file promises outright to round to nearest."""
    weight = operand.found
    if operand.role is not Role.WEIGHT or weight is None or weight.site is None:
        return Rounding.UNKNOWN
    producer = str(model.proto.producer_name)
    if producer.startswith(_TUNING_PRODUCER):
        return Rounding.UNKNOWN
    name = weight.stored.name
    if producer == _PRODUCER and name.endswith(_SUFFIX):
        return Rounding.USUALLY_NEAREST
    zero = weight.site.zero_point
    is_hqq = zero is not None and zero.tensor is not None and zero.tensor.dtype.is_float
    if _WEIGHT_ONLY_SUFFIX.search(name) and not is_hqq:
        return Rounding.USUALLY_NEAREST
    return Rounding.UNKNOWN
