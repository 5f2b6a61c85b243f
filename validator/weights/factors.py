"""Fits decoded = expected * (a factor for each input channel) * (a factor for each output channel)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Box, InMemory, Lazy, Mapped, Shape, boxes, broadcast_index
from validator.weights import thresholds
from validator.weights.measure import GridComparison, finite
from validator.weights.pair import Channels

# Alternating least squares gains a digit or two a round on a dense weight. A weight that is too large to keep in
# memory is read twice for each round, and gets fewer.
ROUNDS = 40
ROUNDS_WHEN_REREAD = 8
# A fit has settled once a round moves no factor by more than this share of its value, or of its bound.
SETTLED_SHARE_OF_VALUE = 1e-7
SETTLED_SHARE_OF_BOUND = 0.01
# Elements of the sums that are kept in memory, and of the tensor that they are made from.
MAX_KEPT_SUMS = 4 * CHUNK
MAX_KEPT_TENSOR = 64 * CHUNK
# The weight in a fit of a saturated code, which only says that the value was at least this large.
SATURATED_WEIGHT = 1e-6
# Bounds are worst cases of errors that mostly cancel. This many times their statistical sum is ample for a mean.
MEAN_BOUND_MARGIN = 4


class Factor(NamedTuple):
    """`bound` is the most that rounding alone can have moved each value: infinite where the data say nothing."""

    value: Array
    bound: Array

    @property
    def significant(self) -> bool:
        """It is certainly not 1."""
        return not self.agrees(ONE)

    def agrees(self, other: Factor) -> bool:
        return not (np.abs(self.value - other.value) > self.bound + other.bound).any()

    def times(self, other: Factor) -> Factor:
        bound = np.abs(self.value) * other.bound + np.abs(other.value) * self.bound + self.bound * other.bound
        return Factor(self.value * other.value, np.where(np.isnan(bound), np.inf, bound))

    def mean(self, axes: tuple[int, ...]) -> Factor:
        """Average along the axes, giving the better known values more weight."""
        weights = 1 / np.maximum(self.bound, 1e-30) ** 2
        total = weights.sum(axes, keepdims=True)
        value = np.where(total > 0, (weights * self.value).sum(axes, keepdims=True) / total, 1)
        return Factor(value, np.minimum(self.bound.min(axes, keepdims=True), MEAN_BOUND_MARGIN / np.sqrt(total)))

    def flat(self) -> Factor:
        return Factor(self.value.reshape(-1), self.bound.reshape(-1))


ONE = Factor(np.ones(1), np.zeros(1))
UNKNOWN = Factor(np.ones(1), np.full(1, np.inf))


class Fit(NamedTuple):
    """The two factors are only fixed up to a constant that one gains and the other loses."""

    inputs: Factor
    outputs: Factor

    def lazy(self, shape: Shape) -> Lazy:
        """Spread their product over a weight."""
        inputs, outputs = (InMemory(factor.value, shape) for factor in self)
        return Mapped(np.multiply, inputs, outputs)

    def doubt(self, shape: Shape) -> Lazy:
        """Give the share by which their product may be off."""
        shares = (np.fmin(factor.bound / np.abs(factor.value), thresholds.MAX_FACTOR_DOUBT) for factor in self)
        return Mapped(np.maximum, *(InMemory(share, shape) for share in shares))


class _Sums(NamedTuple):
    """Terms of the normal equations in one box, summed over the axes that neither factor runs along."""

    box: Box
    products: Array
    squares: Array
    rounding: Array
    """How far rounding can have moved `products`."""


class _Outliers(NamedTuple):
    """The values that lie further than `limit` from an earlier fit."""

    factors: Lazy
    limit: float


def fit(comparison: GridComparison, channels: Channels, outliers: _Outliers | None = None) -> Fit:
    """Find the factors by weighted least squares, solving for each in turn."""
    kept_shape = tuple(map(max, channels.inputs, channels.outputs))
    kept = None
    if prod(kept_shape) <= MAX_KEPT_SUMS and prod(comparison.shape) <= MAX_KEPT_TENSOR:
        kept = list(_sums(comparison, kept_shape, outliers))

    def solve(shape: Shape, other: Factor) -> Factor:
        return _solve(kept or _sums(comparison, kept_shape, outliers), shape, other.value)

    inputs = Factor(np.ones(channels.inputs), np.zeros(channels.inputs))
    outputs = solve(channels.outputs, inputs)
    # With one input channel in a group, as in a depthwise Conv, the output factor says it all.
    if kept_shape == channels.outputs:
        return Fit(inputs, outputs)
    for _ in range(ROUNDS if kept else ROUNDS_WHEN_REREAD):
        before = outputs.value
        inputs = solve(channels.inputs, outputs)
        outputs = solve(channels.outputs, inputs)
        tolerance = np.maximum(SETTLED_SHARE_OF_VALUE * np.abs(before), SETTLED_SHARE_OF_BOUND * outputs.bound)
        if (np.abs(outputs.value - before) <= tolerance).all():
            break
    return Fit(inputs, outputs)


def fit_without_outliers(comparison: GridComparison, earlier: Fit, noise: float) -> Fit:
    """Fit again, without the values that an earlier fit missed by far. Its errors had the power `noise`."""
    limit = thresholds.OUTLIER_SIGMAS * (noise / prod(comparison.shape)) ** 0.5
    channels = Channels(earlier.inputs.value.shape, earlier.outputs.value.shape)
    return fit(comparison, channels, _Outliers(earlier.lazy(comparison.shape), limit))


def _sums(comparison: GridComparison, kept_shape: Shape, outliers: _Outliers | None) -> Iterator[_Sums]:
    summed = tuple(axis for axis, size in enumerate(kept_shape) if size == 1)
    slack = comparison.slack
    for box in boxes(comparison.shape):
        expected = comparison.expected.full(box).astype(np.float64)
        decoded = comparison.stored.decode(box).astype(np.float64)
        weight, rounding = _precision(comparison, box, decoded)
        if outliers is not None:
            weight = weight * (np.abs(decoded - expected * outliers.factors.read(box)) <= outliers.limit)
        rounding = rounding + np.abs(decoded) * (slack.relative + slack.computing) + slack.absolute
        weighted = weight * expected
        terms = (weighted * decoded, weighted * expected, np.abs(weighted) * rounding)
        yield _Sums(box, *(finite(term).sum(summed, keepdims=True) for term in terms))


def _precision(comparison: GridComparison, box: Box, decoded: Array) -> tuple[Array | float, Array]:
    """Give each value's weight in the fit, and the most that rounding can have moved it."""
    stored = comparison.stored
    if stored.scale is None:
        # The step of a float follows its size. Weighting by that would let the smallest values decide.
        return 1.0, np.abs(decoded) * stored.dtype.roundoff
    codes = stored.codes.full(box)
    scale = np.abs(stored.scale.read(box).astype(np.float64))
    weight = 1 / (scale * scale)
    # At four bits and fewer the end codes are too many to do without.
    if stored.dtype.bits > 4:
        low, high = comparison.ends
        weight = np.where((codes <= low) | (codes >= high), SATURATED_WEIGHT, 1.0) * weight
    return weight, scale * stored.grid.gap(codes) / 2


def _solve(parts: Iterable[_Sums], shape: Shape, other: Array) -> Factor:
    """Find the best factor of the given shape, the other being fixed."""
    products = np.zeros(shape)
    squares = np.zeros(shape)
    rounding = np.zeros(shape)
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    for part in parts:
        fixed = other[broadcast_index(other.shape, part.box)]
        channels = broadcast_index(shape, part.box)
        products[channels] += (part.products * fixed).sum(axes, keepdims=True)
        squares[channels] += (part.squares * (fixed * fixed)).sum(axes, keepdims=True)
        rounding[channels] += (part.rounding * np.abs(fixed)).sum(axes, keepdims=True)
    known = squares > 0
    return Factor(np.where(known, products / squares, 1), np.where(known, rounding / squares, np.inf))
