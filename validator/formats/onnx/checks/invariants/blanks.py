"""Weights that hold one value throughout. With a source, the `weights` step judges them instead."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from validator.formats.onnx.checks.invariants.scope import Scope
from validator.formats.onnx.file.model import Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import CONV, CONV_TRANSPOSE, Layer, Layers
from validator.report import Finding, Severity
from validator.steps.contents import Matrix, constant_weights, spread

# Rows. A table with fewer is one of segment types, which is zero in models that were trained on one segment.
_SMALLEST_VOCABULARY = 16


def check(scope: Scope) -> Iterator[Finding]:
    has_source = scope.source is not None
    layers = scope.model.derived(Layers)
    matrices: dict[Value, Matrix] = {}
    quantized: dict[Value, Matrix] = {}
    weights = [(layer, weight) for layer in layers.all for weight in _weights_of(layer)]
    for layer, weight in spread(weights, has_source=has_source):
        matrices[weight.stored] = _as_matrix(weight, may_be_constant=_may_be_constant(layer, weight, layers))
        if weight.is_quantized:
            quantized[weight.stored] = matrices[weight.stored]
    # The tables that stay float can outweigh all the codes, so those are also judged on their own.
    of_codes = constant_weights(quantized.values(), has_source=has_source)
    errors = [finding for finding in of_codes if finding.severity is Severity.ERROR]
    yield from errors or constant_weights(matrices.values(), has_source=has_source)


def _weights_of(layer: Layer) -> list[Constant]:
    if layer.weight is not None:
        weights = [layer.weight]
    elif layer.kind in traits.RECURRENCES:
        weights = [layer.operands[slot] for slot in (1, 2) if slot in layer.operands]
    elif layer.kind == "Gather" and 0 in layer.operands:
        weights = [layer.operands[0]]
    else:
        weights = []
    return [weight for weight in weights if weight.tensor.readable and weight.tensor.size]


def _as_matrix(weight: Constant, *, may_be_constant: bool) -> Matrix:
    """The stored codes are read, packed as they are: blank codes with sound scales still decode to varied values."""
    tensor = weight.tensor
    return Matrix(tensor.name, weight.shape, tensor.flat, tensor.size, may_be_constant)


def _may_be_constant(layer: Layer, weight: Constant, layers: Layers) -> bool:
    if layer.kind == "Gather":
        return prod(weight.shape[:1]) < _SMALLEST_VOCABULARY
    is_pooling = layer.kind in (CONV, CONV_TRANSPOSE) and 1 in weight.shape[:2]
    return is_pooling or _ends_adapter(layer, layers)


def _ends_adapter(layer: Layer, layers: Layers) -> bool:
    """Tell whether a layer widens again what a layer without a bias has just narrowed, as LoRA's B does."""
    data = layers.origin(layer.data)
    if data is None or layer.weight is None:
        return False
    before = layers.at(data.producer)
    if before is None or before.weight is None or before.biases:
        return False
    return before.channels < min(prod(before.channel_shapes().inputs), layer.channels)
