"""A counterpart that a layer of a graph reads, whatever its source is."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from validator.formats.onnx.checks.weights import surroundings
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import Layer, Layers
from validator.formats.onnx.match.matching import Match
from validator.formats.onnx.match.operands import Operand, Role
from validator.tensors.dtypes import FLOAT, INT32
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import InMemory, Mapped, boxes
from validator.weights.correspond import Counterpart, Use
from validator.weights.measure import power, sqnr
from validator.weights.pair import WeightPair
from validator.weights.scales import coarse_below


class Siblings:
    """All counterparts in one model, whose layers these are."""

    def __init__(self, layers: Layers) -> None:
        self.layers = layers
        self.pairs: list[InGraph] = []

    @cached_property
    def _by_layer(self) -> dict[Layer, list[InGraph]]:
        return by_layer(self.pairs)

    def in_layers(self, layers: Iterable[Layer]) -> list[InGraph]:
        return [each for layer in layers for each in self._by_layer.get(layer, ())]


class InGraph(Counterpart):
    __slots__ = ("operand", "siblings")

    def __init__(self, name: str, operand: Operand, siblings: Siblings, pair: WeightPair | None = None) -> None:
        """Where there is only one graph, its layer and its constant stand on both sides of `operand`."""
        super().__init__(name, pair.size if pair else operand.source.size, pair)
        self.operand = operand
        self.siblings = siblings

    @property
    def role(self) -> Role:
        return self.operand.role

    @property
    def match(self) -> Match | None:
        return self.operand.match

    @property
    def read(self) -> Constant:
        """What the source's layer reads."""
        return self.operand.source

    @property
    def found(self) -> Constant:
        """What the model's layer reads."""
        assert self.operand.found is not None
        return self.operand.found

    @property
    def is_weight(self) -> bool:
        return self.role is Role.WEIGHT

    def use(self) -> Use:
        match = self.match
        if match is None:
            return Use()
        layers = self.siblings.layers
        weights = (each for each in self.siblings.in_layers([match.source]) if each.is_weight)
        return Use(
            weight=next(weights, None) if self.role is Role.BIAS else None,
            is_corrigible=surroundings.has_rounded_operand(layers, match.target),
            input_grid=surroundings.input_grid(layers, match.target) if self.role is Role.BIAS else None,
            is_bound=match.source.kind in traits.BOUNDING,
            masks_scores=surroundings.feeds_softmax(match.source.output),
        )

    def rounded_as_it_runs(self) -> tuple[float | None, WeightPair | None] | None:
        found = self.found
        if found.unrounded is None or (self.read is not found and self.read.is_quantized):
            return None
        quality = sqnr(*_rounding_powers(found))
        codes = found.open()
        if quality is None or quality >= coarse_below(codes):
            return quality, None
        return quality, WeightPair(self.name, found.unrounded.open().values(), FLOAT, codes)

    def in_steps(self) -> WeightPair | None:
        if self.found.unrounded is None:
            return None
        # A rounding error is uniform over a step, which makes its mean square a twelfth of the step's square.
        step = np.float64(math.sqrt(12 * _rounding_powers(self.found)[1] / self.found.size))
        if not 0 < step < math.inf:
            return None
        codes = Mapped(lambda values: values / step, self.pair.stored.values())
        return replace(self.pair, stored=Encoded(codes, Grid(INT32), InMemory(np.array(step), codes.shape)))


def by_layer(pairs: Iterable[InGraph]) -> dict[Layer, list[InGraph]]:
    """Index counterparts by their layer of the source."""
    index: dict[Layer, list[InGraph]] = {}
    for each in pairs:
        if match := each.match:
            index.setdefault(match.source, []).append(each)
    return index


def _rounding_powers(found: Constant) -> tuple[float, float]:
    """Give the powers of floats that the graph quantizes as it runs, and of the error of doing so."""
    assert found.unrounded is not None
    rounded = found.open().values()
    floats = found.unrounded.open().values()
    signal = noise = 0.0
    for box in boxes(floats.shape):
        values = floats.full(box).astype(np.float64)
        signal += power(values)
        noise += power(rounded.full(box) - values)
    return signal, noise
