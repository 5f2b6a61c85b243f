"""Pictures of where the error of a failed tensor lies."""

from __future__ import annotations

import math
from statistics import median
from typing import NamedTuple

from validator.render.view.layers import layer_of
from validator.render.view.types import ModelView
from validator.report.facts.weights import WRONG, ErrorMap

MAX_PICTURES = 24
MAX_CELLS_ACROSS = 64
LEVELS = 8
# Times the median cell's error. Rounding noise follows the weights' size, which varies by less from cell to cell.
NOISE_CEILING = 2


class Shade(NamedTuple):
    opacity: float
    path: str
    """SVG path data: a unit square for each cell."""


class Mark(NamedTuple):
    """The value that the finding names, and its place in the picture as shares of the sides."""

    row: int
    column: int
    across: float
    down: float


class Picture(NamedTuple):
    tensor: int
    layer: str
    size: tuple[int, int]
    """The rows and columns of the tensor as a matrix."""
    rows: int
    columns: int
    shades: list[Shade]
    not_finite: str
    """The path of the cells that hold NaN or infinity."""
    largest: str
    """The darkest cell's RMS error, as a share of the RMS weight."""
    mark: Mark | None


class Pictures(NamedTuple):
    drawn: dict[int, Picture]
    """By the tensor's index, the worst first."""
    failed: int
    """How many tensors failed, drawn or not."""


def pictures_of(model: ModelView) -> Pictures:
    drawn = {}
    mapped = [(index, tensor) for index, tensor in enumerate(model.tensors) if tensor.error_map]
    for index, tensor in sorted(mapped, key=lambda each: each[1].urgency())[:MAX_PICTURES]:
        if tensor.error_map and any(tensor.error_map.cells):
            drawn[index] = _picture(index, layer_of(tensor), tensor.error_map)
    return Pictures(drawn, sum(tensor.verdict == WRONG for tensor in model.tensors))


def _picture(index: int, layer: str, errors: ErrorMap) -> Picture:
    grid = [row[:MAX_CELLS_ACROSS] for row in errors.cells[:MAX_CELLS_ACROSS]]
    finite = [error for row in grid for error in row if error is not None and math.isfinite(error)] or [0.0]
    noise = NOISE_CEILING * median(finite) if errors.is_local else 0
    squares: dict[int | None, list[str]] = {}
    for y, row in enumerate(grid):
        for x, error in enumerate(row):
            squares.setdefault(_level(error, noise, max(finite)), []).append(f"M{x} {y}h1v1h-1z")
    *outer, width = errors.shape or (1,)
    size = (max(math.prod(outer), 1), max(width, 1))
    shades = [Shade(level / LEVELS, "".join(cells)) for level, cells in squares.items() if level]
    return Picture(
        tensor=index,
        layer=layer,
        size=size,
        rows=len(grid),
        columns=max(map(len, grid)),
        shades=shades,
        not_finite="".join(squares.get(None, ())),
        largest=f"{100 * max(finite):.3g}%" if shades else "",
        mark=_mark(errors.worst or (), size),
    )


def _level(error: float | None, noise: float, largest: float) -> int | None:
    if error is None or not math.isfinite(error):
        return None
    return math.ceil(LEVELS * error / largest) if error > max(noise, 0) else 0


def _mark(place: tuple[int, ...], size: tuple[int, int]) -> Mark | None:
    if len(place) != 2 or not all(0 <= at < length for at, length in zip(place, size, strict=True)):
        return None
    row, column = place
    return Mark(row, column, (2 * column + 1) / (2 * size[1]), (2 * row + 1) / (2 * size[0]))
