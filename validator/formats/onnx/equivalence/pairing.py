"""What the `weights` step answers for. This is the only module of the comparison that reads its matching.

A quantized weight differs from its source by rounding, and by any rescaling that the quantizer chose. The `weights`
step judges that. So both views use the source's weight, and leave out the steps that were folded into it.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant, Constants
from validator.formats.onnx.graph.walk import reached
from validator.formats.onnx.match.counterparts import counterparts
from validator.formats.onnx.match.layers import Layer, Layers
from validator.formats.onnx.match.matching import Match
from validator.formats.onnx.match.operands import Operand, Role
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, Lazy

# Tensors are told apart by a corner of at most this many elements along each axis.
_CORNER = 48
# The relative error of a weight that was rounded to 2 bits. An unrelated weight has 1.4.
_COARSEST_ROUNDING = 0.6
# One explanation of a tensor beats another if it leaves less than this share of the other's error.
_CLEARLY_BETTER = 0.5
# A vector or a tensor's overall gain counts as unchanged within this share, which covers rounding to 8 bits.
_UNCHANGED = 0.02
_TINY = 1e-38
# The search for exchanged weights is quadratic.
_MAX_EXCHANGED = 12


class Use(NamedTuple):
    """A layer's place in a file."""

    node: Node
    part: int = 0
    """Which projection of a fused Attention it is."""


@dataclass
class Side:
    """How to read one of the two models."""

    model: OnnxModel
    """With its functions inlined, where that is possible."""
    constants: Constants
    weights: dict[Use, Constant] = field(default_factory=dict)
    """The source's weight for each matched layer, a matrix as [K, N]."""
    bare: set[Use] = field(default_factory=set)
    """Layers to read without their own bias and gain."""
    skipped: set[Node] = field(default_factory=set)
    """Elementwise nodes to read as Identity."""


class Pair(NamedTuple):
    source: Constant
    found: Constant
    is_learned: bool
    """It is a layer's weight or bias, which a quantizer may change by more than rounding."""


class Pairing:
    def __init__(self, source: OnnxModel, quantized: OnnxModel, rejected: Container[str]) -> None:
        pairs = counterparts(source, quantized)
        self._source_layers = pairs.matching.source
        self._target_layers = pairs.matching.target
        self.source = Side(self._source_layers.model, self._source_layers.constants)
        self.target = Side(self._target_layers.model, self._target_layers.constants)
        self._by_target: dict[Value, list[Operand]] = {}
        self._only_into_layers: dict[Node, bool] = {}
        self._operands = pairs.operands
        derived: dict[Match, list[Operand]] = {}
        for operand in pairs.operands:
            if operand.found is None:
                continue
            if operand.match is not None and operand.how:
                derived.setdefault(operand.match, []).append(operand)
            if operand.match is not None and operand.role is Role.WEIGHT:
                self._share_weight(operand.match, operand)
            else:
                self._by_target.setdefault(operand.found.stored, []).append(operand)
        for match, operands in derived.items():
            if not any(map(_is_as_in_source, operands)):
                self._leave_out_folded(match, operands)
        weights = (operand for operand in pairs.operands if operand.role is Role.WEIGHT)
        self._undo_exchanges([operand for operand in weights if operand.source.stored.name in rejected])
        self._skip_bias_adds(self._source_layers, self.source)
        self._skip_bias_adds(self._target_layers, self.target)

    def pairs_of(self, stored: Value) -> Iterator[Pair]:
        """Yield what a tensor of the quantized model stands for, other than as the weight of a layer."""
        for operand in self._by_target.get(stored, ()):
            assert operand.found is not None
            yield Pair(operand.source, operand.found, is_learned=operand.role is Role.BIAS)

    def was_rescaled(self, stored: Value) -> bool:
        """Tell whether a source tensor's counterpart differs by factors or shifts that the views do not show."""
        return any(map(_was_rescaled, self._by_source.get(stored, ())))

    @cached_property
    def _by_source(self) -> dict[Value, list[Operand]]:
        index: dict[Value, list[Operand]] = {}
        for operand in self._operands:
            if operand.found is not None:
                index.setdefault(operand.source.stored, []).append(operand)
        return index

    def _share_weight(self, match: Match, operand: Operand) -> None:
        weight = match.source.weight
        found = match.target.weight
        if weight is None or found is None or weight.shape != found.shape:
            return
        may_be_transposed = weight.shape == weight.shape[::-1] and _transposes(match.source) != _transposes(
            match.target
        )
        if (may_be_transposed or not match.certain) and not _resembles_expected(operand):
            return
        self.source.weights[_use(match.source)] = weight
        self.target.weights[_use(match.target)] = weight

    def _undo_exchanges(self, rejected: list[Operand]) -> None:
        """Pair rejected weights by their values. Layers are matched by their place, which wrong wiring misleads."""
        matches = [operand.match for operand in rejected[:_MAX_EXCHANGED] if operand.match is not None]
        for match, other in permutations(matches, 2):
            weight = self.source.weights.get(_use(other.source))
            if weight is not None and match.target.weight is not None and _resembles(match.target.weight, weight):
                self.target.weights[_use(match.target)] = weight

    def _leave_out_folded(self, match: Match, operands: list[Operand]) -> None:
        if match.smoothing is not None and self._feeds_only_layers(match.smoothing.node):
            self.target.skipped.add(match.smoothing.node)
        is_only_smoothed = all(operand.how == "smoothed" for operand in operands)
        if is_only_smoothed:
            return
        self.source.skipped.update(step.node for step in match.folded)
        self.source.bare.add(_use(match.source))
        self.target.bare.add(_use(match.target))
        if match.source.weight is None:  # a BatchNormalization that became a Conv
            self.source.skipped.add(match.source.node)
            self.target.skipped.add(match.target.node)

    def _feeds_only_layers(self, node: Node) -> bool:
        """Tell whether all that read a node's result have a weight, which can undo a factor. A residual sum cannot."""
        if node not in self._only_into_layers:
            layers = self._target_layers

            def passes(each: Node) -> bool:
                return each is node or each in layers.plumbing or each.op in traits.RESHAPES

            def undoes(each: Node) -> bool:
                return each.op in traits.SHAPE_ONLY or bool((layer := layers.at(each)) and layer.weight)

            found = reached([node], lambda each: each.output.consumers if each.output and passes(each) else ())
            self._only_into_layers[node] = all(
                bool(each.output and not each.output.is_output) if passes(each) else undoes(each) for each in found
            )
        return self._only_into_layers[node]

    @staticmethod
    def _skip_bias_adds(layers: Layers, side: Side) -> None:
        if side.bare:
            side.skipped.update(add for add, layer in layers.owner.items() if _use(layer) in side.bare)


def _use(layer: Layer) -> Use:
    return Use(layer.node, layer.part)


def _transposes(layer: Layer) -> bool:
    return bool(layer.node.integer("transB", 0))


def corner(values: Lazy) -> Array:
    """Read the first few elements along each axis."""
    return np.asarray(values.full(tuple((0, min(size, _CORNER)) for size in values.shape)), np.float64)


def relative_error(found: Array, expected: Array) -> float:
    """Return the size of the difference as a share of the size of what was expected."""
    return float(np.linalg.norm(found - expected)) / max(float(np.linalg.norm(expected)), _TINY)


def _resembles_expected(operand: Operand) -> bool:
    try:
        frame = operand.frame()
        return relative_error(corner(frame.found.values()), corner(frame.values)) < _COARSEST_ROUNDING
    except DECODE_ERRORS:
        return False


def _resembles(found: Constant, source: Constant) -> bool:
    if found.shape != source.shape:
        return False
    try:
        return relative_error(corner(found.open().values()), corner(source.open().values())) < _COARSEST_ROUNDING
    except DECODE_ERRORS:
        return False


def _is_as_in_source(operand: Operand) -> bool:
    """Tell whether a tensor that should have had something folded into it still holds the source's own values."""
    assert operand.found is not None
    if operand.source.parts:
        return False
    try:
        frame = operand.frame()
        found = corner(frame.found.values())
        if operand.role is Role.WEIGHT:
            own, limit = corner(frame.source), _COARSEST_ROUNDING / 2
        elif operand.source.size == operand.found.size:
            own, limit = corner(operand.source.open().values().reshaped(frame.found.shape)), _UNCHANGED / 10
        else:
            return False
        folded_error = relative_error(found, corner(frame.values))
    except DECODE_ERRORS:
        return False
    return relative_error(found, own) < min(limit, _CLEARLY_BETTER * folded_error)


def _was_rescaled(operand: Operand) -> bool:
    try:
        frame = operand.frame()
        found = corner(frame.found.values())
        expected = corner(frame.values)
        if _is_only_rounded(frame.found, np.abs(found - expected)):
            return False
        is_unchanged = operand.how and _is_as_in_source(operand)
    except DECODE_ERRORS:
        return True
    error = relative_error(found, expected)
    if is_unchanged or error <= _UNCHANGED or found.size == 1:
        return False
    if np.squeeze(found).ndim < 2:
        return True
    return error > _COARSEST_ROUNDING or any(_factors_explain(found, expected, axis) for axis in range(found.ndim))


def _is_only_rounded(stored: Encoded, errors: Array) -> bool:
    """Tell whether no error in a corner is over a step. In a table of few rows, factors would fit such errors too."""
    if stored.scale is None or not stored.grid.uniform:
        return False
    return bool((errors <= np.abs(corner(stored.scale))).all())


def _factors_explain(found: Array, expected: Array, axis: int) -> bool:
    """Tell whether a factor for each index along an axis takes away much of the error. It cannot undo rounding."""
    others = tuple(other for other in range(found.ndim) if other != axis)
    power = np.square(expected).sum(others, keepdims=True)
    factors = (found * expected).sum(others, keepdims=True) / np.maximum(power, _TINY)
    remaining = np.linalg.norm(found - factors * expected) / np.linalg.norm(found - expected)
    return bool(remaining < (1 + _CLEARLY_BETTER) / 2)
