"""The decoded weights of a quantized model, as values for the tensors of its source. With them, that is the twin."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.match.counterparts import counterparts
from validator.formats.onnx.match.operands import Frame, Operand, Role
from validator.formats.onnx.schemes.site import Undecodable
from validator.tensors.lazy import Array, Lazy, Mapped
from validator.weights.explain.estimate import both_sides
from validator.weights.measure import GridComparison
from validator.weights.scaling import scaled
from validator.weights.screen import screen


@dataclass(frozen=True)
class TwinWeights:
    values: dict[Value, Lazy] = field(default_factory=dict)
    """Each in its source tensor's own shape, with folding, smoothing and equalization undone."""
    undecoded: tuple[str, ...] = ()
    """Quantized weights that could not be put in."""
    is_approximate: bool = False
    """A rescale was fitted, or a bias was corrected or coarsely rounded, and the values hold that only roughly."""


class _Decoded(NamedTuple):
    values: Lazy | None
    """None to keep the source's."""
    is_approximate: bool = False


def twin_weights(source: OnnxModel, quantized: OnnxModel) -> TwinWeights:
    pairs = counterparts(source, quantized)
    values: dict[Value, Lazy] = {}
    undecoded = {constant.stored.name for constant in pairs.unclaimed if constant.is_quantized and constant.size > 1}
    is_approximate = False
    for operand in pairs.operands:
        stored = operand.source.stored
        if stored in values and operand.role is not Role.BIAS:
            continue
        try:
            decoded = _decode(operand)
        except DECODE_ERRORS:
            undecoded.add(stored.name)
            continue
        is_approximate |= decoded.is_approximate
        if decoded.values is not None:
            values.setdefault(stored, decoded.values.reshaped(operand.source.tensor.shape))
    return TwinWeights(values, tuple(sorted(undecoded)), is_approximate)


def uncorrected_biases(source: OnnxModel, quantized: OnnxModel) -> dict[Value, Lazy]:
    """Return what the quantized model's biases held before bias correction, as values for its own tensors."""
    biases = [operand for operand in counterparts(source, quantized).operands if _is_matched_bias(operand)]
    restored: dict[Value, Lazy] = {}
    for operand in biases:
        assert operand.found is not None
        try:
            if not _is_rounded_source(operand) and (values := _expected_codes(operand, operand.found)) is not None:
                restored[operand.found.stored] = values
        except DECODE_ERRORS:
            continue
    return restored


def _is_matched_bias(operand: Operand) -> bool:
    return operand.role is Role.BIAS and operand.found is not None


def _expected_codes(bias: Operand, found: Constant) -> Lazy | None:
    """Return the source's bias as the quantized model would store it, if that is as floats or as int32 codes."""
    frame = bias.frame(unrounded=True)
    if found.size != found.tensor.size:
        return None
    if found.tensor.dtype.is_wide_float:
        return frame.values.reshaped(found.tensor.shape)
    if found.tensor.dtype.bits == 32 and frame.found.scale is not None:
        codes = Mapped(lambda values, scale: np.rint(values / scale), frame.values, frame.found.scale)
        return codes.reshaped(found.tensor.shape)
    return None


def _decode(operand: Operand) -> _Decoded:
    """Raises one of DECODE_ERRORS."""
    found = operand.found
    if found is None:
        return _Decoded(None)
    if operand.role is Role.BIAS:
        return _decode_bias(operand, found)
    if not found.is_quantized and found.tensor.dtype is operand.source.tensor.dtype:
        return _Decoded(None)
    return _decode_weight(operand)


def _is_whole_float_tensor(constant: Constant) -> bool:
    return not constant.is_quantized and constant.size == constant.tensor.size


def _comparison(operand: Operand) -> GridComparison:
    frame = operand.frame(unrounded=True)
    return GridComparison(frame.beside(frame.found, channels=frame.channels))


def _is_rounded_source(bias: Operand) -> bool:
    """Whether the stored bias is the source's, but for rounding."""
    rounding = screen(_comparison(bias))
    return rounding is not None and not rounding.clipped


def _decode_bias(operand: Operand, found: Constant) -> _Decoded:
    """Only a bias's rounding goes into the twin, so that a bias with other values shows."""
    match = operand.match
    assert match is not None
    frame = operand.frame()
    is_unchanged = _is_rounded_source(operand)
    can_replace = not operand.how and _is_whole_float_tensor(operand.source)
    if can_replace and found.unrounded:
        before_rounding = operand.frame(unrounded=True).found.values()
        values = Mapped(_in_proportion, frame.source, frame.found.values(), before_rounding)
        return _Decoded(values, is_approximate=not is_unchanged)
    if not is_unchanged:
        has_extra_bias = len(match.target.biases) > len(match.source.biases) > 0
        is_added_twice = has_extra_bias and not match.folded
        return _Decoded(None, is_approximate=not is_added_twice)
    is_coarse = frame.found.grid.dtype.bits < 32 or found.unrounded is not None
    if can_replace and is_coarse:
        return _Decoded(frame.found.values())
    return _Decoded(None, is_approximate=is_coarse)


def _decode_weight(operand: Operand) -> _Decoded:
    weight = operand.source
    is_reshaped_matrix = weight.perm is None and len(weight.tensor.shape) > 1
    if is_reshaped_matrix or not _is_whole_float_tensor(weight):
        raise Undecodable(f"{weight.stored.name} is not read as it is stored")
    frame = operand.frame()
    source_values = frame.source
    rescaled = None
    if operand.role is Role.WEIGHT:
        rescaled = _with_fitted_rescale(operand, frame)
        if operand.match and operand.match.source.weight is None:  # a BatchNormalization's gain
            source_values = weight.open().values().reshaped(frame.found.shape)
    expected = frame.values if rescaled is None else rescaled
    if expected is source_values:
        return _Decoded(frame.found.values())
    values = Mapped(_in_proportion, source_values, frame.found.values(), expected)
    return _Decoded(values, is_approximate=rescaled is not None)


def _with_fitted_rescale(weight: Operand, frame: Frame) -> Lazy | None:
    """Return the expected values times a factor for each channel, if the quantizer rescaled the channels."""
    comparison = _comparison(weight)
    if screen(comparison):
        return None
    scalings = both_sides(comparison.pair)
    return scaled(frame.values, scalings) if scalings else None


def _in_proportion(source: Array, found: Array, expected: Array) -> Array:
    """Change the source's value by the same factor as rounding changed the expected one."""
    with np.errstate(all="ignore"):
        return np.where(expected == 0, source, source * (found / expected))
