"""Block-by-block statistics of a tensor whose codes are not all the nearest ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Box, Shape, boxes, slices
from validator.weights.measure import Cells, Comparison, energy

# Tensors with one scale for a channel or for all are cut into blocks of this many values, as block formats are.
BLOCK = 32
SAMPLE = 4


class Block(NamedTuple):
    """`position` is that of the block's worst element; the sample holds its worst few."""

    position: Shape
    mean_square: float
    found: list[float]
    expected: list[float]
    all_zero: bool


@dataclass
class Deviation:
    """A code is `off` if it is not the nearest, and `far` if it is not even one of the two neighbours."""

    block: Shape
    count: int = 0
    signal: float = 0
    noise: float = 0
    off: int = 0
    far: int = 0
    max_steps: float = 0
    square_steps: float = 0
    far_noise: float = 0
    far_square_steps: float = 0
    blocks: int = 0
    off_blocks: int = 0
    far_blocks: int = 0
    lost: float = 0
    """Of the blocks that have lost half of their signal's power or more, the worst mean square error in steps."""
    lost_blocks: int = 0
    blank_blocks: int = 0
    """Blocks that hold one code throughout, though their source varies by steps."""
    worst: Block | None = None
    off_by_input: Array | None = None
    live_by_input: Array | None = None
    """For each input channel: whether any of its codes is off, and whether any stands for more than zero."""
    # Sums of squares on the grid: the error as it is, that of plain rounding, and what is left of the error
    # once each block is given the scale, or the zero point, that suits it best.
    error: float = 0
    rounding: float = 0
    without_scale: float = 0
    without_offset: float = 0
    products: tuple[float, float, float] = (0, 0, 0)

    @property
    def rms(self) -> float:
        return math.sqrt(self.square_steps / self.count)

    @property
    def gross(self) -> bool:
        """The far codes are off by at least half as much as a typical weight is large."""
        return self.far > 0 and 4 * self.far_noise / self.far >= self.signal / self.count

    @property
    def correlation(self) -> float:
        both, found, expected = self.products
        return both / math.sqrt(found * expected) if 0 < found * expected < math.inf else 0.0


def block_shape(shape: Shape, group: Shape) -> Shape:
    """The format's own block, or a run of about BLOCK values that share a scale."""
    if any(1 < share < size for share, size in zip(group, shape, strict=False)) and math.prod(group) <= CHUNK:
        return group
    block, room = [1] * len(shape), BLOCK
    for axis in reversed(range(len(shape))):
        block[axis] = max(1, min((group or shape)[axis], shape[axis], room))
        room = -(-room // block[axis])
    return tuple(block)


def tiles(shape: Shape, block: Shape) -> Iterator[Box]:
    """Boxes that cut no block. They are half a chunk, since many arrays are derived from each."""
    counts = tuple(-(-size // share) for size, share in zip(shape, block, strict=True))
    for box in boxes(counts, max(1, CHUNK // 2 // math.prod(block))):
        yield tuple((a * n, min(b * n, size)) for (a, b), n, size in zip(box, block, shape, strict=True))


def by_block(values: Array, block: Shape, reduce: np.ufunc = np.add) -> Array:
    for axis, share in enumerate(block):
        if share > 1 and values.shape[axis] % share == 0 and axis < len(block) - 1:
            values = reduce.reduce(
                values.reshape((*values.shape[:axis], -1, share, *values.shape[axis + 1 :])), axis + 1
            )
        elif share > 1:
            values = reduce.reduceat(values, np.arange(0, values.shape[axis], share), axis)
    return values


def measure(comparison: Comparison, inputs: Shape = ()) -> Deviation:
    """`inputs` is how the layer's input channels broadcast to the tensor, if it has such."""
    shape = comparison.found.shape
    total = Deviation(block_shape(shape, comparison.found.group))
    if inputs:
        total.off_by_input, total.live_by_input = np.zeros(inputs, bool), np.zeros(inputs, bool)
    for box in tiles(shape, total.block):
        cells = comparison.cells(box)
        _add_errors(total, cells, box, inputs)
        _add_fits(total, cells, comparison)
    return total


def _add_errors(total: Deviation, cells: Cells, box: Box, inputs: Shape) -> None:
    steps, block = cells.steps, total.block
    off, error = steps > 0.5, cells.found - cells.expected
    if not math.isfinite(noise := energy(error)):
        noise = energy(np.nan_to_num(error, copy=False, nan=0, posinf=0, neginf=0))
    most = by_block(steps, block, np.maximum)
    mean_square = by_block(steps * steps, block) / math.prod(block)
    total.count += steps.size
    total.signal += energy(cells.expected)
    total.noise += noise
    total.off += int(np.count_nonzero(off))
    total.max_steps = max(total.max_steps, float(most.max()))
    total.square_steps += energy(steps)
    total.blocks += most.size
    total.off_blocks += int(np.count_nonzero(most > 0.5))
    if (far := most > 1).any():
        lost = far & (2 * by_block(error * error, block) >= by_block(cells.expected**2, block))
        beyond = steps > 1
        total.far += int(np.count_nonzero(beyond))
        total.far_noise += energy(error[beyond])
        total.far_square_steps += energy(steps[beyond])
        total.far_blocks += int(np.count_nonzero(far))
        total.lost_blocks += int(np.count_nonzero(lost))
        total.lost = max(total.lost, float(mean_square.max(where=lost, initial=0)))
        if math.prod(block) >= BLOCK // 2 and (lost := lost & (mean_square > 1)).any():
            blank = by_block(cells.found, block, np.maximum) == by_block(cells.found, block, np.minimum)
            total.blank_blocks += int(np.count_nonzero(lost & blank))
    if total.off_by_input is not None and total.live_by_input is not None:
        others = tuple(axis for axis, size in enumerate(inputs) if size == 1)
        where = slices(tuple((0, 1) if size == 1 else span for size, span in zip(inputs, box, strict=True)))
        total.off_by_input[where] |= off.any(others, keepdims=True)
        total.live_by_input[where] |= (cells.codes != 0).any(others, keepdims=True)
    score = np.where(most > 0.5, mean_square, 0)
    if score.max() > (total.worst.mean_square if total.worst else 0):
        total.worst = _block(cells, box, block, np.unravel_index(score.argmax(), score.shape), float(score.max()))


def _block(cells: Cells, box: Box, block: Shape, at: tuple[np.intp, ...], mean_square: float) -> Block:
    inside = tuple((int(i) * n, min(int(i) * n + n, b - a)) for i, n, (a, b) in zip(at, block, box, strict=False))
    steps, found, expected = (array[slices(inside)] for array in (cells.steps, cells.found, cells.expected))
    worst = np.argsort(-steps, axis=None, kind="stable")[:SAMPLE]
    worst = worst[steps.flat[worst] > 0.5]
    outside = tuple((a + start, b + start) for (a, b), (start, _) in zip(inside, box, strict=False))
    index = tuple(span[0] + int(i) for span, i in zip(outside, np.unravel_index(worst[0], steps.shape), strict=False))
    return Block(index, mean_square, found.flat[worst].tolist(), expected.flat[worst].tolist(), not found.any())


def _add_fits(total: Deviation, cells: Cells, comparison: Comparison) -> None:
    block, codes, position = total.block, cells.codes, cells.position
    if not comparison.found.grid.uniform:
        codes = np.nan_to_num(codes, nan=0, posinf=0, neginf=0)
    if cells.clipped.any():
        position = np.where(cells.clipped, codes, position)
    both, found, expected = total.products
    total.products = (both + float(np.vdot(codes, position)), found + energy(codes), expected + energy(position))
    if comparison.found.is_float or math.prod(block) < 4:
        return
    error = codes - position
    square = energy(error)
    total.error += square
    total.rounding += energy(comparison.found.grid.nearest(position + cells.zero) - cells.zero - position)
    along, power = by_block(error * position, block), by_block(position * position, block)
    # Fitting one number to a block of n values takes 1/n of any error away; give that back.
    spare = math.prod(block) / (math.prod(block) - 1)
    total.without_scale += spare * (square - float((along * along / np.maximum(power, 1e-30)).sum()))
    total.without_offset += spare * (square - energy(by_block(error, block)) / math.prod(block))
