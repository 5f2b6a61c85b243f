"""Pictures of where the error of a failed tensor lies."""

from __future__ import annotations

import math
from typing import NamedTuple

from validator.render.view.layers import layer_of
from validator.render.view.types import ModelView
from validator.report.facts.weights import ErrorMap

MAX_PICTURES = 24
MAX_CELLS_ACROSS = 64
LEVELS = 8


class Shade(NamedTuple):
    opacity: float
    path: str
    """SVG path data: a unit square for each cell."""


class Picture(NamedTuple):
    layer: str
    shape: str
    rows: int
    columns: int
    shades: list[Shade]
    not_finite: str
    """The path of the cells that hold NaN or infinity."""
    largest: str
    """The darkest cell's RMS error, as a share of the RMS weight."""


def pictures_of(model: ModelView) -> list[Picture]:
    drawn = [(layer_of(tensor), tensor.error_map) for tensor in model.tensors if tensor.error_map]
    return [_picture(layer, errors) for layer, errors in drawn[:MAX_PICTURES] if any(errors.cells)]


def _picture(layer: str, errors: ErrorMap) -> Picture:
    grid = [row[:MAX_CELLS_ACROSS] for row in errors.cells[:MAX_CELLS_ACROSS]]
    largest = max((error for row in grid for error in row if error and math.isfinite(error)), default=0.0)
    squares: dict[int | None, list[str]] = {}
    for y, row in enumerate(grid):
        for x, error in enumerate(row):
            squares.setdefault(_level(error, largest), []).append(f"M{x} {y}h1v1h-1z")
    return Picture(
        layer=layer,
        shape=" × ".join(f"{length:,}" for length in errors.shape),  # noqa: RUF001
        rows=len(grid),
        columns=max(map(len, grid)),
        shades=[Shade(level / LEVELS, "".join(cells)) for level, cells in squares.items() if level],
        not_finite="".join(squares.get(None, ())),
        largest=f"{100 * largest:.3g}%",
    )


def _level(error: float | None, largest: float) -> int | None:
    if error is None or not math.isfinite(error):
        return None
    if error <= 0:
        return 0
    return round(LEVELS * error / largest)
