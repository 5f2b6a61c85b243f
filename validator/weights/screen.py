"""The first pass over a tensor: is every code the nearest one? Most tensors need no other."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from validator.tensors.dtypes import as_float32
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import CHUNK, Array, Box, boxes
from validator.tensors.tensor import aligned_bytes
from validator.weights.measure import HALF_STEP, HUGE, GridComparison, power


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
    total = Rounded()
    for box in boxes(comparison.shape, _box_size(comparison.stored)):
        part = quick.measure(box) or _measure_cells(comparison, box)
        if part is None:
            return None
        total = total.plus(part)
    return total


def nearest_limit(comparison: GridComparison) -> float:
    """How many steps a correctly rounded integer code can be off: half a step, and the slack at the range's end."""
    low, high = comparison.stored.grid.range
    return HALF_STEP + (high - low) * comparison.relative_slack


def _box_size(stored: Encoded) -> int:
    """A box that holds one row of blocks can broadcast their scales instead of repeating them."""
    if not stored.group:
        return CHUNK
    row = stored.group[0] * math.prod(stored.shape[1:])
    return row if CHUNK // 4 <= row <= CHUNK else CHUNK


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
    noise = power(np.where(counted, cells.decoded - cells.expected, 0))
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
        if stored.is_float:
            return self._cast(box)
        if stored.scale is not None and stored.grid.uniform:
            return self._uniform(box)
        return None

    def _uniform(self, box: Box) -> Rounded | None:
        stored = self.stored
        assert stored.scale is not None
        expected = as_float32(self.comparison.expected.full(box))
        scale = as_float32(stored.scale.read(box))
        codes = stored.codes.full(box)
        error = self._from_zero_point(codes, box)
        error *= scale
        error -= expected
        signal = power(expected)
        noise = power(error)
        error *= 1 / scale
        above = float(error.max())
        below = -float(error.min())
        limit = nearest_limit(self.comparison)
        if above <= limit and below <= limit:
            return Rounded(signal, noise, max(above, below))
        if math.isnan(above) or max(above, below) > HUGE:
            return None
        # Symmetric block quantizers put a block's largest value at -8, so its negative saturates at 7.
        low, high = stored.grid.range
        clipped = 0
        for overshoot, compare, bound, end in ((above, np.greater, limit, low), (below, np.less, -limit, high)):
            if overshoot > limit:
                beyond = compare(error, bound)
                clipped += int(np.count_nonzero(beyond))
                beyond &= codes != end
                if beyond.any():
                    return None
        return Rounded(signal, noise, HALF_STEP, clipped)

    def _from_zero_point(self, codes: Array, box: Box) -> Array:
        """Write the codes less their zero points into the scratch buffer, as float32."""
        if self._scratch is None or len(self._scratch) < codes.size:
            self._scratch = aligned_bytes(4 * codes.size).view(np.float32)
        out = self._scratch[: codes.size].reshape(codes.shape)
        zero = self.stored.zero.read(box) if self.stored.zero else None
        if zero is None or not np.count_nonzero(zero):
            out[...] = codes
        elif self.stored.dtype.bits < 8 and zero.dtype == codes.dtype and codes.itemsize == 1:
            out[...] = (codes - zero).view(np.int8)
        else:
            out[...] = codes
            out -= zero.astype(np.float32)
        return out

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
