"""How far one model's output is from another's, summed over samples."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Shape

# Exporters write the lowest float32 where they mean minus infinity, and half precision then makes it that.
_AS_GOOD_AS_INFINITE = 1e30


def decibels(signal: float, error: float) -> float:
    return math.inf if error == 0 else -math.inf if signal == 0 else 10 * (math.log10(signal) - math.log10(error))


@dataclass
class Gap:
    """The difference of an output from a reference. Sums leave out the places where either is not finite.

    The values of an output that is not float are labels: each has the power 1, and so has each disagreement.
    """

    rtol: float = 0.0
    atol: float = 0.0
    shape: Shape | None = None
    """Of the reference, in the first sample."""
    misshapen: tuple[Shape, Shape] | None = None
    """The first pair of shapes that differ, the reference's first. Such samples are not measured."""
    discrete: bool = False
    count: int = 0
    signal: float = 0.0
    error: float = 0.0
    power: float = 0.0
    product: float = 0.0
    total_diff: float = 0.0
    max_diff: float = 0.0
    low: float = 0.0
    high: float = 0.0
    not_finite: int = 0
    """Values that are NaN or infinite where the reference is neither."""
    not_close: int = 0
    """Values that fail numpy's `isclose` with `rtol` and `atol`."""
    rows: int = 0
    rows_agreeing: int = 0
    worst_sample: int = 0
    _samples: int = 0
    _worst: float = -1.0

    def add(self, reference: Array, other: Array) -> None:
        before, broken = self.error, self.not_finite
        self.shape = reference.shape if self.shape is None else self.shape
        self.discrete = reference.dtype.kind != "f"
        if reference.shape != other.shape:
            self.misshapen = self.misshapen or (reference.shape, other.shape)
        else:
            ours, theirs = reference.reshape(-1), other.reshape(-1)
            if "U" in (ours.dtype.kind, theirs.dtype.kind):
                ours, theirs = np.ones(ours.shape), ours.astype(str) == theirs.astype(str)
            for start in range(0, ours.size, CHUNK):
                self._add(*(values[start : start + CHUNK].astype(np.float64) for values in (ours, theirs)))
            if not self.discrete and other.dtype.kind == "f" and other.ndim and other.size and other.shape[-1] > 1:
                agreeing = reference.argmax(-1) == other.argmax(-1)
                self.rows += agreeing.size
                self.rows_agreeing += int(agreeing.sum())
        badness = math.inf if self.not_finite > broken or reference.shape != other.shape else self.error - before
        if badness > self._worst:
            self._worst, self.worst_sample = badness, self._samples
        self._samples += 1

    def _add(self, reference: Array, other: Array) -> None:
        self.not_close += int(np.count_nonzero(~np.isclose(other, reference, self.rtol, self.atol, equal_nan=True)))
        ordinary, finite = np.abs(reference) < _AS_GOOD_AS_INFINITE, np.isfinite(other)
        self.not_finite += int(np.count_nonzero(~finite & (ordinary | (np.isnan(other) & ~np.isnan(reference)))))
        if not (kept := ordinary & finite).all():
            reference, other = reference[kept], other[kept]
        diff = np.abs(other - reference)
        self.count += diff.size
        self.total_diff += float(diff.sum())
        self.max_diff = max(self.max_diff, float(diff.max(initial=0)))
        if self.discrete:
            reference, other, diff = np.ones(diff.shape), (diff == 0) * 1.0, (diff != 0) * 1.0
        self.low = min(self.low, float(reference.min(initial=0)))
        self.high = max(self.high, float(reference.max(initial=0)))
        self.signal += float(np.square(reference).sum())
        self.power += float(np.square(other).sum())
        self.product += float((reference * other).sum())
        self.error += float(np.square(diff).sum())

    @property
    def mean_diff(self) -> float:
        return self.total_diff / max(1, self.count)

    @property
    def sqnr(self) -> float:
        return decibels(self.signal, self.error)

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.signal) * math.sqrt(self.power)
        return 1.0 if self.error == 0 else max(-1.0, min(1.0, self.product / norms)) if norms else 0.0

    @property
    def top1(self) -> float | None:
        """The share of rows, along the last axis, whose largest value is in the same place; or of equal labels."""
        if self.discrete:
            return 1 - self.error / self.count if self.count else None
        return self.rows_agreeing / self.rows if self.rows else None


class Spans:
    """The lowest and the highest value in each slice of an output along one axis, over all samples."""

    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.low: Array = np.zeros(0)
        self.high: Array = np.zeros(0)
        self.count = 0
        """The values in each slice. It is negative once the axis has changed its length."""

    def add(self, values: Array) -> None:
        length = values.shape[self.axis] if values.ndim > 1 and values.size and values.dtype.kind == "f" else 0
        if self.count < 0 or not length or (self.count and length != len(self.low)):
            self.count = -1
            return
        others = tuple(axis for axis in range(values.ndim) if axis != self.axis % values.ndim)
        low, high = values.min(others).astype(np.float64), values.max(others).astype(np.float64)
        self.low = np.minimum(self.low, low) if self.count else low
        self.high = np.maximum(self.high, high) if self.count else high
        self.count += values.size // length


@dataclass
class Fit:
    """How an activation sits in its range. All values are in steps from the zero point; exact zeros do not count."""

    low: float
    high: float
    finest: float
    """The distance from zero to the next code."""
    count: int = 0
    clipped: int = 0
    faint: int = 0
    """Values nearer to zero than the next code is."""
    signal: float = 0.0
    cut: float = 0.0
    """The power of what lies beyond the ends."""
    least: float = 0.0
    most: float = 0.0

    def add(self, steps: Array) -> None:
        flat = steps.reshape(-1)
        for start in range(0, flat.size, CHUNK):
            values = flat[start : start + CHUNK]
            values = values[np.isfinite(values) & (values != 0)].astype(np.float64)
            beyond = values - np.clip(values, self.low, self.high)
            self.count += values.size
            self.clipped += int(np.count_nonzero(np.abs(beyond) > self.finest))
            self.faint += int(np.count_nonzero(np.abs(values) < self.finest))
            self.signal += float(np.square(values).sum())
            self.cut += float(np.square(beyond).sum())
            self.least = min(self.least, float(values.min(initial=0)))
            self.most = max(self.most, float(values.max(initial=0)))

    @property
    def used(self) -> float:
        """The share of the range that the values span."""
        return (self.most - self.least) / (self.high - self.low)
