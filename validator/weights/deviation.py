"""Block-by-block statistics of a tensor whose codes are not all the nearest ones."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Box, Shape, boxes, broadcast_index, slices
from validator.weights import thresholds
from validator.weights.measure import HALF_STEP, Cells, GridComparison, finite, power

# Values. Tensors with one scale for a channel or for all are cut into blocks of this size, as block formats are.
BLOCK = 32
# Values. A shorter block can hold one code throughout by chance.
MIN_BLANK_BLOCK = 16
# Values. A number that is fitted to a shorter block says more about the error than about the block.
MIN_REFIT_BLOCK = 4
# Values of the worst block that a finding shows.
SHOWN_VALUES = 4


class Codes(NamedTuple):
    """Totals over some of a tensor's codes."""

    total: int = 0
    noise: float = 0
    """The power of their errors."""
    square_steps: float = 0
    """The same in steps, less the slack."""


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
    mean_square_steps: float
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
    def correlation(self) -> float:
        """Of the codes with the source's positions."""
        norms = self.grid.codes * self.grid.positions
        if 0 < norms < math.inf:
            return self.grid.products / math.sqrt(norms)
        return 0.0


def block_shape(shape: Shape, group: Shape) -> Shape:
    """Choose the format's own block, or else a run of about BLOCK values that share a scale."""
    is_blockwise = any(1 < share < size for share, size in zip(group, shape, strict=False))
    if is_blockwise and math.prod(group) <= CHUNK:
        return group
    shared = group or shape
    block = [1] * len(shape)
    room = BLOCK
    for axis in reversed(range(len(shape))):
        block[axis] = max(1, min(shared[axis], shape[axis], room))
        room = math.ceil(room / block[axis])
    return tuple(block)


def block_counts(shape: Shape, block: Shape) -> Shape:
    return tuple(math.ceil(size / share) for size, share in zip(shape, block, strict=True))


def tiles(shape: Shape, block: Shape) -> Iterator[Box]:
    """Cover a shape with boxes that cut no block. They are half a chunk, since many arrays are derived from each."""
    for counted in boxes(block_counts(shape, block), max(1, CHUNK // 2 // math.prod(block))):
        spans = zip(counted, block, shape, strict=True)
        yield tuple((first * share, min(last * share, size)) for (first, last), share, size in spans)


def by_block(values: Array, block: Shape, reduce: np.ufunc = np.add) -> Array:
    """Reduce each block to one value."""
    for axis, share in enumerate(block):
        if share == 1:
            continue
        length = values.shape[axis]
        if length % share == 0 and axis < len(block) - 1:
            split = values.reshape((*values.shape[:axis], -1, share, *values.shape[axis + 1 :]))
            values = reduce.reduce(split, axis + 1)
        else:
            values = reduce.reduceat(values, np.arange(0, length, share), axis)
    return values


def dot_by_block(first: Array, second: Array, block: Shape) -> Array:
    """Sum the products of two arrays over each block."""
    axis = _only_long_axis(first.shape, block)
    if axis is None:
        return by_block(first * second, block)
    shape = first.shape
    split = (-1, block[axis], math.prod(shape[axis + 1 :]))
    sums: Array = np.einsum("ibj,ibj->ij", first.reshape(split), second.reshape(split))
    return sums.reshape(block_counts(shape, block))


def _only_long_axis(shape: Shape, block: Shape) -> int | None:
    """Find the axis along which whole blocks lie, if they are runs along a single one."""
    axes = [axis for axis, share in enumerate(block) if share > 1]
    if len(axes) == 1 and shape[axes[0]] % block[axes[0]] == 0:
        return axes[0]
    return None


def _largest_by_block(steps: Array, block: Shape) -> Array:
    """Floats that are not negative order as their bits do, and integers reduce twice as fast."""
    bits = steps.view(f"i{steps.itemsize}")
    return by_block(bits, block, np.maximum).view(steps.dtype)


def measure_deviation(comparison: GridComparison) -> Deviation:
    tally = _Tally(comparison)
    for box in tiles(comparison.shape, tally.block):
        tally.add(comparison.cells(box), box)
    return tally.result()


_Totals = TypeVar("_Totals", Codes, Blocks, GridPowers)


def _added(first: _Totals, second: _Totals) -> _Totals:
    return type(first)(*map(operator.add, first, second))


def _count(truths: Array) -> int:
    return int(np.count_nonzero(truths))


class _Tally:
    """Gathers a `Deviation`, one tile at a time."""

    def __init__(self, comparison: GridComparison) -> None:
        self.stored = comparison.stored
        self.block = block_shape(comparison.shape, self.stored.group)
        self.block_size = math.prod(self.block)
        self.signal = 0.0
        self.codes = Codes()
        self.off = 0
        self.far = Codes()
        self.max_steps = 0.0
        self.blocks = Blocks()
        self.grid = GridPowers()
        self.worst_lost_block = 0.0
        self.worst: WorstBlock | None = None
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
            worst=self.worst,
            inputs=inputs,
        )

    def add(self, cells: Cells, box: Box) -> None:
        steps = cells.steps
        off = steps > HALF_STEP
        error = cells.error
        noise = power(error)
        if not math.isfinite(noise):
            error = finite(error)
            noise = power(error)
        largest = _largest_by_block(steps, self.block)
        squares = dot_by_block(steps, steps, self.block)
        mean_square = squares / self.block_size

        self.signal += power(cells.expected)
        self.codes = _added(self.codes, Codes(steps.size, noise, float(squares.sum())))
        self.off += _count(off)
        self.max_steps = max(self.max_steps, float(largest.max()))
        self.blocks = _added(self.blocks, Blocks(total=largest.size, off=_count(largest > HALF_STEP)))
        if (far_blocks := largest > 1).any():
            self._add_far(cells, error, far_blocks, mean_square)
        if self.input_shape:
            self._add_inputs(cells, box, off)
        self._keep_worst(cells, box, mean_square * (largest > HALF_STEP))
        self.grid = _added(self.grid, self._grid_powers(cells))

    def _add_far(self, cells: Cells, error: Array, far_blocks: Array, mean_square: Array) -> None:
        far = cells.steps > 1
        mask = far.astype(error.dtype)  # multiplying is several times faster than selecting
        self.far = _added(self.far, Codes(_count(far), power(error * mask), power(cells.steps * mask)))
        noise = dot_by_block(error, error, self.block)
        signal = dot_by_block(cells.expected, cells.expected, self.block)
        lost = far_blocks & (noise >= thresholds.LOST_BLOCK_POWER * signal)
        self.worst_lost_block = max(self.worst_lost_block, float(mean_square.max(where=lost, initial=0)))
        blank = lost & (mean_square > 1) & (self.block_size >= MIN_BLANK_BLOCK)
        if blank.any():
            blank &= by_block(cells.decoded, self.block, np.maximum) == by_block(cells.decoded, self.block, np.minimum)
        self.blocks = _added(self.blocks, Blocks(far=_count(far_blocks), lost=_count(lost), blank=_count(blank)))

    def _add_inputs(self, cells: Cells, box: Box, off: Array) -> None:
        others = tuple(axis for axis, size in enumerate(self.input_shape) if size == 1)
        channels = broadcast_index(self.input_shape, box)
        self.off_inputs[channels] |= off.any(others, keepdims=True)
        self.live_inputs[channels] |= (cells.codes != 0).any(others, keepdims=True)

    def _keep_worst(self, cells: Cells, box: Box, scores: Array) -> None:
        score = float(scores.max())
        if score <= (self.worst.mean_square_steps if self.worst else 0):
            return
        number = np.unravel_index(scores.argmax(), scores.shape)
        inside = tuple((int(at) * size, (int(at) + 1) * size) for at, size in zip(number, self.block, strict=False))
        steps = cells.steps[slices(inside)]
        decoded = cells.decoded[slices(inside)]
        expected = cells.expected[slices(inside)]
        shown = np.argsort(-steps, axis=None, kind="stable")[:SHOWN_VALUES]
        shown = shown[steps.flat[shown] > HALF_STEP]
        offsets = zip(box, inside, np.unravel_index(shown[0], steps.shape), strict=False)
        self.worst = WorstBlock(
            position=tuple(tile + block + int(within) for (tile, _), (block, _), within in offsets),
            mean_square_steps=score,
            decoded=tuple(decoded.flat[shown].tolist()),
            expected=tuple(expected.flat[shown].tolist()),
            all_zero=not decoded.any(),
        )

    def _grid_powers(self, cells: Cells) -> GridPowers:
        grid = self.stored.grid
        codes = cells.codes if grid.uniform else finite(cells.codes)
        position = cells.position
        if cells.clipped.any():
            position = position.copy()
            np.copyto(position, codes, where=cells.clipped)
        powers = GridPowers(power(codes), power(position), float(np.vdot(codes, position)))
        if self.stored.is_float or self.block_size < MIN_REFIT_BLOCK:
            return powers
        error = codes - position
        total = power(error)
        along = dot_by_block(error, position, self.block)
        lengths = np.maximum(dot_by_block(position, position, self.block), thresholds.FLOAT32_FLOOR)
        won_by_scales = float((along * along / lengths).sum())
        won_by_zero_points = power(by_block(error, self.block)) / self.block_size
        # Fitting one number to a block of n values takes 1/n of any error away; give that back.
        unbiased = self.block_size / (self.block_size - 1)
        unshifted = position + cells.zero
        return powers._replace(
            error=total,
            rounding=power(grid.nearest(unshifted) - unshifted),
            with_best_scales=unbiased * (total - won_by_scales),
            with_best_zero_points=unbiased * (total - won_by_zero_points),
        )
