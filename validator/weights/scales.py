"""What a tensor's scales say about the values that they were computed from."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from math import prod

import numpy as np

from validator.tensors.encoded import Encoded
from validator.tensors.lazy import CHUNK, Array, Shape, boxes
from validator.weights import thresholds
from validator.weights.blocks import block_counts, by_block, tiles
from validator.weights.causes import Cause, Diagnosis
from validator.weights.measure import GridComparison
from validator.weights.verdict import State, Verdict

# Scales. To find out whether they are permuted, all of them are held in memory.
MAX_SORTED_SCALES = 4 * CHUNK


class ScaleOrigin(Enum):
    THIS_SOURCE = auto()
    """Most were computed from the extremes of the expected values."""
    ELSEWHERE = auto()
    """They come from other values, or from a search."""
    UNTOLD = auto()
    """They are powers of two, or it is not known which values share one."""


def scale_origin(comparison: GridComparison) -> ScaleOrigin:
    """Tell from a sample whether the scales were taken from this source.

    If they were, the extremes of each group span the same number of steps, such as 15 or 254.
    """
    stored = comparison.stored
    if stored.scale is None or not stored.group:
        return ScaleOrigin.UNTOLD
    low, high, are_powers_of_two = _extremes(comparison)
    # A symmetric quantizer looks at the larger extreme alone.
    if any(_span_is_fixed(comparison, spans) for spans in (high - low, 2 * np.maximum(high, -low))):
        return ScaleOrigin.THIS_SOURCE
    # A float grid has the same relative precision under any scale, so quantizers are free in choosing it.
    if are_powers_of_two or stored.dtype.is_float:
        return ScaleOrigin.UNTOLD
    return ScaleOrigin.ELSEWHERE


def _extremes(comparison: GridComparison) -> tuple[Array, Array, bool]:
    """Find the lowest and highest position in each of the first groups, and whether their scales are powers of two."""
    stored = comparison.stored
    assert stored.scale is not None
    sampled = next(boxes(block_counts(stored.shape, stored.group), max(1, CHUNK // prod(stored.group))))
    counts = tuple(stop for _, stop in sampled)
    region = tuple(map(min, np.multiply(counts, stored.group).tolist(), stored.shape))
    low = np.zeros(counts)
    high = np.zeros(counts)
    are_powers_of_two = True
    for box in boxes(region):
        scale = stored.scale.read(box).astype(np.float64)
        mantissas, _ = np.frexp(np.abs(scale))
        are_powers_of_two &= bool((mantissas <= 0.5).all())  # a group of zeros may have a scale of 0
        lowest = highest = comparison.expected.full(box) / scale
        groups = []
        for axis, (span, share) in enumerate(zip(box, stored.group, strict=True)):
            numbers, starts = np.unique(np.arange(*span) // share, return_index=True)
            groups.append(numbers)
            if share > 1:
                lowest = np.minimum.reduceat(lowest, starts, axis)
                highest = np.maximum.reduceat(highest, starts, axis)
        touched = np.ix_(*groups)
        low[touched] = np.minimum(low[touched], lowest)
        high[touched] = np.maximum(high[touched], highest)
    return low, high, are_powers_of_two


def _span_is_fixed(comparison: GridComparison, spans: Array) -> bool:
    """Whether most groups span one whole number of steps, or the range of a float grid."""
    stored = comparison.stored
    spans = spans[spans > 0]
    if not spans.size:
        return False
    low, high = stored.grid.range
    usual = np.rint(np.median(spans)) if stored.grid.uniform else high - low
    tolerance = comparison.relative_slack + thresholds.ARITHMETIC_ERROR
    if stored.scale_type.is_float and not stored.scale_type.is_wide_float:
        tolerance += stored.scale_type.roundoff
    return bool(np.count_nonzero(np.abs(spans - usual) <= usual * tolerance) > spans.size / 2)


def coarse_below(stored: Encoded) -> float:
    """Give the SQNR under which a tensor has lost half of the bits that its codes have."""
    bits = stored.dtype.mantissa + 2 if stored.dtype.is_float else stored.dtype.bits  # with its sign and leading 1
    return bits * thresholds.DECIBELS_PER_BIT / 2


def with_range_checked(comparison: GridComparison, sound: Verdict) -> Verdict:
    """Look at the range of a matrix whose codes are right, if they leave far less of it than their type could."""
    stored = comparison.stored
    is_coarse = sound.sqnr_db is not None and sound.sqnr_db < coarse_below(stored)
    has_many_codes = thresholds.MIN_BITS_OF_A_RANGE <= stored.dtype.bits <= 16 and not stored.grid.levels
    if not (is_coarse and has_many_codes and comparison.pair.is_matrix) or stored.scale is None:
        return sound
    clipped = 0
    lowest, highest = np.inf, -np.inf
    for box in boxes(comparison.shape):
        cells = comparison.cells(box)
        clipped += int(np.count_nonzero(cells.clipped))
        lowest, highest = min(lowest, cells.codes.min()), max(highest, cells.codes.max())
    low, high = comparison.ends
    share = clipped / comparison.pair.size
    is_wide = high - low + 2 >= 2**thresholds.MIN_BITS_OF_A_RANGE
    if is_wide and share > thresholds.MAX_TAIL_SHARE and clipped >= thresholds.SAME_VALUES_COUNT:
        return replace(sound, state=State.WRONG, diagnosis=Diagnosis(Cause.SCALE_TOO_SMALL, f"{share:.0%} of the"))
    used = int(highest - lowest) + 1
    is_wasteful = stored.grid.uniform and used <= thresholds.MIN_USED_SHARE * 2**stored.dtype.bits
    # A quantizer that keeps fewer bits in a wider type takes its scales from the extremes all the same.
    if is_wasteful and scale_origin(comparison) is not ScaleOrigin.THIS_SOURCE:
        remark = f"it uses {used:,} of {2**stored.dtype.bits:,} codes, which leaves an SQNR of {sound.sqnr_db:.1f} dB"
        return replace(sound, remark=remark)
    return sound


def are_permuted(comparison: GridComparison) -> bool:
    """Work out the scale that each group's codes imply, and see whether those are the stored ones, reordered."""
    stored = comparison.stored
    if stored.scale is None or not _can_sort_scales(stored.shape, stored.group):
        return False
    implied_parts = []
    used_parts = []
    bound_parts = []
    for box in tiles(stored.shape, stored.group):
        cells = comparison.cells(box)
        code_power = by_block(cells.codes**2, stored.group).ravel()
        implied_parts.append(np.abs(by_block(cells.codes * cells.expected, stored.group).ravel() / code_power))
        used_parts.append(by_block(np.abs(stored.scale.full(box)), stored.group, np.maximum).ravel())
        # Rounding errors of 1/sqrt(12) of a step blur each estimate by a share that shrinks with the codes' power.
        bound_parts.append(thresholds.MISPLACED_SCALE_SIGMAS / np.sqrt(12 * code_power))
    used = np.concatenate(used_parts)
    implied = np.concatenate(implied_parts)
    return _is_reordering(np.where(np.isfinite(implied), implied, used), used, np.concatenate(bound_parts))


def _can_sort_scales(shape: Shape, group: Shape) -> bool:
    if not group or prod(group) > CHUNK:
        return False
    return prod(block_counts(shape, group)) <= MAX_SORTED_SCALES


def _is_reordering(implied: Array, used: Array, bounds: Array) -> bool:
    if np.count_nonzero(np.abs(implied / used - 1) > bounds) < 2:
        return False
    sorted_implied = np.sort(implied)
    sorted_used = np.sort(used)
    mismatch = np.quantile(np.abs(sorted_implied / sorted_used - 1), thresholds.SORTED_SCALES_SHARE)
    left = np.abs(sorted_implied - sorted_used).sum() / np.abs(implied - used).sum()
    return bool(mismatch <= np.median(bounds) and left < thresholds.LEFT_AFTER_SORTING)
