"""How far stored codes lie from the values that they stand for, in steps of their grid."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from validator.tensors.dtypes import FLOAT16, DType, as_float32
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, Box
from validator.weights import thresholds
from validator.weights.pair import Rounding, WeightPair

# Steps. A code that is off by more is not the nearest; one that is off by more than a whole step is no neighbour.
HALF_STEP = 0.5
# Steps. Stands for NaN and infinite errors, so that sums stay finite and every bound fails.
HUGE = 1e6
# Where no bit may differ, steps are made this much finer, so that one unit in the last place is far off.
IDENTICAL_FINENESS = 16
# Values. A float32 sum of so many is good to seven digits, and that of a whole chunk to only four.
SUMMED_RUN = 2**10


def sqnr(signal: float, noise: float) -> float | None:
    """Give the ratio of two powers in decibels, or None if it has no meaning."""
    if not (0 < signal < math.inf and noise < math.inf):
        return None
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise)


def power(values: Array) -> float:
    """Sum the squares. Long arrays are summed in runs, which float64 adds up."""
    flat = values.ravel()
    whole_runs = len(flat) // SUMMED_RUN * SUMMED_RUN
    rest = flat[whole_runs:]
    if not whole_runs:
        return float(rest.dot(rest))
    runs = flat[:whole_runs].reshape(-1, SUMMED_RUN)
    return float(np.vecdot(runs, runs).sum(dtype=np.float64)) + float(rest.dot(rest))


def finite(values: Array) -> Array:
    """Put 0 for NaN and infinity."""
    if np.isfinite(values).all():
        return values
    return np.nan_to_num(values, nan=0, posinf=0, neginf=0)


class Slack(NamedTuple):
    """The error that a sound quantizer can make on top of its rounding."""

    relative: float
    """As a share of the value."""
    absolute: float
    computing: float
    """As a share of the terms, if the expected values were computed."""

    @staticmethod
    def of(stored: Encoded, source_dtype: DType) -> Slack:
        computing = thresholds.RECOMPUTING_ERROR
        if coarsest := max(_half_roundoff(source_dtype), _half_roundoff(stored.dtype)):
            computing = thresholds.HALF_PRECISION_ROUNDINGS * coarsest
        absolute = thresholds.FLOAT32_FLOOR
        if stored.is_float:
            if stored.dtype is FLOAT16:
                absolute = thresholds.FLOAT16_FLOOR
            return Slack(0.0, absolute, computing)
        # Codes are often chosen with a float32 scale that is then stored narrower, or in the source's type.
        relative = thresholds.ARITHMETIC_ERROR + _half_roundoff(stored.scale_type) + _half_roundoff(source_dtype)
        if stored.scale_type is FLOAT16:
            low, high = stored.grid.range
            absolute = thresholds.FLOAT16_FLOOR * min(high - low, 2**16)
        return Slack(relative, absolute, computing)


def _half_roundoff(dtype: DType) -> float:
    return dtype.roundoff if dtype.is_half else 0.0


class Cells(NamedTuple):
    """One box, element by element."""

    decoded: Array
    expected: Array
    error: Array
    """The first less the second."""
    steps: Array
    """The error less the slack; 0 where the value is clipped."""
    clipped: Array
    """The source lies beyond the range, and the code is at that end."""
    codes: Array
    position: Array
    """Where the source lies on the grid. Like `codes`, it is measured from the zero point."""
    zero: Array | float


class GridComparison:
    """A pair's codes beside the expected values, with the slack that their types call for."""

    def __init__(self, pair: WeightPair, ends: tuple[float, float] | None = None) -> None:
        """The pair's tensor must have codes. `ends` saves reading them all to find where they saturate."""
        stored = pair.stored.encoded()
        assert stored is not None
        self.pair = pair
        self.stored = stored
        self.expected = pair.expected
        self.shape = stored.shape
        self.slack = Slack.of(stored, pair.source_dtype)
        self._ends = ends

    @property
    def relative_slack(self) -> float:
        """All of the slack that grows with the value."""
        if self.pair.magnitude is None:
            return self.slack.relative
        return self.slack.relative + self.slack.computing

    @property
    def ends(self) -> tuple[float, float]:
        """The codes at which the quantizer saturated.

        Those are the type's ends, or narrower ones: -127 for a symmetric range, 64 or 63 for `reduce_range`.
        """
        stored = self.stored
        low, high = stored.grid.range
        if self._ends or not stored.grid.uniform:
            return self._ends or (low, high)
        least, most = high, low
        for codes in stored.codes.chunks():
            least = min(least, int(codes.min()))
            most = max(most, int(codes.max()))
            if (least, most) == (low, high):
                break
        # AWQ clamps a group to ±m and then finds its zero point, at a tie. One limit then lands a code short.
        short = int(self.pair.rounding is Rounding.TUNED and stored.zero is not None and stored.dtype.bits > 2)
        lowest = least if _ends_a_range(-least) else low
        highest = most if _ends_a_range(most) else high
        self._ends = max(lowest, low + short), min(highest, high - short)
        return self._ends

    def cells(self, box: Box) -> Cells:
        stored = self.stored
        work: Any = stored.working_type
        expected = _widened(self.expected.full(box), work)
        raw = _widened(stored.codes.full(box), work)
        zero = _widened(stored.zero.read(box), work) if stored.zero else 0.0
        codes = raw - zero if stored.zero else raw
        if stored.scale is None:
            decoded = codes
            position = expected
            step = self._step_without_scale(expected)
            clipped = np.zeros(codes.shape, bool)
        else:
            scale = _widened(stored.scale.read(box), work)
            decoded = codes * scale
            position = expected / scale
            step = np.abs(scale)
            if not stored.grid.uniform:
                step = step * stored.grid.gap(position + zero).astype(work)
            clipped = self._clipped(raw, position - codes)

        slack = self._slack_at(box, expected)
        error = decoded - expected
        steps = np.abs(error)
        steps -= slack
        np.clip(steps, 0, np.inf, out=steps)  # twice as fast as np.maximum with a scalar
        steps /= step
        if not steps.max() <= HUGE:
            steps = np.where(_agree(decoded, expected, slack), 0, np.fmin(steps, HUGE))
            position = np.where(np.isfinite(position), position, codes)
        np.copyto(steps, 0, where=clipped)
        return Cells(decoded, expected, error, steps, clipped, codes, position, zero)

    def _step_without_scale(self, expected: Array) -> Array | float:
        dtype = self.stored.dtype
        step: Array | float = 1.0
        if dtype.is_float:
            step = np.maximum(np.abs(expected), 2.0**dtype.min_exponent) * (2 * dtype.roundoff)
        if self.pair.must_be_identical:
            return step / IDENTICAL_FINENESS
        return step

    def _clipped(self, raw: Array, outward: Array) -> Array:
        """`raw` are the codes as stored, and `outward` how far above them the source lies."""
        low, high = self.ends
        margin = HALF_STEP if self.stored.grid.uniform else 0.0
        above = (raw >= high) & (outward > margin)
        below = (raw <= low) & (outward < -margin)
        clipped: Array = (above | below) & np.isfinite(outward)
        return clipped

    def _slack_at(self, box: Box, expected: Array) -> Array | float:
        pair = self.pair
        if pair.must_be_identical:
            return 0.0
        slack: Array = np.abs(expected)
        slack *= self.slack.relative
        slack += self.slack.absolute
        if pair.magnitude is not None:
            slack += np.abs(pair.magnitude.read(box)) * self.slack.computing
        if pair.uncertainty is not None:
            slack += pair.uncertainty.read(box)
        return slack


def _widened(values: Array, work: Any) -> Array:
    values = np.atleast_1d(values)
    return as_float32(values) if work is np.float32 else values.astype(work, copy=False)


def _ends_a_range(outward: float) -> bool:
    """Whether a code lies a power of two, or one less, outward from zero, as a range of three bits or more ends."""
    size = int(outward)
    return size > 2 and 1 in (size.bit_count(), (size + 1).bit_count())


def _agree(decoded: Array, expected: Array, slack: Array | float) -> Array:
    """Find the elements that are right, where infinities, NaN or a scale of zero spoil a count in steps."""
    same = (decoded == expected) | (np.isnan(decoded) & np.isnan(expected))
    within_slack = (np.abs(decoded - expected) <= slack) & np.isfinite(expected)
    agreeing: Array = same | within_slack
    return agreeing
