"""Block-by-block statistics of a tensor whose codes are not all the nearest ones."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from validator.tensors.lazy import Array, Box, Shape, broadcast_index
from validator.weights import thresholds
from validator.weights.blocks import block_shape, by_block, values_of
from validator.weights.measure import HALF_STEP, GridComparison, power
from validator.weights.tile import Codes, Tile, measure_tiles

# Values. A shorter block can hold one code throughout by chance.
MIN_BLANK_BLOCK = 16
# Values. A number that is fitted to a shorter block says more about the error than about the block.
MIN_REFIT_BLOCK = 4
# Values of the worst block that a finding shows.
SHOWN_VALUES = 4


class Blocks(NamedTuple):
    total: int = 0
    off: int = 0
    """Those with a code that is off."""
    far: int = 0
    """Those with a code that is far."""
    lost: int = 0
    """Of the far ones, those whose error has much of their signal's power."""
    blank: int = 0
    """Of the lost ones, those that hold one code throughout, though their source varies by steps."""


class GridPowers(NamedTuple):
    """Sums over the codes and the source's positions on the grid, both measured from the zero point."""

    codes: float = 0
    positions: float = 0
    products: float = 0
    error: float = 0
    rounding: float = 0
    """The error that plain rounding would have."""
    with_best_scales: float = 0
    with_best_zero_points: float = 0
    """What is left of the error once each block is given the scale, or the zero point, that suits it best."""

    @property
    def excess(self) -> float:
        """The error beyond that of plain rounding."""
        return self.error - self.rounding

    def is_mended_by(self, refitted: float) -> bool:
        """Whether a refit that leaves an error of this power accounts for the excess."""
        return refitted - self.rounding < thresholds.LEFT_AFTER_REFIT * self.excess


class InputChannels(NamedTuple):
    total: int
    exact: int
    """Those that are not dead, and have no code that is off."""
    dead: int
    """Those that decode to zero throughout."""


class WorstBlock(NamedTuple):
    position: Shape
    """Of its worst element."""
    decoded: tuple[float, ...]
    expected: tuple[float, ...]
    """Its worst few values."""
    all_zero: bool


@dataclass(frozen=True)
class Deviation:
    """A code is `off` if it is not the nearest, and `far` if it is not even one of the two neighbours."""

    signal: float
    codes: Codes
    off: int
    far: Codes
    max_steps: float
    blocks: Blocks
    grid: GridPowers
    worst_lost_block: float
    """The largest mean square error, in steps, of a lost block."""
    worst: WorstBlock | None
    inputs: InputChannels | None

    @property
    def noise(self) -> float:
        return self.codes.noise

    @property
    def rms_steps(self) -> float:
        return math.sqrt(self.codes.square_steps / self.codes.total)

    @property
    def has_stray_codes(self) -> bool:
        """The codes that are off are neighbours, and lie in a few blocks."""
        return not self.far.total and self.blocks.off <= max(1, thresholds.STRAY_BLOCK_SHARE * self.blocks.total)

    @property
    def is_gross(self) -> bool:
        """The far codes are off by an amount that compares with the weights themselves."""
        typical_weight = self.signal / self.codes.total
        return self.far.noise >= thresholds.GROSS_ERROR_POWER * typical_weight * self.far.total

    @property
    def decodes_to_non_finite(self) -> bool:
        """Some value that is off is NaN or infinite. Such errors count as HUGE, so the worst block shows them."""
        return self.worst is not None and not all(map(math.isfinite, self.worst.decoded))

    @property
    def correlation(self) -> float:
        """Of the codes with the source's positions."""
        norms = self.grid.codes * self.grid.positions
        if 0 < norms < math.inf:
            return self.grid.products / math.sqrt(norms)
        return 0.0


def measure_deviation(comparison: GridComparison) -> Deviation:
    """Add up a tensor's tiles."""
    block = block_shape(comparison.shape, comparison.stored.group)
    codes, far, blocks, grid = Codes(), Codes(), Blocks(), GridPowers()
    signal = max_steps = worst_lost_block = worst_score = 0.0
    off = 0
    worst_box: Box = ()
    input_shape = comparison.pair.channels.inputs if comparison.pair.channels else ()
    across_inputs = tuple(axis for axis, size in enumerate(input_shape) if size == 1)
    is_off_input = np.zeros(input_shape, bool)
    is_live_input = np.zeros(input_shape, bool)

    for box, tile in measure_tiles(comparison, block):
        signal += tile.signal
        off += _count(tile.is_off)
        max_steps = max(max_steps, float(tile.max_steps.max()))
        codes = _added(codes, Codes(tile.is_off.size, tile.noise, float(tile.square_steps.sum())))
        far = _added(far, tile.far)
        grid = _added(grid, _grid_powers(comparison, tile, math.prod(block)))
        counted, worst_lost = _count_blocks(comparison, tile, box, block)
        blocks = _added(blocks, counted)
        worst_lost_block = max(worst_lost_block, worst_lost)
        if input_shape:
            channels = broadcast_index(input_shape, box)
            is_off_input[channels] |= tile.is_off.any(across_inputs, keepdims=True)
            is_live_input[channels] |= tile.is_live.any(across_inputs, keepdims=True)
        scores = tile.square_steps * (tile.max_steps > HALF_STEP)
        if (score := float(scores.max())) > worst_score:
            worst_score = score
            within = zip(box, block, np.unravel_index(scores.argmax(), scores.shape), strict=False)
            numbers = [start // share + int(at) for (start, _), share, at in within]
            worst_box = values_of(tuple((at, at + 1) for at in numbers), block, comparison.shape)

    worst = _worst_block(comparison, worst_box) if worst_score else None
    exact = _count(is_live_input & ~is_off_input)
    inputs = InputChannels(is_live_input.size, exact, dead=_count(~is_live_input)) if input_shape else None
    return Deviation(signal, codes, off, far, max_steps, blocks, grid, worst_lost_block, worst, inputs)


_Totals = TypeVar("_Totals", Codes, Blocks, GridPowers)


def _added(first: _Totals, second: _Totals) -> _Totals:
    return type(first)(*map(operator.add, first, second))


def _count(truths: Array) -> int:
    return int(np.count_nonzero(truths))


def _count_blocks(comparison: GridComparison, tile: Tile, box: Box, block: Shape) -> tuple[Blocks, float]:
    """Count a tile's blocks, and give the largest mean square error of a lost one."""
    is_far = tile.max_steps > 1
    is_lost = is_far & (tile.grid.errors >= thresholds.LOST_BLOCK_POWER * tile.grid.positions)
    lost_square_steps = tile.square_steps * is_lost / math.prod(block)
    worst = float(lost_square_steps.max())
    blank = 0
    if worst > 1 and math.prod(block) >= MIN_BLANK_BLOCK:
        decoded = comparison.stored.decode(box)
        is_flat = by_block(decoded, block, np.maximum) == by_block(decoded, block, np.minimum)
        blank = _count(is_flat & (lost_square_steps > 1))
    return Blocks(is_far.size, _count(tile.max_steps > HALF_STEP), _count(is_far), _count(is_lost), blank), worst


def _grid_powers(comparison: GridComparison, tile: Tile, block_size: int) -> GridPowers:
    sums = tile.grid
    positions = float(sums.positions.sum())
    error = float(sums.errors.sum())
    along = float(sums.products.sum())
    powers = GridPowers(codes=positions + 2 * along + error, positions=positions, products=positions + along)
    if comparison.stored.is_float or block_size < MIN_REFIT_BLOCK:
        return powers
    lengths = np.maximum(sums.positions, thresholds.FLOAT32_FLOOR)
    won_by_scales = float(np.vdot(sums.products, sums.products / lengths))
    won_by_zero_points = power(sums.offsets) / block_size
    # Fitting one number to a block of n values takes 1/n of any error away; give that back.
    unbiased = block_size / (block_size - 1)
    return powers._replace(
        error=error,
        rounding=tile.rounding,
        with_best_scales=unbiased * (error - won_by_scales),
        with_best_zero_points=unbiased * (error - won_by_zero_points),
    )


def _worst_block(comparison: GridComparison, box: Box) -> WorstBlock:
    cells = comparison.cells(box)
    worst_first = np.argsort(-cells.steps, axis=None, kind="stable")
    off = _count(cells.steps > HALF_STEP)
    shown = worst_first[: min(max(off, 1), SHOWN_VALUES)]
    within = np.unravel_index(shown[0], cells.steps.shape)
    return WorstBlock(
        position=tuple(start + int(at) for (start, _), at in zip(box, within, strict=False)),
        decoded=tuple(cells.decoded.flat[shown].tolist()),
        expected=tuple(cells.expected.flat[shown].tolist()),
        all_zero=not cells.decoded.any(),
    )
