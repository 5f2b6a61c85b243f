"""Fits found = expected * (a factor for each input channel) * (a factor for each output channel)."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Box, InMemory, Lazy, Mapped, Shape, boxes, slices
from validator.weights.measure import Comparison

# Alternating least squares gains a digit or two a round on a dense weight.
ROUNDS = 40
SETTLED = 1e-7
KEPT_IN_MEMORY = 4 * CHUNK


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
        weights = 1 / np.maximum(self.bound, 1e-30) ** 2
        total = weights.sum(axes, keepdims=True)
        value = np.where(total > 0, (weights * self.value).sum(axes, keepdims=True) / total, 1)
        # The bounds are worst cases of errors that mostly cancel; four times their statistical sum is ample.
        return Factor(value, np.minimum(self.bound.min(axes, keepdims=True), 4 / np.sqrt(total)))

    def flat(self) -> Factor:
        return Factor(self.value.reshape(-1), self.bound.reshape(-1))


ONE = Factor(np.ones(1), np.zeros(1))
UNKNOWN = Factor(np.ones(1), np.full(1, np.inf))


class Fit(NamedTuple):
    inputs: Factor
    outputs: Factor

    def lazy(self, shape: Shape) -> Lazy:
        return Mapped(np.multiply, InMemory(self.inputs.value, shape), InMemory(self.outputs.value, shape))

    def doubt(self, shape: Shape) -> Lazy:
        """By what share the product of the two factors may be off; a tenth at most, or it would hide damage."""
        shares = (np.fmin(part.bound / np.abs(part.value), 0.1) for part in self)
        return Mapped(np.maximum, *(InMemory(share, shape) for share in shares))


class _Part(NamedTuple):
    """Terms of the normal equations, summed over the axes that neither factor runs along."""

    box: Box
    cross: Array
    power: Array
    reach: Array


class _Trim(NamedTuple):
    """Leave out the values that lie further than `limit` from an earlier fit."""

    factors: Lazy
    limit: float


def _parts(comparison: Comparison, kept: Shape, trim: _Trim | None) -> Iterator[_Part]:
    found, grid = comparison.found, comparison.found.grid
    summed = tuple(axis for axis, size in enumerate(kept) if size == 1)
    for box in boxes(found.shape):
        expected, decoded = comparison.expected.full(box).astype(np.float64), found.decode(box).astype(np.float64)
        if found.scale is None:
            # The step of a float follows its size. Weighting by that would let the smallest values decide.
            weight, half = np.ones(expected.shape), np.abs(decoded) * grid.dtype.roundoff
        else:
            codes, scale = found.codes.full(box).astype(np.float64), np.abs(found.scale.read(box).astype(np.float64))
            half = scale * grid.gap(codes) / 2
            # A saturated code only says that the value was at least this large.
            low, high = comparison.ends
            weight = (
                np.where((codes <= low) | (codes >= high), 1e-6, 1.0) if grid.dtype.bits > 4 else np.ones(codes.shape)
            )
            weight = weight / (scale * scale)
        if trim is not None:
            weight = weight * (np.abs(decoded - expected * trim.factors.read(box)) <= trim.limit)
        half = half + np.abs(decoded) * (comparison.relative + comparison.computing) + comparison.floor
        terms = (weight * decoded * expected, weight * expected * expected, weight * np.abs(expected) * half)
        yield _Part(box, *(np.nan_to_num(t, nan=0, posinf=0, neginf=0).sum(summed, keepdims=True) for t in terms))


def _within(shape: Shape, box: Box) -> tuple[slice, ...]:
    return slices(tuple((0, 1) if size == 1 else span for size, span in zip(shape, box, strict=True)))


def _solve(parts: Iterator[_Part], shape: Shape, other: Array) -> Factor:
    """The best factor of the given shape, the other being fixed."""
    cross, power, reach = np.zeros(shape), np.zeros(shape), np.zeros(shape)
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    for part in parts:
        fixed, where = other[_within(other.shape, part.box)], _within(shape, part.box)
        cross[where] += (part.cross * fixed).sum(axes, keepdims=True)
        power[where] += (part.power * fixed * fixed).sum(axes, keepdims=True)
        reach[where] += (part.reach * np.abs(fixed)).sum(axes, keepdims=True)
    known = power > 0
    return Factor(np.where(known, cross / power, 1), np.where(known, reach / power, np.inf))


def fit_without_outliers(comparison: Comparison, earlier: Fit, noise: float) -> Fit:
    """Fit again, without the values that an earlier fit, whose errors had the power `noise`, missed by 3 sigma."""
    shape = comparison.found.shape
    trim = _Trim(earlier.lazy(shape), 3 * (noise / prod(shape)) ** 0.5)
    return fit(comparison, earlier.inputs.value.shape, earlier.outputs.value.shape, trim)


def fit(comparison: Comparison, inputs: Shape, outputs: Shape, trim: _Trim | None = None) -> Fit:
    """The two factors are only fixed up to a constant that one gains and the other loses."""
    kept = tuple(map(max, inputs, outputs))
    small = prod(kept) <= KEPT_IN_MEMORY and prod(comparison.found.shape) <= 16 * KEPT_IN_MEMORY
    cached = list(_parts(comparison, kept, trim)) if small else None

    def parts() -> Iterator[_Part]:
        return _parts(comparison, kept, trim) if cached is None else iter(cached)

    inner = Factor(np.ones(inputs), np.zeros(inputs))
    outer = _solve(parts(), outputs, inner.value)
    # With one input channel in a group, as in a depthwise Conv, the output factor says it all.
    if any(size > 1 and other == 1 for size, other in zip(inputs, outputs, strict=True)):
        for _ in range(ROUNDS if cached else ROUNDS // 5):
            before = outer.value
            inner = _solve(parts(), inputs, outer.value)
            outer = _solve(parts(), outputs, inner.value)
            if (np.abs(outer.value - before) <= np.maximum(SETTLED * np.abs(before), outer.bound / 100)).all():
                break
    return Fit(inner, outer)
