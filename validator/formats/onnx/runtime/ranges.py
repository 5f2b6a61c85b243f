"""The fixed range of a quantized activation, and the Relu or Clip of the source that it may stand in for."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constants
from validator.formats.onnx.schemes.site import Site
from validator.tensors import dtypes
from validator.tensors.encoded import Grid
from validator.tensors.lazy import CHUNK, Array

# What onnxruntime's quantizer, and Quark after it, add to the name of a tensor.
_SUFFIX = re.compile(r"_quantized$|_QuantizeLinear_(?:Input|Output)$")
_CLAMPS = ("Relu", "Clip")
_BOUNDED = ("Softmax", "Sigmoid", "HardSigmoid", "Tanh")
OPEN = (-math.inf, math.inf)


class Range(NamedTuple):
    """With a scale for each channel, the ends are those of the widest."""

    grid: Grid
    scale: Array
    zero: Array

    @property
    def codes(self) -> tuple[float, float]:
        """The ends, in steps from the zero point."""
        return self.grid.range[0] - float(self.zero.max()), self.grid.range[1] - float(self.zero.min())

    @property
    def step(self) -> float:
        return float(self.scale.max())

    @property
    def low(self) -> float:
        return self.codes[0] * self.step

    @property
    def high(self) -> float:
        return self.codes[1] * self.step


def small_constant(value: Value | None, model: OnnxModel) -> Array | None:
    constant = model.derived(Constants).get(value)
    try:
        return constant.array().astype(np.float32) if constant and 0 < constant.size <= CHUNK else None
    except DECODE_ERRORS:
        return None


def fixed_range(site: Site, model: OnnxModel) -> Range | None:
    """None if the parameters are computed as the model runs, or if a scale is not a positive normal number."""
    scale, stored = small_constant(site.scale, model), model.derived(Constants).get(site.zero_point)
    zero = small_constant(site.zero_point, model) if site.zero_point else np.zeros((), np.float32)
    if scale is None or zero is None or not np.all((scale >= np.finfo(np.float32).tiny) & np.isfinite(scale)):
        return None
    dtype = stored.tensor.dtype if stored else dtypes.by_code(site.node.integer("output_dtype", 0) or dtypes.UINT8.code)
    return Range(Grid(dtype), scale, zero) if dtype.is_integer or dtype.is_float else None


class Origin(NamedTuple):
    """What the source says of a quantized activation."""

    name: str
    """Of the tensor in the source, if it is found there."""
    layer: str = ""
    """The node that makes it."""
    clamp: tuple[float, float] = OPEN
    """The bounds of the source's Relu or Clip that the range enforces: cutting there loses nothing."""
    bounded: bool = False
    """It comes from a function with values within 1, whose range quantizers set without calibration."""


class Origins:
    def __init__(self, source: OnnxModel, quantized: OnnxModel) -> None:
        self.source = source
        self.values = {name: value for graph in reversed(source.graphs) for name, value in graph.values.items()}
        kept, had = (sum(node.op in _CLAMPS for node in model.nodes) for model in (quantized, source))
        self.clamps_removed = kept < had
        self.guessed = False
        """Some range that is not found in the source may stand in for a Relu or a Clip."""

    def of(self, site: Site, found: Range) -> Origin:
        floats = site.node.input(0) if site.node.op.endswith("QuantizeLinear") else None
        names = [_SUFFIX.sub("", value.name) for value in (floats, site.data) if value]
        value = next((self.values[name] for name in names if name in self.values), None)
        if value is None:
            self.guessed |= self.clamps_removed
            maker = floats.producer if floats else site.node
            bounded = maker is not None and maker.op.removeprefix("QLinear") in _BOUNDED
            return Origin(
                names[0],
                maker.label if maker else names[0],
                (0, math.inf) if self.clamps_removed and found.low == 0 else OPEN,
                bounded,
            )
        maker = value.producer
        before = maker.input(0) if maker and maker.op in _CLAMPS else None
        first = (before and before.producer) or maker
        layer = f"{first.label} ({first.op})" if first else f"the input {value.name}"
        if len(value.consumers) == 1 and value.consumers[0].op in _CLAMPS and not value.is_output:
            maker = value.consumers[0]
        if maker is None or maker.op not in _CLAMPS or maker.output is None:
            return Origin(value.name, layer, OPEN, maker is not None and maker.op in _BOUNDED)
        low, high = self._bounds(maker)
        clamp = (
            low if found.low > low - found.step else -math.inf,
            high if found.high < high + found.step else math.inf,
        )
        return Origin(value.name if clamp == OPEN else maker.output.name, layer, clamp)

    def _bounds(self, node: Node) -> tuple[float, float]:
        if node.op == "Relu":
            return 0, math.inf
        low, high = (small_constant(node.input(slot), self.source) for slot in (1, 2))
        return (
            node.number("min", -math.inf) if low is None else float(low.min()),
            node.number("max", math.inf) if high is None else float(high.max()),
        )
