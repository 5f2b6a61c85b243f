"""A map of SQNR with a column for each numbered layer, and a row for each kind of weight in it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from validator.render.html.labels import without_shared_module
from validator.render.view.layers import layer_of
from validator.render.view.types import ModelView
from validator.report.facts.weights import TensorRow

MAX_KINDS = 40
MAX_COLUMNS = 96
# A shade is 6 dB, which is what one more bit gives.
SHADE_DB = 6
SHADES = [f"{shade * SHADE_DB}" for shade in range(9)]
# As in `layer.3.`, `blk.3.` and `Conv_3`. Later numbers, such as an expert's, do not make a kind of their own.
_NUMBER = re.compile(r"(?<![^._/])[0-9]{1,9}(?![^._/])")


class Cell(NamedTuple):
    """The worst of the tensors that fall into it."""

    sqnr_db: float
    layer: str
    failed: bool

    @property
    def shade(self) -> int:
        return min(max(int(self.sqnr_db // SHADE_DB), 0), len(SHADES) - 1)


class Row(NamedTuple):
    kind: str
    cells: list[Cell | None]


class LayerMap(NamedTuple):
    columns: list[str]
    rows: list[Row]
    kinds_left_out: int


def layer_map_of(model: ModelView) -> LayerMap | None:
    by_kind = _worst_cells(model.tensors)
    if not by_kind:
        return None
    worst_first = sorted(by_kind, key=lambda kind: min(map(_badness, by_kind[kind].values())))
    kept = set(worst_first[:MAX_KINDS])
    kinds = [kind for kind in by_kind if kind in kept]
    columns = _columns({number for kind in kinds for number in by_kind[kind]})
    rows = []
    for kind, label in zip(kinds, without_shared_module(kinds), strict=True):
        cells = by_kind[kind]
        found = ([cells[number] for number in numbers if number in cells] for numbers in columns.values())
        rows.append(Row(label, [min(column, key=_badness, default=None) for column in found]))
    return LayerMap(list(columns), rows, len(by_kind) - len(kinds))


def _worst_cells(tensors: Iterable[TensorRow]) -> dict[str, dict[int | None, Cell]]:
    """Sort the measured matrices by name pattern, then by the first number in their name, if there is one."""
    by_kind: dict[str, dict[int | None, Cell]] = {}
    for tensor in tensors:
        if tensor.sqnr_db is None or not (tensor.is_matrix and math.isfinite(tensor.sqnr_db)):
            continue
        layer = layer_of(tensor)
        match = _NUMBER.search(layer)
        number = int(match[0]) if match else None
        cell = Cell(tensor.sqnr_db, layer, failed=tensor.verdict == "wrong")
        cells = by_kind.setdefault(_NUMBER.sub("*", layer), {})
        cells[number] = min(cells.get(number, cell), cell, key=_badness)
    return by_kind


def _badness(cell: Cell) -> tuple[bool, float]:
    """A sort key that puts the worst first."""
    return not cell.failed, cell.sqnr_db


def _columns(numbers: set[int | None]) -> dict[str, list[int | None]]:
    """Give each layer number a column, or each run of them if there are too many."""
    ordered = sorted(number for number in numbers if number is not None)
    run = math.ceil(len(ordered) / MAX_COLUMNS) or 1
    columns: dict[str, list[int | None]] = {}
    for start in range(0, len(ordered), run):
        members = ordered[start : start + run]
        heading = f"{members[0]}-{members[-1]}" if len(members) > 1 else str(members[0])
        columns[heading] = list(members)
    if None in numbers:
        columns["other"] = [None]
    return columns
