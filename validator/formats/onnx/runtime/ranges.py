"""The fixed range of a quantized activation, and the Relu or Clip of the source that it may stand in for."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constants
from validator.formats.onnx.graph.walk import sole_reader
from validator.formats.onnx.schemes import float_op
from validator.formats.onnx.schemes.site import Site
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Grid
from validator.tensors.lazy import CHUNK, Array

# What onnxruntime's quantizer, and Quark after it, add to the name of a tensor.
_SUFFIX = re.compile(r"_quantized$|_QuantizeLinear_(?:Input|Output)$")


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
        return self.low_steps * self.step

    @property
    def high(self) -> float:
        return self.high_steps * self.step


def _small_constant(value: Value | None, model: OnnxModel) -> Array | None:
    constant = model.derived(Constants).get(value)
    if constant is None or not 0 < constant.size <= CHUNK:
        return None
    try:
        return constant.array().astype(np.float32)
    except DECODE_ERRORS:
        return None


def fixed_range(site: Site, model: OnnxModel) -> Range | None:
    """Return None if the parameters are computed as the model runs, or if a scale is not a positive normal number."""
    scale = _small_constant(site.scale, model)
    zero_point = _small_constant(site.zero_point, model) if site.zero_point else np.zeros((), np.float32)
    if scale is None or zero_point is None:
        return None
    if not np.all((scale >= np.finfo(np.float32).tiny) & np.isfinite(scale)):
        return None
    dtype = _code_type(site, model)
    if dtype.is_integer or dtype.is_float:
        return Range(Grid(dtype), scale, zero_point)
    return None


def _code_type(site: Site, model: OnnxModel) -> DType:
    if zero_point := model.derived(Constants).get(site.zero_point):
        return zero_point.tensor.dtype
    return dtypes.by_code(site.node.integer("output_dtype", 0) or dtypes.UINT8.code)


class Clamp(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


NO_CLAMP = Clamp()
RELU = Clamp(low=0)


class Origin(NamedTuple):
    """What the source says of a quantized activation."""

    name: str
    """Of the tensor in the source, if it is found there."""
    layer: str = ""
    """The node that makes it, as messages name it."""
    clamp: Clamp = NO_CLAMP
    """The bounds of the source's Relu or Clip that the range enforces: cutting there loses nothing."""
    is_bounded: bool = False
    """It comes from a function with values within 1, whose range quantizers set without calibration."""
    value: Value | None = None
    """The tensor in the source."""


class Origins:
    """Finds quantized activations in the source, by name. Without an ONNX source, any range may hide a Relu."""

    def __init__(self, source: OnnxModel | None, quantized: OnnxModel) -> None:
        self.may_hide_clamp = False
        """Some range that was not found in the source may stand in for a Relu or a Clip."""
        self._source = source
        self._values: dict[str, Value] = {}
        self._clamps_were_removed = True
        if source is not None:
            self._values = {name: value for graph in reversed(source.graphs) for name, value in graph.values.items()}
            self._clamps_were_removed = _count_clamps(quantized) < _count_clamps(source)

    def of(self, site: Site, fixed: Range) -> Origin:
        floats = site.node.input(0) if site.node.op.endswith("QuantizeLinear") else None
        names = [_SUFFIX.sub("", value.name) for value in (floats, site.data) if value]
        for name in names:
            if name in self._values:
                return self._in_source(self._values[name], fixed)
        return self._guess(names[0], floats.producer if floats else site.node, fixed)

    def _guess(self, name: str, producer: Node | None, fixed: Range) -> Origin:
        self.may_hide_clamp |= self._clamps_were_removed
        clamp = NO_CLAMP
        if self._clamps_were_removed and fixed.low == 0:
            clamp = RELU
        if producer is None:
            return Origin(name, name, clamp)
        return Origin(name, producer.label, clamp, float_op(producer) in traits.BOUNDED)

    def _in_source(self, value: Value, fixed: Range) -> Origin:
        layer = _layer_of(value)
        node = sole_reader(value)
        if node is None or node.op not in traits.CLAMPS:
            node = value.producer
        if node is None or node.output is None:
            return Origin(value.name, layer, value=value)
        if node.op not in traits.CLAMPS:
            return Origin(value.name, layer, is_bounded=node.op in traits.BOUNDED, value=value)
        clamp = _enforced_part(self._bounds(node), fixed)
        if clamp != NO_CLAMP:
            value = node.output
        return Origin(value.name, layer, clamp, value=value)

    def _bounds(self, node: Node) -> Clamp:
        assert self._source is not None
        if node.op == "Relu":
            return RELU
        clamp = Clamp(node.number("min", -math.inf), node.number("max", math.inf))
        if (low := _small_constant(node.input(1), self._source)) is not None:
            clamp = clamp._replace(low=float(low.min()))
        if (high := _small_constant(node.input(2), self._source)) is not None:
            clamp = clamp._replace(high=float(high.max()))
        return clamp


def _count_clamps(model: OnnxModel) -> int:
    return sum(node.op in traits.CLAMPS for node in model.nodes)


def _layer_of(value: Value) -> str:
    """Name the node that makes a value, looking past a Relu or a Clip."""
    node = value.producer
    if node is None:
        return f"the input {value.name}"
    if node.op in traits.CLAMPS and (unclamped := node.input(0)):
        node = unclamped.producer or node
    return f"{node.label} ({node.op})"


def _enforced_part(clamp: Clamp, fixed: Range) -> Clamp:
    """Keep each bound that the range does not reach past by a step or more."""
    if not fixed.low > clamp.low - fixed.step:
        clamp = clamp._replace(low=-math.inf)
    if not fixed.high < clamp.high + fixed.step:
        clamp = clamp._replace(high=math.inf)
    return clamp
