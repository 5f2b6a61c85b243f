"""The decoded weights of a quantized model, as values for the tensors of its source."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.match.counterparts import counterparts
from validator.formats.onnx.match.operands import Operand, Role
from validator.formats.onnx.schemes.site import Undecodable
from validator.tensors.lazy import Array, Lazy, Mapped
from validator.weights.factors import fit
from validator.weights.measure import GridComparison
from validator.weights.pair import Channels, WeightPair
from validator.weights.screen import screen


class Replacements(NamedTuple):
    arrays: dict[Value, Lazy]
    """Each in its source tensor's own shape, with folding, smoothing and equalization undone."""
    undecoded: list[str]
    """Quantized weights that could not be put in."""
    estimated: bool = False
    """A rescale was fitted, or a bias was corrected or coarsely rounded, and the arrays hold that only roughly."""


def decoded_weights(source: OnnxModel, quantized: OnnxModel) -> Replacements:
    pairs = counterparts(source, quantized)
    arrays: dict[Value, Lazy] = {}
    undecoded = [constant.stored.name for constant in pairs.unclaimed if constant.is_quantized and constant.size > 1]
    estimated = False
    for operand in pairs.operands:
        found, ours = operand.found, operand.source
        if found is None or (ours.stored in arrays and operand.role is not Role.BIAS):
            continue
        try:
            if operand.role is Role.BIAS:
                values, rough = _bias(operand)
            elif not found.is_quantized and found.tensor.dtype is ours.tensor.dtype:
                continue
            elif decoded := _decoded(operand):
                values, rough = decoded
            else:
                raise Undecodable
        except DECODE_ERRORS:
            undecoded.append(ours.stored.name)
            continue
        estimated |= rough
        if values is not None:
            arrays.setdefault(ours.stored, values.reshaped(ours.tensor.shape))
    return Replacements(arrays, sorted(set(undecoded)), estimated)


def _bias(operand: Operand) -> tuple[Lazy | None, bool]:
    """Only a bias's rounding goes in, so that one with other values shows. The flag says that more is left out."""
    match, ours, frame, stored = operand.match, operand.source, operand.frame(), operand.frame(unrounded=True)
    assert match is not None and operand.found is not None
    fits = not (operand.how or ours.is_quantized or ours.size != ours.tensor.size)
    pair = WeightPair(ours.stored.name, stored.expected, ours.tensor.dtype, stored.found, magnitude=stored.magnitude)
    rounded = screen(GridComparison(pair))
    same = rounded is not None and not rounded.clipped
    if fits and operand.found.unrounded:
        return Mapped(_in_proportion, frame.source, frame.found.values(), stored.found.values()), not same
    if not same:
        return None, not (len(match.target.biases) > len(match.source.biases) > 0 and not match.folded)
    coarse = frame.found.grid.dtype.bits < 32 or operand.found.unrounded is not None
    return (frame.found.values(), False) if fits and coarse else (None, coarse)


def _decoded(operand: Operand) -> tuple[Lazy, bool] | None:
    """The values, and whether a rescale had to be fitted to get them."""
    ours, match = operand.source, operand.match
    if ours.is_quantized or ours.size != ours.tensor.size or (ours.perm is None and len(ours.tensor.shape) > 1):
        return None
    frame, stored = operand.frame(), operand.frame(unrounded=True)
    if match and operand.role is Role.WEIGHT and match.source.weight is None:
        frame.source = ours.open().values().reshaped(frame.found.shape)  # a BatchNormalization's gain
    expected = frame.expected
    pair = WeightPair(ours.stored.name, expected, ours.tensor.dtype, stored.found, magnitude=frame.magnitude)
    comparison = GridComparison(pair)
    if operand.role is Role.WEIGHT and not screen(comparison):
        factors = fit(comparison, Channels(frame.inputs, frame.outputs))
        if any((np.abs(part.value / np.median(part.value) - 1) > part.bound).any() for part in factors):
            expected = Mapped(np.multiply, expected, factors.lazy(expected.shape))
    if expected is frame.source:
        return frame.found.values(), False
    return Mapped(_in_proportion, frame.source, frame.found.values(), expected), expected is not frame.expected


def _in_proportion(source: Array, found: Array, expected: Array) -> Array:
    """The source's value, changed by the same factor as rounding changed the expected one."""
    with np.errstate(all="ignore"):
        return np.where(expected == 0, source, source * (found / expected))
