"""The decoded weights of a quantized model, as values for the tensors of its source."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from validator.formats.onnx.constants import DECODE_ERRORS
from validator.formats.onnx.counterparts import counterparts
from validator.formats.onnx.graph import OnnxModel, Value
from validator.formats.onnx.operands import Operand, Role
from validator.metrics.factors import fit
from validator.metrics.rounding import Comparison
from validator.tensors.lazy import Array, Lazy, Mapped


class Replacements(NamedTuple):
    arrays: dict[Value, Lazy]
    """Each in its source tensor's own shape, with folding, smoothing and equalization undone."""
    undecoded: list[str]
    """Quantized weights that could not be put in."""


def decoded_weights(source: OnnxModel, quantized: OnnxModel) -> Replacements:
    pairs = counterparts(source, quantized)
    arrays: dict[Value, Lazy] = {}
    undecoded = [constant.stored.name for constant in pairs.unclaimed if constant.is_quantized and constant.size > 1]
    for operand in pairs.operands:
        found, ours = operand.found, operand.source
        # A bias is stored far more finely than the sums that it is added to, so the source's serves.
        if found is None or operand.role is Role.BIAS or ours.stored in arrays:
            continue
        if not found.is_quantized and found.tensor.dtype is ours.tensor.dtype:
            continue
        try:
            values = _decoded(operand)
        except DECODE_ERRORS:
            values = None
        if values is None:
            undecoded.append(ours.stored.name)
        else:
            arrays[ours.stored] = values.reshaped(ours.tensor.shape)
    return Replacements(arrays, sorted(set(undecoded)))


def _decoded(operand: Operand) -> Lazy | None:
    ours, match = operand.source, operand.match
    if ours.is_quantized or ours.size != ours.tensor.size or (ours.perm is None and len(ours.tensor.shape) > 1):
        return None
    frame, stored = operand.frame(), operand.frame(unrounded=True)
    if match and operand.role is Role.WEIGHT and match.source.weight is None:
        frame.source = ours.open().values().reshaped(frame.found.shape)  # a BatchNormalization's gain
    expected = frame.expected
    comparison = Comparison(stored.found, expected, ours.tensor.dtype, frame.magnitude)
    if operand.role is Role.WEIGHT and not comparison.rounded():
        factors = fit(comparison, frame.inputs, frame.outputs)
        if any((np.abs(part.value / np.median(part.value) - 1) > part.bound).any() for part in factors):
            expected = Mapped(np.multiply, expected, factors.lazy(expected.shape))
    if expected is frame.source:
        return frame.found.values()
    return Mapped(_in_proportion, frame.source, frame.found.values(), expected)


def _in_proportion(source: Array, found: Array, expected: Array) -> Array:
    """The source's value, changed by the same factor as rounding changed the expected one."""
    with np.errstate(all="ignore"):
        return np.where(expected == 0, source, source * (found / expected))
