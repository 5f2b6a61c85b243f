"""What the rules share: the model's quantized tensors, their small parameters, and a list of what was left out."""

from __future__ import annotations

from functools import cached_property
from math import isfinite
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant, Constants
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.schemes import OPERATORS, sites
from validator.formats.onnx.schemes.linear import DEQUANTIZERS
from validator.formats.onnx.schemes.site import Site
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Array

if TYPE_CHECKING:
    from validator.formats.onnx.match.operands import Operand

REARRANGING = frozenset({"Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"})
# Real chains of such nodes have a handful of links. The limit also ends a walk round a cycle.
MAX_HOPS = 24
# More values than any layer has channels: a parameter up to this size is read at once.
MAX_VECTOR = 2**22


class Affine(NamedTuple):
    """A quantization with one scale and one zero point."""

    grid: Grid
    scale: float
    zero: float

    @property
    def range(self) -> tuple[float, float]:
        low, high = sorted((code - self.zero) * self.scale for code in self.grid.range)
        return low, high

    def step(self, near: float) -> float:
        """The distance between neighbouring values there. It grows with the value if the codes are floats."""
        return abs(self.scale) * (1.0 if self.grid.uniform else float(self.grid.gap(np.array(near / self.scale))))


def role(node: Node) -> str:
    """The float operator that a node is, or stands for. Quantizing and dequantizing stand for Identity."""
    operator = OPERATORS.get((node.domain, node.op))
    return operator.acts_as if operator else node.op


def operands(node: Node) -> list[Value | None]:
    """Its inputs, less scales and zero points."""
    operator = OPERATORS.get((node.domain, node.op))
    if operator is None:
        return node.inputs
    if operator.operands is None:
        return [site.data for site in operator.sites(node) if not site.writes]
    return [node.input(slot) for slot in operator.operands]


def place(site: Site) -> str:
    """The codes and their node, and for a stored tensor the layer that it goes to."""
    node = site.node
    readers = node.output.consumers if site.data.tensor and node.op in DEQUANTIZERS and node.output else []
    return f"{site.data.name} in {node.label}" + (f", for {readers[0].label}" if readers else "")


class Scope:
    def __init__(self, model: OnnxModel, source: OnnxModel | None) -> None:
        self.model, self.source = model, source
        self.by_node = model.derived(sites)
        self.sites = [site for listed in self.by_node.values() for site in listed]
        self.constants = model.derived(Constants)
        self.inference = model.derived(Inference)
        self.misfits: set[Site] = set()
        """Sites whose parameters do not fit their codes."""
        self.unchecked: dict[str, str] = {}

    @cached_property
    def originals(self) -> dict[Value, Operand]:
        """What the source has for each stored tensor. Matching the two models is costly, and seldom needed here."""
        from validator.formats.onnx.match.counterparts import counterparts

        matched = counterparts(self.source, self.model).operands if self.source else []
        return {operand.found.stored: operand for operand in matched if operand.found}

    @cached_property
    def results(self) -> dict[Value | None, Value | None]:
        """For the result of each layer of the source, that of the layer that it was matched with by wiring."""
        matches = (operand.match for operand in self.originals.values())
        return {(m.folded or [m.source])[-1].output: m.target.output for m in matches if m and m.certain}

    def skip(self, subject: str, reason: str) -> None:
        self.unchecked.setdefault(subject, reason)

    def vector(self, value: Value | None) -> Array | None:
        return flat(self.constants.get(value))

    def scalar(self, value: Value | None) -> float | None:
        return scalar(self.constants, value)

    def written(self, node: Node) -> Site | None:
        listed = self.by_node.get(node)
        return listed[-1] if listed and listed[-1].writes else None

    def dequantizer(self, value: Value | None) -> Site | None:
        """The DequantizeLinear that a value comes from. Optimizers move one past changes of layout."""
        for _ in range(MAX_HOPS):
            node = value.producer if value else None
            if node and node.op in DEQUANTIZERS and (listed := self.by_node.get(node)):
                return listed[0]
            if node is None or node.op not in REARRANGING:
                break
            value = node.input(0)
        return None

    def affine(self, site: Site) -> Affine | None:
        """None unless the parameters are usable constant scalars and the type of the codes is known."""
        scale, zero = self.scalar(site.scale), self.scalar(site.zero_point) if site.zero_point else 0.0
        dtype = self.inference.type_of(site.zero_point).dtype or self.inference.type_of(site.data).dtype
        if not scale or zero is None or not isfinite(scale + zero) or dtype is None or dtype.kind == "other":
            return None
        return Affine(Grid(dtype), scale, zero)


def scalar(constants: Constants, value: Value | None) -> float | None:
    return _single(constants.get(value))


def factor(constants: Constants, node: Node, value: Value | None) -> float | None:
    """A scalar operand as a real number, also where the node reads it as a code."""
    operator = OPERATORS.get((node.domain, node.op))
    site = next((site for site in operator.sites(node) if site.data is value), None) if operator else None
    return _single(constants.decoded(site) if site else constants.get(value))


def _single(constant: Constant | None) -> float | None:
    values = flat(constant) if constant and constant.size == 1 else None
    return None if values is None else float(values[0])


def flat(constant: Constant | None) -> Array | None:
    """A small constant as float64, or None if it is not one or cannot be read."""
    if constant is None or not 0 < constant.size <= MAX_VECTOR or constant.tensor.dtype.kind == "other":
        return None
    try:
        return constant.array().astype(np.float64).reshape(-1)
    except DECODE_ERRORS:
        return None
