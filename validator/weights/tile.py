"""The sums that a `Deviation` is gathered from, for one tile of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from validator.kernels.grids import GridKernels, Tuning
from validator.tensors.dtypes import FLOAT16, as_float32
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import CHUNK, Array, Box, Shape, Spread, extent
from validator.weights.blocks import block_counts, max_by_block, sum_by_block, tiles
from validator.weights.measure import HALF_STEP, HUGE, GridComparison, finite, power

# Values. The measurement of a uniform grid makes some hundred calls for each tile, and holds few arrays.
UNIFORM_TILE = 2 * CHUNK


class Codes(NamedTuple):
    """Totals over some of a tensor's codes."""

    total: int = 0
    noise: float = 0
    """The power of their errors."""
    square_steps: float = 0
    """The same in steps, less the slack."""


class GridSums(NamedTuple):
    """Sums over each block, on the grid. A clipped value counts as lying at its code."""

    positions: Array
    """Of the squares of the source's positions, which are measured from the zero point."""
    errors: Array
    """Of the squares of the errors, each being a code less its position."""
    products: Array
    """Of each error times its position."""
    offsets: Array
    """Of the errors themselves."""

    @staticmethod
    def of(position: Array, error: Array, block: Shape) -> GridSums:
        return GridSums(
            positions=sum_by_block(block, position, position),
            errors=sum_by_block(block, error, error),
            products=sum_by_block(block, error, position),
            offsets=sum_by_block(block, error),
        )


class Tile(NamedTuple):
    signal: float
    noise: float
    far: Codes
    rounding: float
    """The power, on the grid, of the error that plain rounding would have."""
    grid: GridSums
    max_steps: Array
    square_steps: Array
    """These two are by block."""
    is_off: Array
    is_live: Array
    """These two are by value: its code is not the nearest; it does not decode to zero."""


def measure_tiles(comparison: GridComparison, block: Shape) -> Iterator[tuple[Box, Tile]]:
    if not _is_plainly_uniform(comparison, block):
        for box in tiles(comparison.shape, block):
            yield box, _on_any_grid(comparison, box, block)
        return
    kernels = None if comparison.pair.uncertainty else GridKernels.of(comparison.stored, comparison.expected)
    for box in tiles(comparison.shape, block, UNIFORM_TILE):
        tile = kernels and _in_kernel(kernels, comparison, box, block)
        yield box, tile or _on_uniform_grid(comparison, box, block) or _on_any_grid(comparison, box, block)


def _in_kernel(kernels: GridKernels, comparison: GridComparison, box: Box, block: Shape) -> Tile | None:
    """Have a kernel do what `_on_uniform_grid` does."""
    absolute_slack = comparison.slack.absolute if comparison.stored.scale_type is FLOAT16 else 0
    tallied = kernels.tally(box, block, Tuning(*comparison.ends, comparison.relative_slack, absolute_slack))
    if tallied is None:
        return None
    positions, errors, products, offsets, square_steps, max_steps = tallied.by_block
    signal, noise, rounding, far, far_noise, far_steps = tallied.totals
    if not (errors.max() <= HUGE**2 and math.isfinite(sum(tallied.totals))):
        return None
    grid = GridSums(positions, errors, products, offsets)
    far_codes = Codes(int(far), far_noise, far_steps)
    return Tile(signal, noise, far_codes, rounding, grid, max_steps, square_steps, tallied.is_off, tallied.is_live)


def _on_any_grid(comparison: GridComparison, box: Box, block: Shape) -> Tile:
    cells = comparison.cells(box)
    error = finite(cells.error)
    is_far = cells.steps > 1
    codes = finite(cells.codes)
    position = np.where(cells.clipped, codes, finite(cells.position))
    rounding = 0.0
    if not comparison.stored.is_float:
        unshifted = position + cells.zero
        rounding = power(comparison.stored.grid.nearest(unshifted) - unshifted)
    return Tile(
        signal=power(cells.expected),
        noise=power(error),
        far=Codes(int(np.count_nonzero(is_far)), power(error[is_far]), power(cells.steps[is_far])),
        rounding=rounding,
        grid=GridSums.of(position, codes - position, block),
        max_steps=max_by_block(cells.steps, block),
        square_steps=sum_by_block(block, cells.steps, cells.steps),
        is_off=cells.steps > HALF_STEP,
        is_live=cells.codes != 0,
    )


def _is_plainly_uniform(comparison: GridComparison, block: Shape) -> bool:
    """Whether it has short integer codes and one scale in each block, and is no sum of larger terms."""
    stored = comparison.stored
    if stored.scale is None or not stored.grid.uniform or stored.dtype.bits > 16 or not stored.group:
        return False
    if comparison.pair.magnitude not in (None, comparison.expected):
        return False
    spans = zip(stored.group, block, stored.shape, strict=True)
    return all(shared >= size or shared % share == 0 for shared, share, size in spans)


def _on_uniform_grid(comparison: GridComparison, box: Box, block: Shape) -> Tile | None:
    """Measure the usual case, as GPTQ leaves it, in a third of the time: all in steps, and in two arrays.

    None leaves a tile with a scale of zero, infinity or NaN to the general measurement.
    """
    stored = comparison.stored
    shape = extent(box)
    expected = as_float32(comparison.expected.full(box))
    raw, scale, zero = stored.parts(box)
    scale = as_float32(scale)
    position = np.divide(expected.reshape(raw.shape), scale, order="C").reshape(shape)
    codes = raw.astype(np.float32, order="C")
    if zero is not None:
        codes -= as_float32(zero)
    error = codes.reshape(shape)
    error -= position
    clipping_noise = _remove_clipped(comparison.ends, raw.reshape(shape), expected, position, error)
    grid = GridSums.of(position, error, block)
    square_scales = np.square(_scale_of_each_block(stored, box, block), dtype=np.float64)
    noise = float(np.vdot(grid.errors, square_scales)) + clipping_noise
    if not (grid.errors.max() <= HUGE**2 and math.isfinite(noise)):
        return None
    rounding = np.rint(error)
    rounding -= error

    slack = np.abs(position, out=position)
    slack *= comparison.relative_slack
    slack_by_code = slack.reshape(raw.shape)  # a view, to which the scales broadcast
    if stored.scale_type is FLOAT16:
        slack_by_code += comparison.slack.absolute / np.abs(scale)
    if comparison.pair.uncertainty is not None:
        slack_by_code += comparison.pair.uncertainty.full(box).reshape(raw.shape) / np.abs(scale)
    steps = np.abs(error, out=error)
    steps -= slack
    np.clip(steps, 0, np.inf, out=steps)
    is_far = steps > 1
    far_steps = np.multiply(steps, is_far, out=slack)
    far_squares = sum_by_block(block, far_steps, far_steps)

    return Tile(
        signal=power(expected),
        noise=noise,
        far=Codes(int(np.count_nonzero(is_far)), float(np.vdot(far_squares, square_scales)), float(far_squares.sum())),
        rounding=power(rounding),
        grid=grid,
        max_steps=max_by_block(steps, block),
        square_steps=sum_by_block(block, steps, steps),
        is_off=steps > HALF_STEP,
        is_live=(raw != (0 if zero is None else zero)).reshape(shape),
    )


def _scale_of_each_block(stored: Encoded, box: Box, block: Shape) -> Array:
    scale = stored.scale
    assert scale is not None
    if isinstance(scale, Spread) and scale.block == block:
        return np.broadcast_to(scale.read_blocks(box), block_counts(extent(box), block))
    return scale.full(box)[tuple([slice(None, None, share) for share in block])]


def _remove_clipped(ends: tuple[float, float], raw: Array, expected: Array, position: Array, error: Array) -> float:
    """Move each clipped value's position onto its code, in place, and give the power of the errors that this hides."""
    low, high = ends
    above = error < -HALF_STEP
    above &= raw >= high
    below = error > HALF_STEP
    below &= raw <= low
    above |= below
    clipped = np.flatnonzero(above)
    overshoot = error.take(clipped)
    was = position.take(clipped)
    position.put(clipped, was + overshoot)
    error.put(clipped, 0)
    return power(overshoot * (expected.take(clipped) / was))
