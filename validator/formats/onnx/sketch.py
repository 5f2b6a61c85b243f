"""An ONNX model's sketch, for pairing by content."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant, Constants
from validator.formats.onnx.schemes import sites
from validator.formats.onnx.schemes.linear import QUANTIZERS
from validator.formats.onnx.schemes.producer import Producer, producer_of
from validator.formats.sketch import MAX_SAMPLES, RUN_LENGTH, Sample, Sketch, sample_of


def sketch(model: OnnxModel) -> Sketch:
    inputs = frozenset(value.name for value in model.graph.inputs if value.tensor is None)
    outputs = frozenset(value.name for value in model.graph.outputs)
    operators = Counter(node.op for node in model.nodes if node.op != "Cast")  # converting to float16 adds casts
    samples = tuple(islice(_samples(model), MAX_SAMPLES))
    return Sketch((inputs, outputs), frozenset(operators.items()), samples, model.is_quantized)


def _samples(model: OnnxModel) -> Iterator[Sample]:
    seen = set()
    # Bias correction needs fixed ranges, and onnxruntime's quantizer has none of it.
    may_be_corrected = producer_of(model) is not Producer.ONNXRUNTIME and any(
        node.op in QUANTIZERS for node in model.nodes
    )
    for weight in _weights(model):
        is_calibrated = (weight.is_quantized or may_be_corrected) and max(weight.shape, default=1) == weight.size
        if weight.stored in seen or weight.size < RUN_LENGTH or is_calibrated:
            continue
        seen.add(weight.stored)
        with suppress(*DECODE_ERRORS):
            yield sample_of((weight.unrounded or weight).open())


def _weights(model: OnnxModel) -> Iterator[Constant]:
    """Yield the constants as the operators that compute with them see them, without scales and zero points."""
    constants = model.derived(Constants)
    sites_by_node = model.derived(sites)
    scales = {site.scale for of_node in sites_by_node.values() for site in of_node}
    for node in model.nodes:
        if node in constants.absorbed:
            continue
        codes = {site.data: site for site in sites_by_node.get(node, ())}
        for value in node.inputs:
            if value is None or value in scales:
                continue
            constant = constants.decoded(codes[value]) if value in codes else constants.get(value)
            if constant is not None and constant.is_weight:
                yield constant
