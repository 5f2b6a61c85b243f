"""What the traces that a quantizer leaves in a file say about its rounding, and about its biases."""

from __future__ import annotations

import re
from functools import cache, partial

from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import Layers
from validator.formats.onnx.schemes import operator_of
from validator.formats.onnx.schemes.linear import QUANTIZERS
from validator.formats.onnx.schemes.producer import Producer, producer_of
from validator.formats.onnx.schemes.site import Family
from validator.weights.correspond import Quantizer
from validator.weights.pair import Rounding

# What onnxruntime's static and dynamic quantizers add to a weight's name. Quark does too, whether it tunes or not.
_SUFFIX = "_quantized"
# Its weight-only quantizers keep the producer. Their GPTQ goes through Neural Compressor, which writes `_Q4G32`.
_WEIGHT_ONLY_SUFFIX = re.compile(r"_(Q\d|Bnb4)$")


def rounding_of(producer: Producer, weight: Constant) -> Rounding:
    """A later tool can tune the codes and keep the names, so no ONNX file promises outright to round to nearest."""
    if weight.site is None or producer is Producer.QUARK:
        return Rounding.UNKNOWN
    name = weight.stored.name
    if producer is Producer.ONNXRUNTIME and name.endswith(_SUFFIX):
        return Rounding.USUALLY_NEAREST
    zero = weight.site.zero_point
    is_hqq = zero is not None and zero.tensor is not None and zero.tensor.dtype.is_float
    if _WEIGHT_ONLY_SUFFIX.search(name) and not is_hqq:
        return Rounding.USUALLY_NEAREST
    return Rounding.UNKNOWN


def quantizer_of(layers: Layers) -> Quantizer:
    corrects_biases = producer_of(layers.model) is not Producer.ONNXRUNTIME
    return Quantizer(is_calibrated=cache(partial(_is_calibrated, layers)), corrects_biases=corrects_biases)


def _is_calibrated(layers: Layers) -> bool:
    for node in layers.nodes:
        operator = operator_of(node)
        if node.op in QUANTIZERS or (operator and operator.family in (Family.QOPERATOR, Family.BLOCK_FLOAT)):
            return True
    return False
