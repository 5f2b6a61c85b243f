"""Gross damage to quantized blocks: lost scales, lost signs, and far too much error."""

from __future__ import annotations

import numpy as np

from validator.formats.gguf.blocks.groups import count_per_run, sum_of_squares
from validator.formats.gguf.blocks.layouts import Layout
from validator.formats.gguf.blocks.packing import Codes
from validator.formats.gguf.evidence.blocks import Blocks
from validator.formats.gguf.evidence.flaws import Flaw
from validator.formats.gguf.evidence.scan import Scan
from validator.tensors.lazy import Array

# A block's L2 error, in units of what plain rounding gives. Clipping and sparse blocks reach 5 in the coarsest types.
BLOCK_ERROR_RATIO = 8.0
# An importance matrix can give up a whole block for one weight, so no multiple of plain rounding holds. These bound
# the L2 error in units of the block's signal. A scale alone, refitted to a code of 1, is off by at most half.
REFITTED_ERROR_SHARE = 0.75
# With an offset or a search, the error can pass the signal.
SEARCHED_ERROR_SHARE = 2.0
# Unrelated codes oppose the sign of 128 of 256 weights, with a deviation of 8; this is three deviations fewer.
UNRELATED_SIGN_SHARE = 104 / 256
# The grid types store signs for runs of this many weights.
SIGN_RUN = 8
# A scale vanishes when it is under the type's underflow; a fitted scale can be a few times under the plain one.
VANISHING_MARGIN = 4.0
# ggml takes weights under this for zeros, and their squares leave float32.
SMALLEST_WEIGHT = 1e-15
# A group's scale has at least four bits, so it rounds to zero only under a 30th of the largest in its block. A group
# without a scale that is off by this share of the block's largest weight has therefore lost it.
LOST_GROUP_SHARE = 1 / 4


def error_per_peak(layout: Layout) -> float:
    """Estimate the squared error of a group whose largest magnitude is 1. A step s leaves s^2 / 12 a weight."""
    step: float = 2 ** (1 - layout.bits)
    return layout.group_size * step**2 / 12


def plain_rounding_error(layout: Layout, peaks: Array) -> Array:
    """Estimate the squared error that plain rounding gives each block, from the largest magnitude of each group."""
    error = sum_of_squares(peaks) * error_per_peak(layout)
    error += peaks.shape[1] * layout.group_size * layout.underflow_error**2  # of a subnormal scale
    return error


def damage_flaws(layout: Layout, blocks: Blocks, scanned: Scan, plain_error: Array, *, with_imatrix: bool) -> Array:
    """Find the blocks that are erased or noisy, or that have lost their signs."""
    peaks = scanned.peaks
    smallest_stored = max(VANISHING_MARGIN * layout.underflow_error, SMALLEST_WEIGHT)

    def storable(indexes: Array) -> Array:
        return np.asarray(indexes[peaks[indexes].max(axis=1) > smallest_stored])

    flaws = np.zeros(len(blocks), np.uint8)
    flaws[storable(np.flatnonzero(scanned.decoded_power == 0))] = Flaw.ERASED
    has_groups = peaks.shape[1] > 1
    if layout.unpack is None:
        flaws[storable(_with_wrong_signs(layout, blocks, peaks))] |= Flaw.FAR.value
    elif has_groups and not with_imatrix and blocks.codes:
        flaws[_with_lost_groups(layout, blocks, blocks.codes, peaks)] |= Flaw.ERASED.value

    noisy = np.flatnonzero(~(scanned.error <= BLOCK_ERROR_RATIO**2 * plain_error))
    if with_imatrix and len(noisy):
        limit = _largest_error_share(layout) ** 2 * sum_of_squares(blocks[noisy].widen_source())
        noisy = noisy[~(scanned.error[noisy] <= limit)]
    flaws[noisy] |= Flaw.NOISY.value
    return flaws


def _largest_error_share(layout: Layout) -> float:
    has_scale_alone = layout.refits_scale and layout.levels[0] < 0
    return REFITTED_ERROR_SHARE if has_scale_alone else SEARCHED_ERROR_SHARE


def _with_wrong_signs(layout: Layout, blocks: Blocks, peaks: Array) -> Array:
    """Codes that index a grid are found by a search with no simple rule, but they keep the signs of their weights."""
    products = blocks.widen_source() * blocks.decode()
    block_values = products.shape[1]
    opposed = products < 0
    wrong = count_per_run(opposed, block_values) > UNRELATED_SIGN_SHARE * block_values
    wrong &= np.einsum("ij->i", products) <= 0
    if layout.sign_changes is not None:
        # A scale that is fitted to one important weight can come out negative, and flip all signs of its group.
        changes = np.minimum(count_per_run(opposed, SIGN_RUN), count_per_run(products > 0, SIGN_RUN))
        wrong[np.flatnonzero(changes > layout.sign_changes) * SIGN_RUN // block_values] = True
    # After a group of zeros, ggml's IQ3_S encoder writes the codes of the following groups one place early.
    suspects = np.flatnonzero(wrong)
    return np.asarray(suspects[peaks[suspects].all(axis=1)])


def _with_lost_groups(layout: Layout, blocks: Blocks, codes: Codes, peaks: Array) -> Array:
    groups = np.flatnonzero(codes.scales == 0)
    if not len(groups):
        return groups
    residual = blocks.source.reshape(-1, layout.group_size)[groups].astype(np.float32)
    if codes.offsets is not None:
        residual -= codes.offsets.take(groups)[:, None]
    block = groups // codes.scales.shape[1]
    limit = LOST_GROUP_SHARE * peaks[block].max(axis=1) + VANISHING_MARGIN * layout.underflow_error
    return np.asarray(block[np.abs(residual).max(axis=1) > limit])
