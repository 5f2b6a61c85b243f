"""Is each code the nearest to its weight?

Encoders differ in how they choose scales: importance matrices and fused multiply-add move them. But given its
scales, each of llama.cpp's encoders picks for a weight the nearest value that the block can hold. That can be
checked exactly and without an encoder, for any build and any importance matrix.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from validator.formats.gguf.blocks.layouts import Layout
from validator.formats.gguf.blocks.packing import Codes
from validator.formats.gguf.evidence.blocks import Blocks
from validator.formats.gguf.evidence.flaws import Flaw, Uncertainty
from validator.kernels.blocks import Ties
from validator.tensors.dtypes import FLOAT16, DType
from validator.tensors.lazy import Array

# Storing a scale or an offset as float16 moves a tie by this share of its value. The 1% is for float32 arithmetic.
TIE_SHIFT = 1.01 * FLOAT16.roundoff
# Steps. Rounding up or down at will can put two weights out of order by one step, but not by two.
LARGEST_INVERSION = 1


@cache
def ties_of(layout: Layout, uncertainty: Uncertainty) -> Ties:
    """Gather what decides a code's flaws, as float32, for numpy and for the kernels."""
    ties = Ties(
        lowest=layout.levels[0],
        highest=layout.levels[-1],
        widest_step=np.diff(layout.levels).max(),
        tie_share=TIE_SHIFT,
        absolute=uncertainty.absolute,
        underflow_error=0 if layout.rounds_to_stored_scale else layout.underflow_error,
        relative=uncertainty.relative,
        # Under eight bits, an F16 source reproduces nearly all blocks even of an encoder that read more digits.
        hides_rounding=uncertainty.relative <= FLOAT16.roundoff and layout.bits < 8,
        refits_scale=layout.refits_scale,
        largest_inversion=LARGEST_INVERSION,
        has_code_book=not layout.is_uniform,
    )
    if ties.has_code_book:
        nearest = _nearest_by_half_unit(layout.levels)
        ties.code_book[: len(layout.levels)] = layout.levels
        ties.nearest_by_half_unit[: len(nearest)] = nearest.tolist()
    return ties


def _with_nearer_level(layout: Layout, codes: Codes, steps: Array) -> Array:
    """List the flat indexes of the weights that have a nearer level than their own."""
    if layout.is_uniform:
        could_be_higher = steps > 0.5
        could_be_higher &= codes.levels < layout.levels[-1]
        could_be_lower = steps < -0.5
        could_be_lower &= codes.levels > layout.levels[0]
        return np.flatnonzero(np.logical_or(could_be_higher, could_be_lower, out=could_be_higher))
    steps += codes.levels
    return np.flatnonzero(_nearest_level(_clamp(steps, layout), layout.levels) != codes.levels)


def rounding_flaws(layout: Layout, blocks: Blocks, steps: Array, uncertainty: Uncertainty) -> Array:
    """Find the blocks with a code that is not the nearest, beyond what ties and `uncertainty` explain.

    `steps` is each weight's residual over its scale, and is overwritten.
    """
    assert blocks.codes is not None
    flaws = np.zeros(len(blocks), np.uint8)
    suspects = _with_nearer_level(layout, blocks.codes, steps)
    if len(suspects):
        _flag_suspects(flaws, suspects, layout, blocks, ties_of(layout, uncertainty))
    if layout.refits_scale and flaws.any():
        doubtful = np.flatnonzero(flaws & Flaw.NOT_NEAREST.value)
        flaws &= Flaw.OFF_REFERENCE.value
        flaws[doubtful] |= _order_flaws(blocks[doubtful])
    return flaws


def _flag_suspects(flaws: Array, suspects: Array, layout: Layout, blocks: Blocks, ties: Ties) -> None:
    """Add to `flaws` what these weights show. Arrays have an entry for each, measured from its group's offset."""
    codes = blocks.codes
    assert codes is not None
    block = suspects // blocks.type.block_values
    group = suspects // layout.group_size
    scale = codes.scales.take(group)
    offset = np.float32(0) if codes.offsets is None else codes.offsets.take(group)
    weight = blocks.source.take(suspects).astype(np.float32)
    decoded = codes.levels.take(suspects) * scale + offset
    wanted = weight - offset
    stored = decoded - offset
    position = _clamp(wanted / scale, layout)
    nearest = _nearest_level(position, layout.levels) * scale
    past_tie = (np.abs(weight - decoded) - np.abs(wanted - nearest)) / 2

    slack = (np.maximum(np.abs(wanted), np.abs(stored)) + np.abs(offset)) * ties.tie_share
    slack += ties.absolute
    slack += ties.underflow_error
    slack_with_source = slack + np.abs(weight) * ties.relative
    reference_slack = slack_with_source if ties.hides_rounding else slack
    flaws[block[past_tie > reference_slack]] |= Flaw.OFF_REFERENCE.value

    flaws[block[past_tie > slack_with_source]] |= Flaw.NOT_NEAREST.value
    widest_step = ties.widest_step * np.abs(scale)
    far = np.abs(position * scale - stored) > widest_step + slack_with_source
    flaws[block[far & (past_tie > slack)]] |= Flaw.FAR.value


def _clamp(position: Array, layout: Layout) -> Array:
    """Move positions into the range of the levels. NaN, from a scale of zero, goes to the lowest."""
    clamped: Array = position.clip(layout.levels[0], layout.levels[-1])
    clamped[np.isnan(clamped)] = layout.levels[0]
    return clamped


def _nearest_level(position: Array, levels: tuple[int, ...]) -> Array:
    half_units = (2 * (position - levels[0])).astype(np.intp)
    return np.asarray(_nearest_by_half_unit(levels).take(half_units))


@cache
def _nearest_by_half_unit(levels: tuple[int, ...]) -> Array:
    """Tabulate the nearest level for each half unit above the lowest. Levels are integers, so ties fall between."""
    centres = np.arange(2 * levels[0], 2 * levels[-1] + 1) / 2 + 0.25
    distances = np.abs(centres[:, None] - levels)
    return np.asarray(np.array(levels, np.int8)[distances.argmin(axis=1)])


def _order_flaws(blocks: Blocks) -> Array:
    """Check what is left where the scale was fitted after rounding: a larger weight has no smaller value."""
    codes = blocks.codes
    assert codes is not None
    levels = codes.levels * np.sign(codes.scales).astype(np.int8)
    in_order = np.take_along_axis(levels, np.lexsort((levels, blocks.widen_source())), axis=1)
    inversion = (np.maximum.accumulate(in_order, axis=1) - in_order).max(axis=1)
    flaws = np.zeros(len(blocks), np.uint8)
    flaws[inversion > 0] |= Flaw.NOT_NEAREST.value
    flaws[inversion > LARGEST_INVERSION] |= Flaw.FAR.value
    return flaws


def cast_flaws(dtype: DType, blocks: Blocks, uncertainty: Uncertainty) -> Array:
    """Find the floats that are not what casting their source to `dtype` gives. Each is a block of one."""
    source = blocks.widen_source()[:, 0]
    decoded = blocks.decode()[:, 0]
    error = np.abs(source - decoded)
    size = np.abs(source)
    power_of_two = np.ldexp(np.float32(1), np.frexp(size)[1] - 1) * (size > 0)
    # Two conversions of one checkpoint each round once.
    own = np.maximum(power_of_two * dtype.roundoff, dtype.underflow)
    inherited = np.maximum(power_of_two * uncertainty.relative, uncertainty.absolute)

    flaws = np.zeros(len(blocks), np.uint8)
    flaws[~(error <= own + uncertainty.absolute)] |= Flaw.OFF_REFERENCE.value
    flaws[~(error <= own + inherited)] |= Flaw.NOT_NEAREST.value
    flaws[~(error <= 2 * own + inherited)] |= Flaw.FAR.value
    flushed_to_zero = (decoded == 0) & (size < 2.0**dtype.min_exponent)  # as some converters do to subnormal numbers
    flaws[flushed_to_zero | (np.isnan(source) & np.isnan(decoded))] = 0
    return flaws
