"""Finds a quantized activation in the source, with the Relu or Clip that its range may stand in for."""

from __future__ import annotations

import re
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.ranges import NO_CLAMP, RELU, Clamp, Range, bounds_of
from validator.formats.onnx.graph.walk import sole_reader
from validator.formats.onnx.schemes import float_op
from validator.formats.onnx.schemes.site import Site

# What onnxruntime's quantizer, and Quark after it, add to the name of a tensor.
_SUFFIX = re.compile(r"_quantized$|_QuantizeLinear_(?:Input|Output)$")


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
        assert self._source is not None
        clamp = fixed.enforced(bounds_of(node, self._source))
        if clamp != NO_CLAMP:
            value = node.output
        return Origin(value.name, layer, clamp, value=value)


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
