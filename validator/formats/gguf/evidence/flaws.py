"""What can be wrong with a block, told without an encoder.

Encoders differ in how they choose scales: importance matrices and fused multiply-add move them. But given its
scales, each of llama.cpp's encoders picks for a weight the nearest value that the block can hold. That can be
checked exactly, for any build and any importance matrix. Arrays are float32 [blocks, weights of a block].
"""

from __future__ import annotations

from enum import IntFlag
from functools import cache
from typing import NamedTuple

import numpy as np

from validator.formats.gguf.blocks.layouts import Layout
from validator.formats.gguf.file.types import F16, TensorType
from validator.tensors.lazy import Array

# A block's L2 error, in units of what plain rounding gives. Clipping and sparse blocks reach 5 in the coarsest types.
BLOCK_RATIO = 8.0
# Unrelated codes oppose the sign of 128 of 256 weights, with a deviation of 8; this is three deviations fewer.
UNRELATED_SIGNS = 104 / 256
# A scale vanishes when it is under the type's underflow; a fitted scale can be a few times under the plain one.
VANISHING_MARGIN = 4.0
# ggml takes weights under this for zeros, and their squares leave float32.
SMALLEST = 1e-15


class Flaw(IntFlag):
    """The most serious first."""

    ERASED = 1
    """It, or a group in it, has no scale, though its source is large enough to be stored."""
    NOISY = 2
    """Its error is far above that of plain rounding, or not finite."""
    FAR = 4
    """A code is not even one of the two that enclose its weight."""
    STRAY = 8
    """A code is not the nearest, even if the encoder saw the weight before it was rounded to the source's type."""
    INEXACT = 16
    """It differs from the reference by more than builds do. That counts only if the other blocks reproduce it."""


DEFECTS = Flaw.ERASED | Flaw.NOISY | Flaw.FAR | Flaw.STRAY


def power(values: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", values, values))


def peaks(values: Array, group: int) -> Array:
    """[blocks, groups]: the largest magnitudes. Floats without their sign order as integers, which reduce faster."""
    magnitudes = values.reshape(-1).view(np.int32) & 0x7FFFFFFF
    largest = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.size, group))
    return np.asarray(largest.view(np.float32).reshape(len(values), -1))


class Blocks(NamedTuple):
    stored: Array
    source: Array
    decoded: Array


def block_flaws(layout: Layout, source_type: TensorType, steered: bool, blocks: Blocks) -> tuple[Array, Array]:
    """Each block's flaws but for its noise, and the squared error that plain rounding would give it."""
    largest = peaks(blocks.source, layout.group)
    # Rounding to a grid of step s leaves s^2 / 12 a weight; a subnormal scale adds an error of its own.
    expected = power(largest * np.float32(2 ** (1 - layout.bits))) * (layout.group / 12)
    expected += blocks.source.shape[1] * layout.floor**2
    flaws = np.zeros(len(expected), np.uint8)
    flaws[np.flatnonzero(power(blocks.decoded) == 0)] = Flaw.ERASED
    if layout.scales is None:
        _signs(flaws, layout, blocks, largest)
    at = np.flatnonzero(flaws)
    flaws[at[~(largest[at].max(axis=1) > max(VANISHING_MARGIN * layout.floor, SMALLEST))]] = 0
    if layout.scales is not None:
        scales, offsets = layout.scales(blocks.stored)
        _rounding(flaws, layout, source_type, blocks, scales, offsets)
        if not steered and scales.shape[1] > 1:
            _lost_groups(flaws, layout, blocks, scales, largest)
    return flaws, expected


def noisy(layout: Layout, steered: bool, error: Array, expected: Array, signal: Array) -> Array:
    """Which blocks have too large a squared error, or one that is not finite."""
    limit = BLOCK_RATIO**2 * expected
    if steered:
        # An importance matrix can give up a whole block for one weight, so no multiple of plain rounding holds.
        # A scale alone, refitted to a code of 1, is off by at most half; with an offset the error can pass the signal.
        limit = np.fmax(limit, signal * (0.75**2 if layout.refits and layout.levels[0] < 0 else 2**2))
    return np.asarray(~(error <= limit))


def _counts(truths: Array, run: int) -> Array:
    return np.asarray(np.einsum("ij->i", truths.view(np.uint8).reshape(-1, run), dtype=np.uint16))


def _signs(flaws: Array, layout: Layout, blocks: Blocks, largest: Array) -> None:
    """Codes that index a grid are found by a search with no simple rule, but they keep signs."""
    products, size = blocks.source * blocks.decoded, blocks.source.shape[1]
    wrong = (_counts(products < 0, size) > UNRELATED_SIGNS * size) & (np.einsum("ij->i", products) <= 0)
    if layout.sign_changes is not None:
        # A scale that is fitted to one important weight can come out negative, and turn all signs of its group.
        changed = np.minimum(_counts(products < 0, 8), _counts(products > 0, 8)) > layout.sign_changes
        wrong[np.flatnonzero(changed) * 8 // size] = True
    # After a group of zeros, ggml's IQ3_S encoder writes the codes of the following groups one place early.
    at = np.flatnonzero(wrong)
    flaws[at[largest[at].all(axis=1)]] |= Flaw.FAR.value


def _lost_groups(flaws: Array, layout: Layout, blocks: Blocks, scales: Array, largest: Array) -> None:
    """A group's scale has at least four bits, so it rounds to zero only under a 30th of the largest in its block."""
    at, group = np.nonzero(scales == 0)
    if len(at):
        source, decoded = (values.reshape(*scales.shape, -1)[at, group] for values in (blocks.source, blocks.decoded))
        limit = largest[at].max(axis=1) / 4 + VANISHING_MARGIN * layout.floor
        flaws[at[np.abs(source - decoded).max(axis=1) > limit]] |= Flaw.ERASED.value


@cache
def _nearest(levels: tuple[int, ...]) -> Array:
    """The level nearest to each half unit above the lowest. Levels are integers, so ties fall between the entries."""
    centres = np.arange(2 * levels[0], 2 * levels[-1] + 1) / 2 + 0.25
    return np.asarray(np.array(levels, np.float32)[np.abs(centres[:, None] - levels).argmin(axis=1)])


def _rounding(
    flaws: Array, layout: Layout, source_type: TensorType, blocks: Blocks, scales: Array, offsets: Array | None
) -> None:
    _, source, decoded = blocks
    levels, gaps = layout.levels, np.diff(layout.levels)
    errors = np.abs(source - decoded).reshape(-1)
    # Only a weight that is off by more than half of the smallest gap can have a nearer level.
    at = np.flatnonzero(errors > np.repeat(np.abs(scales.reshape(-1)) * np.float32(gaps.min() / 2), layout.group))
    group = at // layout.group
    scale, offset = scales.reshape(-1).take(group), 0 if offsets is None else offsets.reshape(-1).take(group)
    weight = source.reshape(-1).take(at)
    wanted, stored = weight - offset, decoded.reshape(-1).take(at) - offset
    level = np.fmin(np.fmax(wanted / scale, levels[0]), levels[-1])
    nearest = _nearest(levels).take((2 * (level - levels[0])).astype(np.intp)) * scale
    past_tie = (errors.take(at) - np.abs(wanted - nearest)) / 2
    # Storing the scale and offset as float16 moves the ties; so does rounding the weight to the source's type.
    slack = (np.maximum(np.abs(wanted), np.abs(stored)) + np.abs(offset)) * np.float32(1.01 * F16.roundoff)
    slack += np.float32(source_type.underflow + (0 if layout.rerounds else layout.floor))
    off = np.flatnonzero(past_tie > slack)
    block = at[off] // source.shape[1]
    # Under eight bits, an F16 source reproduces nearly all blocks even of an encoder that saw more digits.
    inherited = np.abs(weight[off]) * source_type.roundoff
    reproduces = source_type == F16 and layout.bits < 8
    flaws[block[past_tie[off] > slack[off] + inherited * reproduces]] |= Flaw.INEXACT.value
    slack = slack[off] + inherited
    stray = past_tie[off] > slack
    if layout.refits:
        _order(flaws, np.unique(block[stray]), source, decoded, np.abs(scales))
    else:
        distance = np.abs(level[off] * scale[off] - stored[off])
        flaws[block[stray]] |= Flaw.STRAY.value
        flaws[block[distance > gaps.max() * np.abs(scale[off]) + slack]] |= Flaw.FAR.value


def _order(flaws: Array, suspects: Array, source: Array, decoded: Array, steps: Array) -> None:
    """Where the scale may have been fitted after rounding, what remains is that a larger weight has no smaller code."""
    order = np.argsort(source[suspects], axis=1) + suspects[:, None] * source.shape[1]
    rising = np.diff(source.reshape(-1).take(order), axis=1) > 0
    drop = -(np.diff(decoded.reshape(-1).take(order), axis=1) * rising).min(axis=1)
    flaws[suspects[drop > 0]] |= Flaw.STRAY.value
    # Rounding up or down at will can put two weights out of order by one step, but not by two.
    flaws[suspects[drop > 1.5 * steps[suspects, 0]]] |= Flaw.FAR.value


def cast_flaws(kind: TensorType, source_type: TensorType, source: Array, decoded: Array) -> Array:
    """The flaws of floats, one a block, that differ from what casting the source gives."""
    error, size = np.abs(source - decoded)[:, 0], np.abs(source)[:, 0]

    def rounding(of: TensorType) -> Array:
        return np.asarray(
            np.maximum(np.ldexp(np.float32(of.roundoff), np.frexp(size)[1] - 1) * (size > 0), of.underflow)
        )

    # Two conversions of one checkpoint each round once. Some converters flush subnormal numbers to zero.
    own, inherited = rounding(kind), rounding(source_type)
    excused = (np.isnan(source) & np.isnan(decoded))[:, 0] | ((decoded[:, 0] == 0) & (size < 2.0**kind.min_exponent))
    flaws = ~(error <= 2 * own + inherited) * Flaw.FAR.value | ~(error <= own + inherited) * Flaw.STRAY.value
    flaws |= ~(error <= own + source_type.underflow) * Flaw.INEXACT.value
    return np.asarray(np.where(excused, 0, flaws).astype(np.uint8))
