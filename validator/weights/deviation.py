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
from validator.weights.tile import Codes, GridSums, Tile, measure_tiles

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
    def is_gross(self) -> bool:
        """The far codes are off by an amount that compares with the weights themselves."""
        if not self.far.total:
            return False
        typical_weight = self.signal / self.codes.total
        return self.far.noise / self.far.total >= thresholds.GROSS_ERROR_POWER * typical_weight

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
    tally = _Tally(comparison)
    for box, tile in measure_tiles(comparison, tally.block):
        tally.add(tile, box)
    return tally.result()


_Totals = TypeVar("_Totals", Codes, Blocks, GridPowers)


def _added(first: _Totals, second: _Totals) -> _Totals:
    return type(first)(*map(operator.add, first, second))


def _count(truths: Array) -> int:
    return int(np.count_nonzero(truths))


class _Tally:
    """Gathers a `Deviation`, one tile at a time."""

    def __init__(self, comparison: GridComparison) -> None:
        self.comparison = comparison
        self.block = block_shape(comparison.shape, comparison.stored.group)
        self.block_size = math.prod(self.block)
        self.signal = 0.0
        self.codes = Codes()
        self.off = 0
        self.far = Codes()
        self.max_steps = 0.0
        self.blocks = Blocks()
        self.grid = GridPowers()
        self.worst_lost_block = 0.0
        self.worst_score = 0.0
        self.worst_box: Box | None = None
        channels = comparison.pair.channels
        self.input_shape = channels.inputs if channels else ()
        self.off_inputs = np.zeros(self.input_shape, bool)
        self.live_inputs = np.zeros(self.input_shape, bool)

    def result(self) -> Deviation:
        inputs = None
        if self.input_shape:
            exact = _count(self.live_inputs & ~self.off_inputs)
            inputs = InputChannels(self.live_inputs.size, exact, dead=_count(~self.live_inputs))
        return Deviation(
            signal=self.signal,
            codes=self.codes,
            off=self.off,
            far=self.far,
            max_steps=self.max_steps,
            blocks=self.blocks,
            grid=self.grid,
            worst_lost_block=self.worst_lost_block,
            worst=None if self.worst_box is None else _worst_block(self.comparison, self.worst_box),
            inputs=inputs,
        )

    def add(self, tile: Tile, box: Box) -> None:
        is_off_block = tile.max_steps > HALF_STEP
        self.signal += tile.signal
        self.codes = _added(self.codes, Codes(tile.is_off.size, tile.noise, float(tile.square_steps.sum())))
        self.off += _count(tile.is_off)
        self.far = _added(self.far, tile.far)
        self.max_steps = max(self.max_steps, float(tile.max_steps.max()))
        self.blocks = _added(self.blocks, Blocks(total=is_off_block.size, off=_count(is_off_block)))
        self.grid = _added(self.grid, self._grid_powers(tile.grid, tile.rounding))
        if tile.far.total:
            self._add_far_blocks(tile, box)
        if self.input_shape:
            self._add_inputs(tile, box)
        self._keep_worst(tile.square_steps * is_off_block, box)

    def _add_far_blocks(self, tile: Tile, box: Box) -> None:
        is_far = tile.max_steps > 1
        is_lost = is_far & (tile.grid.errors >= thresholds.LOST_BLOCK_POWER * tile.grid.positions)
        lost_square_steps = tile.square_steps * is_lost / self.block_size
        worst = float(lost_square_steps.max())
        self.worst_lost_block = max(self.worst_lost_block, worst)
        blank = 0
        if worst > 1 and self.block_size >= MIN_BLANK_BLOCK:
            decoded = np.atleast_1d(self.comparison.stored.decode(box))
            is_flat = by_block(decoded, self.block, np.maximum) == by_block(decoded, self.block, np.minimum)
            blank = _count(is_flat & (lost_square_steps > 1))
        self.blocks = _added(self.blocks, Blocks(far=_count(is_far), lost=_count(is_lost), blank=blank))

    def _add_inputs(self, tile: Tile, box: Box) -> None:
        others = tuple(axis for axis, size in enumerate(self.input_shape) if size == 1)
        channels = broadcast_index(self.input_shape, box)
        self.off_inputs[channels] |= tile.is_off.any(others, keepdims=True)
        self.live_inputs[channels] |= tile.is_live.any(others, keepdims=True)

    def _keep_worst(self, scores: Array, box: Box) -> None:
        score = float(scores.max())
        if score <= self.worst_score:
            return
        within = np.unravel_index(scores.argmax(), scores.shape)
        numbers = [start // share + int(at) for (start, _), share, at in zip(box, self.block, within, strict=False)]
        self.worst_score = score
        self.worst_box = values_of(tuple((at, at + 1) for at in numbers), self.block, self.comparison.shape)

    def _grid_powers(self, sums: GridSums, rounding: float) -> GridPowers:
        positions = float(sums.positions.sum())
        error = float(sums.errors.sum())
        along = float(sums.products.sum())
        powers = GridPowers(codes=positions + 2 * along + error, positions=positions, products=positions + along)
        if self.comparison.stored.is_float or self.block_size < MIN_REFIT_BLOCK:
            return powers
        lengths = np.maximum(sums.positions, thresholds.FLOAT32_FLOOR)
        won_by_scales = float(np.vdot(sums.products, sums.products / lengths))
        won_by_zero_points = power(sums.offsets) / self.block_size
        # Fitting one number to a block of n values takes 1/n of any error away; give that back.
        unbiased = self.block_size / (self.block_size - 1)
        return powers._replace(
            error=error,
            rounding=rounding,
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
