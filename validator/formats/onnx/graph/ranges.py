"""The fixed range of a quantized activation, and when it does the work of a Relu or Clip."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constants
from validator.formats.onnx.schemes.site import Site
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Grid
from validator.tensors.lazy import CHUNK, Array

# A range is shifted by up to a step to put zero on a code, and its scale may have been rounded to float16.
_SLACK_STEPS = 1 + 2 * dtypes.FLOAT16.roundoff
_CARRY_THE_FIRST = traits.KEEP_CODES | traits.CASTS | {"TopK"}


class Clamp(NamedTuple):
    low: float = -inf
    high: float = inf


NO_CLAMP = Clamp()
RELU = Clamp(low=0)


class Range(NamedTuple):
    """With a scale for each channel, the ends are those of the widest."""

    grid: Grid
    scale: Array
    zero_point: Array

    @property
    def low_steps(self) -> float:
        """The lower end, in steps from the zero point."""
        lowest_code, _ = self.grid.range
        return lowest_code - float(self.zero_point.max())

    @property
    def high_steps(self) -> float:
        _, highest_code = self.grid.range
        return highest_code - float(self.zero_point.min())

    @property
    def step(self) -> float:
        return float(self.scale.max())

    @property
    def low(self) -> float:
        return min(self.low_steps * self.step, self.high_steps * self.step)

    @property
    def high(self) -> float:
        return max(self.low_steps * self.step, self.high_steps * self.step)

    def enforced(self, clamp: Clamp) -> Clamp:
        """Keep each bound that the range does not reach past. A scale of NaN is a fault of its own, and keeps both."""
        leaks_below = self.low + self._slack(clamp.low) < clamp.low
        leaks_above = self.high - self._slack(clamp.high) > clamp.high
        return Clamp(-inf if leaks_below else clamp.low, inf if leaks_above else clamp.high)

    def _slack(self, bound: float) -> float:
        """Codes that are floats lie further apart the larger they are."""
        position = np.array(bound / self.step if self.step else 0.0)
        return _SLACK_STEPS * abs(self.step) * float(self.grid.gap(position))


def carried_inputs(node: Node) -> Sequence[Value | None]:
    """Return the inputs whose values a plain operator puts out unchanged, so that it can run on codes."""
    if node.op in traits.CONCATS | traits.EXTREMES:
        return node.inputs
    if node.op in traits.CHOICES:
        return node.inputs[1:]
    return node.inputs[:1] if node.op in _CARRY_THE_FIRST else ()


def small_constant(value: Value | None, model: OnnxModel) -> Array | None:
    constant = model.derived(Constants).get(value)
    if constant is None or not 0 < constant.size <= CHUNK:
        return None
    try:
        return constant.array().astype(np.float32)
    except DECODE_ERRORS:
        return None


def bounds_of(node: Node, model: OnnxModel) -> Clamp:
    """Return those of a Relu or Clip. One that is computed as the model runs counts as none."""
    if node.op == "Relu":
        return RELU
    low, high = (small_constant(node.input(index), model) for index in (1, 2))
    return Clamp(
        node.number("min", -inf) if low is None else float(low.min()),
        node.number("max", inf) if high is None else float(high.max()),
    )


def stated_range(site: Site, model: OnnxModel) -> Range | None:
    """Return None if the parameters are computed as the model runs."""
    scale = small_constant(site.scale, model)
    zero_point = small_constant(site.zero_point, model) if site.zero_point else np.zeros((), np.float32)
    dtype = _code_type(site, model)
    if scale is None or zero_point is None or not (dtype.is_integer or dtype.is_float):
        return None
    return Range(Grid(dtype), scale, zero_point)


def fixed_range(site: Site, model: OnnxModel) -> Range | None:
    """Return the stated range, if every scale is a positive normal number."""
    stated = stated_range(site, model)
    if stated and np.all((stated.scale >= np.finfo(np.float32).tiny) & np.isfinite(stated.scale)):
        return stated
    return None


def _code_type(site: Site, model: OnnxModel) -> DType:
    if zero_point := model.derived(Constants).get(site.zero_point):
        return zero_point.tensor.dtype
    return dtypes.by_code(site.node.integer("output_dtype", 0) or dtypes.UINT8.code)
