"""What a tensor's scales say about the values that they were computed from."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto
from math import prod

import numpy as np

from validator.tensors.encoded import Encoded
from validator.tensors.lazy import CHUNK, Array, boxes, extent
from validator.weights import thresholds
from validator.weights.blocks import block_counts, by_block, tiles
from validator.weights.causes import Cause, Diagnosis
from validator.weights.measure import HALF_STEP, GridComparison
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
    low = high = np.zeros(())
    are_powers_of_two = True
    # The first groups fit in one box, unless one alone takes several.
    for box in boxes(extent(next(tiles(stored.shape, stored.group, CHUNK)))):
        scale = stored.scale.read(box).astype(np.float64)
        mantissas, _ = np.frexp(np.abs(scale))
        are_powers_of_two &= bool((mantissas <= 0.5).all())  # a group of zeros may have a scale of 0
        positions = comparison.expected.full(box) / scale
        low = np.minimum(low, by_block(positions, stored.group, np.minimum))
        high = np.maximum(high, by_block(positions, stored.group, np.maximum))
    # A symmetric quantizer looks at the larger extreme alone.
    if any(_span_is_fixed(comparison, spans) for spans in (high - low, 2 * np.maximum(high, -low))):
        return ScaleOrigin.THIS_SOURCE
    # A float grid has the same relative precision under any scale, so quantizers are free in choosing it.
    if are_powers_of_two or stored.dtype.is_float:
        return ScaleOrigin.UNTOLD
    return ScaleOrigin.ELSEWHERE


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


def has_shifted_channel(comparison: GridComparison) -> bool:
    """Whether some row or column lies, on average, over half a step nearer to zero or further out than its source.

    Rounding cannot do that, and the errors that GPTQ passes on take either direction. A channel of zeros is a dead one.
    An eighth of the sample is read first: the least shift that counts is two of its standard errors over half a step.
    """
    for axis, count in enumerate(comparison.shape):
        others = tuple(other for other in range(len(comparison.shape)) if other != axis)
        across = comparison.shape[:axis] + comparison.shape[axis + 1 :]
        first, sample = (next(boxes(across, thresholds.CHANNEL_SAMPLE // share)) for share in (8, 1))
        size = prod(extent(sample))
        for (span,) in boxes((count,), CHUNK // size) if size >= thresholds.SAME_VALUES_COUNT else ():
            for box, sigmas in ((first, 0), (sample, thresholds.EXTREME_SIGMAS)):
                cells = comparison.cells((*box[:axis], span, *box[axis:]))
                outward = np.copysign(cells.steps, cells.error) * np.sign(cells.expected)
                is_shifted = np.abs(outward.mean(others)) - sigmas * outward.std(others) / size**0.5 > HALF_STEP
                if not is_shifted.any():
                    break
            if (is_shifted & cells.codes.any(others)).any():
                return True
    return False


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
    group = stored.group
    if stored.scale is None or not group or prod(group) > CHUNK:
        return False
    if prod(block_counts(stored.shape, group)) > MAX_SORTED_SCALES:
        return False
    parts = []
    for box in tiles(stored.shape, group):
        cells = comparison.cells(box)
        largest = by_block(np.abs(stored.scale.full(box)), group, np.maximum)
        parts.append((largest, by_block(cells.codes**2, group), by_block(cells.codes * cells.expected, group)))
    used, code_power, products = (np.concatenate(each, axis=None) for each in zip(*parts, strict=True))
    implied = np.abs(products / code_power)
    implied = np.where(np.isfinite(implied), implied, used)
    # Rounding errors of 1/sqrt(12) of a step blur each estimate by a share that shrinks with the codes' power.
    bounds = thresholds.MISPLACED_SCALE_SIGMAS / np.sqrt(12 * code_power)
    if np.count_nonzero(np.abs(implied / used - 1) > bounds) < 2:
        return False
    sorted_implied = np.sort(implied)
    sorted_used = np.sort(used)
    mismatch = np.quantile(np.abs(sorted_implied / sorted_used - 1), thresholds.SORTED_SCALES_SHARE)
    left = np.abs(sorted_implied - sorted_used).sum() / np.abs(implied - used).sum()
    return bool(mismatch <= np.median(bounds) and left < thresholds.LEFT_AFTER_SORTING)
