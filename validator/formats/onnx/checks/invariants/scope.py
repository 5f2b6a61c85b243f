"""What the rules share: the model's quantized tensors, their small parameters, and a list of what was left out."""

from __future__ import annotations

from functools import cached_property
from math import isfinite
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant, Constants
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.walk import upstream
from validator.formats.onnx.match.counterparts import counterparts
from validator.formats.onnx.match.operands import Operand
from validator.formats.onnx.schemes import operator_of, sites
from validator.formats.onnx.schemes.linear import DEQUANTIZERS
from validator.formats.onnx.schemes.site import Site
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Array

# More values than any layer has channels: a parameter up to this size is read at once.
MAX_VECTOR = 2**22


class PerTensor(NamedTuple):
    """A quantization with one scale and one zero point."""

    grid: Grid
    scale: float
    zero: float

    @property
    def range(self) -> tuple[float, float]:
        low, high = sorted((code - self.zero) * self.scale for code in self.grid.range)
        return low, high

    def step(self, near: float) -> float:
        """Return the distance between neighbouring values there. It grows with the value if the codes are floats."""
        if self.grid.uniform:
            return abs(self.scale)
        return abs(self.scale) * float(self.grid.gap(np.array(near / self.scale)))


def place(site: Site) -> str:
    """Name the codes and their node, and for a stored tensor the layer that it goes to."""
    node = site.node
    words = f"{site.data.name} in {node.label}"
    match node.output:
        case Value(consumers=[layer, *_]) if site.data.tensor and node.op in DEQUANTIZERS:
            return f"{words}, for {layer.label}"
    return words


class Scope:
    def __init__(self, model: OnnxModel, source: OnnxModel | None) -> None:
        self.model = model
        self.source = source
        self.by_node = model.derived(sites)
        self.sites = [site for node_sites in self.by_node.values() for site in node_sites]
        self.constants = model.derived(Constants)
        self.inference = model.derived(Inference)
        self.misfits: set[Site] = set()
        """Sites whose parameters do not fit their codes."""
        self.unchecked: dict[str, str] = {}
        """Why each subject could not be checked."""

    @cached_property
    def originals(self) -> dict[Value, Operand]:
        """What the source has for each stored tensor. Matching the two models is costly, and seldom needed here."""
        if self.source is None:
            return {}
        operands = counterparts(self.source, self.model).operands
        return {operand.found.stored: operand for operand in operands if operand.found}

    def skip(self, subject: str, reason: str) -> None:
        self.unchecked.setdefault(subject, reason)

    def fits(self, *sites: Site) -> bool:
        return self.misfits.isdisjoint(sites)

    def vector(self, value: Value | None) -> Array | None:
        return as_vector(self.constants.get(value))

    def varies(self, value: Value | None) -> bool:
        """Tell whether a parameter is a constant with different values, so that its axis matters."""
        values = self.vector(value)
        return values is not None and bool(values.min() < values.max())

    def zero_points(self, site: Site) -> Array | None:
        if site.zero_point is None:
            return np.zeros(1)
        return self.vector(site.zero_point)

    def written(self, node: Node) -> Site | None:
        """Return the site of the codes that a node gives out."""
        node_sites = self.by_node.get(node)
        if node_sites and node_sites[-1].writes:
            return node_sites[-1]
        return None

    def written_per_tensor(self, node: Node) -> PerTensor | None:
        if site := self.written(node):
            return self.per_tensor(site)
        return None

    def dequantizer(self, value: Value | None) -> Site | None:
        """Return the DequantizeLinear that a value comes from. Optimizers move one past changes of layout."""
        for node in upstream(value, traits.REARRANGING):
            if node_sites := self.by_node.get(node):
                return node_sites[0] if node.op in DEQUANTIZERS else None
        return None

    def per_tensor(self, site: Site) -> PerTensor | None:
        """Return None unless the parameters are usable constant scalars and the type of the codes is known."""
        scale = scalar(self.constants, site.scale)
        zero: float | None = 0.0
        if site.zero_point is not None:
            zero = scalar(self.constants, site.zero_point)
        if not scale or zero is None or not isfinite(scale + zero):
            return None
        dtype = self.inference.type_of(site.zero_point).dtype or self.inference.type_of(site.data).dtype
        if dtype is None or dtype.kind == "other":
            return None
        return PerTensor(Grid(dtype), scale, zero)


def scalar(constants: Constants, value: Value | None) -> float | None:
    return _as_scalar(constants.get(value))


def scalar_operand(constants: Constants, node: Node, value: Value | None) -> float | None:
    """Return a node's scalar input as a real number, also where the node reads it as a code."""
    if operator := operator_of(node):
        for site in operator.sites(node):
            if site.data is value:
                return _as_scalar(constants.decoded(site))
    return scalar(constants, value)


def _as_scalar(constant: Constant | None) -> float | None:
    if constant is None or constant.size != 1:
        return None
    values = as_vector(constant)
    if values is None:
        return None
    return float(values[0])


def as_vector(constant: Constant | None) -> Array | None:
    """Return a small constant as flat float64, or None if it is not one or cannot be read."""
    if constant is None or constant.tensor.dtype.kind == "other":
        return None
    if not 0 < constant.size <= MAX_VECTOR:
        return None
    try:
        return constant.array().astype(np.float64).reshape(-1)
    except DECODE_ERRORS:
        return None
