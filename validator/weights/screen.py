"""The first pass over a tensor: is every code the nearest one? Most tensors need no other."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import CHUNK, Array, Box, boxes
from validator.tensors.tensor import aligned_bytes
from validator.weights.measure import HALF_STEP, HUGE, GridComparison, power

# Values. A tuned tensor shows within its first few, at a fraction of the cost of a chunk.
PROBE = 2**14
# Values that are measured at a time. With one chunk, the calls around the arithmetic cost more than the cache saves.
BOX = 2 * CHUNK
_EXPONENT_BITS = 0x7F800000
# Cells of the table that stands for a code book. The width of one is slack: a thousandth of NF4's smallest step.
_TABLE_CELLS = 2**14


class Rounded(NamedTuple):
    """A tensor, or a part of one, in which every code is the nearest."""

    signal: float = 0
    noise: float = 0
    max_steps: float = 0
    clipped: int = 0
    cut_steps: float = 0
    """By how much a value was clipped at most, at an end that lies inside the type's range."""

    def plus(self, other: Rounded) -> Rounded:
        return Rounded(
            self.signal + other.signal,
            self.noise + other.noise,
            max(self.max_steps, other.max_steps),
            self.clipped + other.clipped,
            max(self.cut_steps, other.cut_steps),
        )


def screen(comparison: GridComparison) -> Rounded | None:
    """Measure a tensor whose codes are all the nearest. Give None as soon as one turns out not to be."""
    quick = _QuickPass(comparison)
    if comparison.pair.size > CHUNK:
        probe = next(boxes(comparison.shape, PROBE))
        if not (quick.measure(probe) or _measure_cells(comparison, probe)):
            return None
    total = Rounded()
    for box in boxes(comparison.shape, BOX):
        part = quick.measure(box) or _measure_cells(comparison, box)
        if part is None:
            return None
        total = total.plus(part)
    return total


def nearest_limit(comparison: GridComparison) -> float:
    """How many steps a correctly rounded integer code can be off: half a step, and the slack at the range's end."""
    low, high = comparison.stored.grid.range
    return HALF_STEP + (high - low) * comparison.relative_slack


def _measure_cells(comparison: GridComparison, box: Box) -> Rounded | None:
    cells = comparison.cells(box)
    max_steps = float(cells.steps.max())
    if max_steps > HALF_STEP:
        return None
    low, high = comparison.stored.grid.range
    raw = cells.codes + cells.zero
    cut = cells.clipped & (raw > low + 1) & (raw < high - 1)
    cut_steps = float(np.abs(cells.position - cells.codes).max(where=cut, initial=0))
    counted = np.isfinite(cells.expected)
    signal = power(np.where(counted, cells.expected, 0))
    noise = power(np.where(counted, cells.error, 0))
    return Rounded(signal, noise, max_steps, int(cells.clipped.sum()), cut_steps)


class _QuickPass:
    """The usual cases in few passes over a box. None leaves the box to the general measurement."""

    def __init__(self, comparison: GridComparison) -> None:
        self.comparison = comparison
        self.stored = comparison.stored
        self._scratch: Array | None = None

    def measure(self, box: Box) -> Rounded | None:
        stored = self.stored
        if not box or self.comparison.pair.must_be_identical or stored.dtype.bits > 16:
            return None
        if stored.scale is None:
            return self._cast(box) if stored.is_float else None
        codes, scale, zero = stored.parts(box)
        scale = as_float32(scale)
        if zero is not None and not zero.any():
            zero = None
        if zero is not None and not stored.grid.uniform:
            return None
        error = self._decoded(codes, zero, scale)
        expected = as_float32(self.comparison.expected.full(box)).reshape(codes.shape)
        error -= expected
        powers = Rounded(power(expected), power(error))
        error /= scale
        if stored.grid.uniform:
            return self._on_uniform_grid(powers, error, codes)
        if stored.grid.levels:
            return self._on_code_book(powers, error, codes)
        return self._on_float_grid(powers, error, codes)

    def _decoded(self, codes: Array, zero: Array | None, scale: Array) -> Array:
        """Decode into the scratch buffer, as float32."""
        if self._scratch is None or len(self._scratch) < codes.size:
            self._scratch = aligned_bytes(4 * codes.size).view(np.float32)
        out = self._scratch[: codes.size].reshape(codes.shape)
        if zero is None and codes.dtype == np.float32:
            return np.multiply(codes, scale, out=out)
        if zero is None:
            out[...] = codes
        elif self.stored.dtype.bits < 8 and zero.dtype == codes.dtype and codes.itemsize == 1:
            out[...] = (codes - zero).view(np.int8)
        else:
            out[...] = codes
            out -= as_float32(zero)
        out *= scale
        return out

    def _on_uniform_grid(self, powers: Rounded, error: Array, codes: Array) -> Rounded | None:
        """`error` is each code less its source's position, here and below."""
        above = float(error.max())
        below = -float(error.min())
        limit = nearest_limit(self.comparison)
        if above <= limit and below <= limit:
            return powers._replace(max_steps=max(above, below))
        if math.isnan(above) or max(above, below) > HUGE:
            return None
        # Symmetric block quantizers put a block's largest value at -8, so its negative saturates at 7.
        low, high = self.stored.grid.range
        clipped = 0
        for overshoot, compare, bound, end in ((above, np.greater, limit, low), (below, np.less, -limit, high)):
            if overshoot > limit:
                beyond = compare(error, bound)
                clipped += int(np.count_nonzero(beyond))
                beyond &= codes != end
                if beyond.any():
                    return None
        return powers._replace(max_steps=HALF_STEP, clipped=clipped)

    def _on_float_grid(self, powers: Rounded, error: Array, codes: Array) -> Rounded | None:
        dtype = self.stored.dtype
        # A step is a fixed share of the power of two below the position, which is its exponent's bits alone.
        power_of_two = np.subtract(codes, error, dtype=np.float32)
        bits = power_of_two.view(np.int32)
        bits &= _EXPONENT_BITS
        np.clip(power_of_two, 2.0**dtype.min_exponent, dtype.largest, out=power_of_two)
        shares = np.divide(error, power_of_two, out=power_of_two)
        # A position is under twice that power, and its slack is a share of it.
        limit = dtype.roundoff + 2 * self.comparison.relative_slack
        return self._unless_clipped(powers, np.abs(shares, out=shares), limit, error, codes)

    def _on_code_book(self, powers: Rounded, error: Array, codes: Array) -> Rounded | None:
        levels = self.stored.grid.levels
        cell = np.subtract(codes, error, dtype=np.float32)
        cell -= levels[0]
        cell *= _TABLE_CELLS / (levels[-1] - levels[0])
        excess = np.abs(error)
        excess -= _distances_to_nearest(levels).take(cell.astype(np.intp), mode="clip")
        limit = max(-levels[0], levels[-1]) * self.comparison.relative_slack
        return self._unless_clipped(powers, excess, limit, error, codes)

    def _unless_clipped(
        self, powers: Rounded, measure: Array, limit: float, error: Array, codes: Array
    ) -> Rounded | None:
        """Accept a box in which a measure of the error keeps to its limit, but for values that are clipped.

        A scale that was rounded down, as NVFP4's are to float8, clips the largest value of its group.
        """
        largest = float(measure.max())
        if largest <= limit:
            return powers._replace(max_steps=HALF_STEP)
        if not largest <= HUGE:
            return None
        beyond = np.flatnonzero(measure > limit)
        low, high = self.stored.grid.range
        end = np.where(error.take(beyond) > 0, low, high)
        if (codes.take(beyond) != end).any():
            return None
        return powers._replace(max_steps=HALF_STEP, clipped=len(beyond))

    def _cast(self, box: Box) -> Rounded | None:
        expected = as_float32(self.comparison.expected.full(box))
        error = as_float32(self.stored.codes.full(box)) - expected
        signal = power(expected)
        noise = power(error)
        bound = np.abs(expected)
        bound *= self.stored.dtype.roundoff
        bound += self.comparison.slack.absolute
        if noise < math.inf and (np.abs(error, out=error) <= bound).all():
            return Rounded(signal, noise, HALF_STEP)
        return None


@cache
def _distances_to_nearest(levels: tuple[float, ...]) -> Array:
    """Cut a code book's range into cells, and give for each the furthest that a position in it is from a level."""
    edges = np.linspace(levels[0], levels[-1], _TABLE_CELLS + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    distances: Array = np.abs(centres[:, None] - levels).min(axis=1) + (edges[1] - edges[0])
    return distances.astype(np.float32)
