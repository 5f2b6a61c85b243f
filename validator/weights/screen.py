"""The first pass over a tensor: is every code the nearest one? Most tensors need no other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from validator.kernels.grids import GridKernels, Kind, Rounding, Screened
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import CHUNK, Array, Box, boxes
from validator.tensors.tensor import aligned_bytes
from validator.weights.measure import HALF_STEP, HUGE, GridComparison, power
from validator.weights.workers import in_shares

# Values. A tuned tensor shows within its first few, at a fraction of the cost of a chunk.
PROBE = 2**14
# Values that are measured at a time. With one chunk, the calls around the arithmetic cost more than the cache saves.
BOX = 2 * CHUNK
# Boxes that one thread takes at a time: more than it reads ahead of packed codes that it has to transpose.
SHARE_BOXES = 128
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


def screen(comparison: GridComparison) -> Rounded | None:
    """Measure a tensor whose codes are all the nearest. Give None as soon as one turns out not to be."""
    rounding = rounding_of(comparison)
    kernels = rounding and GridKernels.of(comparison.stored, comparison.expected)

    def measure(box: Box) -> Rounded | None:
        """The usual cases take few passes over a box. What those leave open goes to the general measurement."""
        if box and rounding:
            sums = (kernels and kernels.screen(box, rounding)) or _in_numpy(comparison, box, rounding)
            if not sums.unexplained and sums.largest <= HUGE and math.isfinite(sums.signal + sums.noise):
                is_measured = rounding.kind == Kind.UNIFORM and not sums.clipped
                return Rounded(sums.signal, sums.noise, sums.largest if is_measured else HALF_STEP, sums.clipped)
        return _measure_cells(comparison, box)

    if comparison.pair.size > CHUNK and not measure(next(boxes(comparison.shape, PROBE))):
        return None
    is_refuted = False

    def measure_share(share: Sequence[Box]) -> list[Rounded]:
        nonlocal is_refuted
        parts = []
        for box in share:
            if is_refuted or not (part := measure(box)):
                is_refuted = True
                break
            parts.append(part)
        return parts

    all_boxes = list(boxes(comparison.shape, BOX))
    shares = [all_boxes[start : start + SHARE_BOXES] for start in range(0, len(all_boxes), SHARE_BOXES)]
    parts = chain([Rounded()], *in_shares(measure_share, shares))
    signal, noise, max_steps, clipped, cut_steps = zip(*parts, strict=True)
    return None if is_refuted else Rounded(sum(signal), sum(noise), max(max_steps), sum(clipped), max(cut_steps))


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


def rounding_of(comparison: GridComparison) -> Rounding | None:
    """Say what a tensor's codes are held to, or None if it is none of the usual cases."""
    stored = comparison.stored
    dtype = stored.dtype
    low, high = stored.grid.range
    if comparison.pair.must_be_identical or dtype.bits > 16:
        return None
    if stored.scale is None:
        return Rounding(Kind.CAST, limit=dtype.roundoff, floor=comparison.slack.absolute) if stored.is_float else None
    if stored.grid.uniform:  # half a step, and the slack at the range's end
        return Rounding(Kind.UNIFORM, low, high, HALF_STEP + (high - low) * comparison.relative_slack)
    if levels := stored.grid.levels:
        rounding = Rounding(Kind.CODE_BOOK, low, high, max(-low, high) * comparison.relative_slack)
        return rounding.with_distances(_distances_to_nearest(levels), _TABLE_CELLS / (high - low))
    # A step is a fixed share of the power of two below the position. That is under twice the power, as is its slack.
    return Rounding(Kind.FLOAT_GRID, low, high, dtype.roundoff + 2 * comparison.relative_slack, 2.0**dtype.min_exponent)


def _in_numpy(comparison: GridComparison, box: Box, rounding: Rounding) -> Screened:
    """Do what `screen_codes` of kernels/grids.c does."""
    stored = comparison.stored
    expected = as_float32(comparison.expected.full(box))
    if rounding.kind == Kind.CAST:
        error = as_float32(stored.codes.full(box)) - expected
        bound = np.abs(expected)
        bound *= rounding.limit
        bound += rounding.floor
        return Screened(power(expected), power(error), unexplained=not (np.abs(error, out=error) <= bound).all())
    codes, scale, zero = stored.parts(box)
    scale = as_float32(scale)
    error = _decoded(codes, zero if zero is not None and zero.any() else None, scale, stored.dtype.bits)
    error -= expected.reshape(codes.shape)
    sums = Screened(power(expected), power(error))
    error /= scale
    if rounding.kind == Kind.UNIFORM:
        return _on_uniform_grid(sums, rounding, error, codes)
    misses = missed_by(rounding, stored.grid.levels, error, codes)
    sums.largest = float(misses.max())
    if sums.largest > rounding.limit:
        # A scale that was rounded down, as NVFP4's are to float8, clips the largest value of its group.
        beyond = np.flatnonzero(misses > rounding.limit)
        end = np.where(error.take(beyond) > 0, rounding.lowest, rounding.highest)
        sums.clipped = len(beyond)
        sums.unexplained = bool((codes.take(beyond) != end).any())
    return sums


def _on_uniform_grid(sums: Screened, rounding: Rounding, error: Array, codes: Array) -> Screened:
    """Take each sign by itself, which halves the time where many values are clipped."""
    above = float(error.max())
    below = -float(error.min())
    sums.largest = max(above, below)
    # Symmetric block quantizers put a block's largest value at -8, so its negative saturates at 7.
    ends = (above, np.greater, rounding.limit, rounding.lowest), (below, np.less, -rounding.limit, rounding.highest)
    for overshoot, compare, bound, end in ends:
        if overshoot > rounding.limit and not sums.unexplained:
            beyond = compare(error, bound)
            sums.clipped += int(np.count_nonzero(beyond))
            beyond &= codes != int(end)
            sums.unexplained = bool(beyond.any())
    return sums


def _decoded(codes: Array, zero: Array | None, scale: Array, bits: int) -> Array:
    out = aligned_bytes(4 * codes.size).view(np.float32).reshape(codes.shape)
    if zero is None and codes.dtype == np.float32:
        return np.multiply(codes, scale, out=out)
    if zero is None:
        out[...] = codes
    elif bits < 8 and zero.dtype == codes.dtype and codes.dtype in (np.uint8, np.int8):
        out[...] = (codes - zero).view(np.int8)
    else:
        out[...] = codes
        out -= as_float32(zero)
    out *= scale
    return out


def missed_by(rounding: Rounding, levels: tuple[float, ...], error: Array, codes: Array) -> Array:
    """Give what `rounding.limit` bounds. `error` is each code less its source's position."""
    if rounding.kind == Kind.UNIFORM:
        return np.asarray(np.abs(error))
    position: Array = np.subtract(codes, error, dtype=np.float32)
    if rounding.kind == Kind.CODE_BOOK:  # how much further the code is than the nearest level
        position -= rounding.lowest
        position *= rounding.cells_per_unit
        excess: Array = np.abs(error)
        excess -= _distances_to_nearest(levels).take(position.astype(np.intp), mode="clip")
        return excess
    # The error's share of the power of two below the position, which is its exponent's bits alone.
    bits = position.view(np.int32)
    bits &= _EXPONENT_BITS
    np.clip(position, rounding.floor, rounding.highest, out=position)
    shares: Array = np.divide(error, position, out=position)
    return np.abs(shares, out=shares)


@cache
def _distances_to_nearest(levels: tuple[float, ...]) -> Array:
    """Cut a code book's range into cells, and give for each the furthest that a position in it is from a level."""
    edges = np.linspace(levels[0], levels[-1], _TABLE_CELLS + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    distances: Array = np.abs(centres[:, None] - levels).min(axis=1) + (edges[1] - edges[0])
    return distances.astype(np.float32)
