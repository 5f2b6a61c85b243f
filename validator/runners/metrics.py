"""Statistics that are summed over samples: how far two outputs differ, and how an activation uses its range."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Shape

# Exporters write the lowest float32 where they mean minus infinity, and half precision then makes it that.
_AS_GOOD_AS_INFINITE = 1e30


def decibels(signal: float, error: float) -> float:
    """Return the ratio of two powers in dB."""
    if error == 0:
        return math.inf
    if signal == 0:
        return -math.inf
    return 10 * (math.log10(signal) - math.log10(error))


def _chunks(values: Array) -> Iterator[Array]:
    flat = values.reshape(-1)
    for start in range(0, flat.size, CHUNK):
        yield flat[start : start + CHUNK].astype(np.float64)


class Tolerance(NamedTuple):
    """As numpy's `isclose` takes them."""

    rtol: float
    atol: float


class ShapeMismatch(NamedTuple):
    expected: Shape
    found: Shape


@dataclass
class Difference:
    """The difference of an output from a reference. Sums leave out the places where either is not finite.

    The values of an output that is not float are labels: each has the power 1, and so has each disagreement.
    """

    tolerance: Tolerance | None = None
    shape: Shape | None = None
    """Of the reference, in the first sample. None if either model lacks the output."""
    shape_mismatch: ShapeMismatch | None = None
    """The first one. Such samples are not measured."""
    is_labels: bool = False
    count: int = 0
    signal: float = 0.0
    """The reference's sum of squares."""
    power: float = 0.0
    """The output's sum of squares."""
    error: float = 0.0
    """The sum of the squared differences."""
    dot_product: float = 0.0
    total_diff: float = 0.0
    max_diff: float = 0.0
    low: float = 0.0
    high: float = 0.0
    """The span of the reference, with zero in it."""
    not_finite: int = 0
    """Values that are NaN or infinite where the reference is neither."""
    not_close: int = 0
    """Values outside the tolerance."""
    rows: int = 0
    rows_agreeing: int = 0
    worst_sample: int = 0
    _samples: int = 0
    _worst_error: float = -1.0

    def add(self, reference: Array, other: Array) -> None:
        """Take in one sample."""
        if self.shape is None:
            self.shape = reference.shape
        self.is_labels = reference.dtype.kind != "f"
        if reference.shape == other.shape:
            sample_error = self._add_values(reference, other)
            self._add_rows(reference, other)
        else:
            sample_error = math.inf
            self.shape_mismatch = self.shape_mismatch or ShapeMismatch(reference.shape, other.shape)
        if sample_error > self._worst_error:
            self._worst_error = sample_error
            self.worst_sample = self._samples
        self._samples += 1

    def _add_values(self, reference: Array, other: Array) -> float:
        """Return the error that the sample adds, which is infinite if it has new NaNs."""
        error_before = self.error
        not_finite_before = self.not_finite
        if "U" in (reference.dtype.kind, other.dtype.kind):
            other = reference.astype(str) == other.astype(str)
            reference = np.ones(reference.shape)
        for chunks in zip(_chunks(reference), _chunks(other), strict=True):
            self._add_chunk(*chunks)
        if self.not_finite > not_finite_before:
            return math.inf
        return self.error - error_before

    def _add_chunk(self, reference: Array, other: Array) -> None:
        if self.tolerance is not None:
            self.not_close += int(np.count_nonzero(~np.isclose(other, reference, *self.tolerance, equal_nan=True)))
        is_ordinary = reference @ reference + other @ other < _AS_GOOD_AS_INFINITE
        if not is_ordinary:
            reference, other = self._finite_part(reference, other)
        diff = np.abs(other - reference)
        self.count += diff.size
        self.total_diff += float(diff.sum())
        self.max_diff = max(self.max_diff, float(diff.max(initial=0)))
        if self.is_labels:
            diff = np.sign(diff)
            reference = np.ones(diff.shape)
            other = reference - diff
        self.low = min(self.low, float(reference.min(initial=0)))
        self.high = max(self.high, float(reference.max(initial=0)))
        self.signal += float(reference @ reference)
        self.power += float(other @ other)
        self.dot_product += float(reference @ other)
        self.error += float(diff @ diff)

    def _finite_part(self, reference: Array, other: Array) -> tuple[Array, Array]:
        """Count the new NaNs and infinities, and return the values that are finite on both sides."""
        finite_before = np.abs(reference) < _AS_GOOD_AS_INFINITE
        finite_now = np.isfinite(other)
        new_nan = np.isnan(other) & ~np.isnan(reference)
        self.not_finite += int(np.count_nonzero((finite_before & ~finite_now) | new_nan))
        kept = finite_before & finite_now
        return reference[kept], other[kept]

    def _add_rows(self, reference: Array, other: Array) -> None:
        is_scores = reference.dtype.kind == other.dtype.kind == "f"
        has_rows = other.size > 1 and other.shape[-1] > 1
        if is_scores and has_rows:
            agreeing = reference.argmax(-1) == other.argmax(-1)
            self.rows += agreeing.size
            self.rows_agreeing += int(agreeing.sum())

    @property
    def mean_diff(self) -> float:
        return self.total_diff / max(1, self.count)

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.error)

    def share_of_signal(self, error: float) -> float:
        """Return an error as a share of the reference's power, or 0 if that has none."""
        if self.signal == 0:
            return 0.0
        return error / self.signal

    @property
    def cosine(self) -> float:
        if self.error == 0:
            return 1.0
        norms = math.sqrt(self.signal) * math.sqrt(self.power)
        if norms == 0:
            return 0.0
        return max(-1.0, min(1.0, self.dot_product / norms))

    @property
    def top1(self) -> float | None:
        """The share of rows, along the last axis, whose largest value is in the same place; or of equal labels."""
        if self.is_labels and self.count:
            return 1 - self.error / self.count
        if self.rows:
            return self.rows_agreeing / self.rows
        return None

    @property
    def never_comparable(self) -> bool:
        """The shapes differ in every sample."""
        return self.shape_mismatch is not None and self.count == 0


Differences = dict[str, Difference]
"""By the name of the source's output."""


class SliceSpans:
    """The lowest and the highest value in each slice of an output along one axis."""

    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.low: Array = np.zeros(0)
        self.high: Array = np.zeros(0)
        self.count = 0
        """The values in each slice, or 0 if the samples have no such slices in common."""
        self._is_usable = True

    def add(self, values: Array) -> None:
        self._is_usable &= self._fits(values)
        if not self._is_usable:
            self.count = 0
            return
        other_axes = tuple(axis for axis in range(values.ndim) if axis != self.axis % values.ndim)
        low = values.min(other_axes).astype(np.float64)
        high = values.max(other_axes).astype(np.float64)
        if self.count:
            low = np.minimum(self.low, low)
            high = np.maximum(self.high, high)
        self.low = low
        self.high = high
        self.count += values.size // len(low)

    def _fits(self, values: Array) -> bool:
        if values.ndim < 2 or values.size == 0 or values.dtype.kind != "f":
            return False
        return self.count == 0 or values.shape[self.axis] == len(self.low)


@dataclass
class RangeUsage:
    """How an activation sits in its range. All values are in steps from the zero point; exact zeros do not count."""

    range_low: float
    range_high: float
    finest_step: float
    """The distance from zero to the next code."""
    count: int = 0
    zeros: int = 0
    clipped: int = 0
    near_zero: int = 0
    """Values nearer to zero than the next code is."""
    signal: float = 0.0
    clipped_power: float = 0.0
    """The power of what lies beyond the ends."""
    lowest: float = 0.0
    highest: float = 0.0

    def add(self, steps: Array) -> None:
        for chunk in _chunks(steps):
            values = chunk
            if not math.isfinite(chunk @ chunk):
                values = chunk[np.isfinite(chunk)]
            count = int(np.count_nonzero(values))
            zeros = values.size - count
            self.count += count
            self.zeros += zeros
            self.near_zero += int(np.count_nonzero(np.abs(values) < self.finest_step)) - zeros
            self.signal += float(values @ values)
            self._add_ends(values)

    def _add_ends(self, values: Array) -> None:
        lowest = float(values.min(initial=0))
        highest = float(values.max(initial=0))
        self.lowest = min(self.lowest, lowest)
        self.highest = max(self.highest, highest)
        if lowest < self.range_low or highest > self.range_high:
            beyond = (values - np.clip(values, self.range_low, self.range_high)) * (values != 0)
            self.clipped += int(np.count_nonzero(np.abs(beyond) > self.finest_step))
            self.clipped_power += float(beyond @ beyond)

    @property
    def used_share(self) -> float:
        """The share of the range that the values span."""
        return (self.highest - self.lowest) / (self.range_high - self.range_low)
