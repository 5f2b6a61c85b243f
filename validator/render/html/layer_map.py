"""A map of SQNR with a column for each numbered layer, and a row for each kind of weight in it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from validator.render.html.labels import without_shared_module
from validator.render.view.layers import kind_of, layer_of, number_of
from validator.render.view.types import ModelView
from validator.report.facts.weights import UNVERIFIED, WRONG, TensorRow

MAX_KINDS = 40
MAX_COLUMNS = 96
# A shade is 6 dB, which is what one more bit gives.
SHADE_DB = 6
SHADES = [f"{shade * SHADE_DB}" for shade in range(9)]


class Cell(NamedTuple):
    """The worst of the tensors that fall into it."""

    tensor: TensorRow
    position: int
    """Among its model's tensors."""

    @property
    def mark(self) -> str:
        """The verdict, if it is one that no shade may stand for."""
        return self.tensor.verdict if self.tensor.verdict in (WRONG, UNVERIFIED) else ""

    @property
    def shade(self) -> int:
        return min(max(int((self.tensor.sqnr_db or 0) // SHADE_DB), 0), len(SHADES) - 1)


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
    """Sort the measured matrices, and any tensor that is not sound, by name pattern and then by layer number."""
    by_kind: dict[str, dict[int | None, Cell]] = {}
    for index, tensor in enumerate(tensors):
        cell = Cell(tensor, index)
        if cell.mark or (tensor.is_matrix and tensor.sqnr_db is not None):
            number = number_of(layer_of(tensor))
            cells = by_kind.setdefault(kind_of(layer_of(tensor)), {})
            cells[number] = min(cells.get(number, cell), cell, key=_badness)
    return by_kind


def _badness(cell: Cell) -> tuple[int, float]:
    return cell.tensor.urgency()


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
