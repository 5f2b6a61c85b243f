"""The data behind the table of all tensors, which page.js sorts, filters and shows a page of."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from validator.render.escape import MAX_NAME, printable
from validator.render.view.families import short_path
from validator.render.view.layers import layer_of, number_of
from validator.render.view.types import ModelView
from validator.report.facts.weights import TensorRow


class Row(NamedTuple):
    """In JSON a list, in the order that page.js reads it in."""

    layer: str
    tensor: str
    """Empty if it is the layer's name."""
    kind: str
    stored_as: str
    elements: int
    bits: float | None
    sqnr_db: float | None
    urgency: int
    """Sorting by SQNR goes by this first."""
    number: int | None
    """Of its layer."""
    verdict: str
    detail: str


def rows_by_model(models: Sequence[ModelView]) -> list[dict[str, Any]]:
    """List the rows of each model, or nothing if none has any. A model goes by its whole path if its name recurs."""
    names = Counter(map(short_path, models))
    listed = []
    for model in models:
        name = short_path(model) if names[short_path(model)] == 1 else model.path
        listed.append({"model": _text(name), "rows": [_row(tensor) for tensor in model.tensors]})
    return listed if any(model.tensors for model in models) else []


def _row(tensor: TensorRow) -> Row:
    layer = layer_of(tensor)
    is_stored = tensor.elements and tensor.stored_bits
    return Row(
        layer=_text(layer),
        tensor="" if layer == tensor.name else _text(tensor.name),
        kind=_text(tensor.kind),
        stored_as=_text(tensor.stored_as),
        elements=tensor.elements,
        bits=_rounded(tensor.stored_bits / tensor.elements) if is_stored else None,
        sqnr_db=_rounded(tensor.sqnr_db),
        urgency=tensor.urgency()[0],
        number=number_of(layer),
        verdict=_text(tensor.verdict),
        detail=_text(tensor.detail),
    )


def _text(value: str | None) -> str:
    return printable(value, MAX_NAME) if value else ""


def _rounded(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    return round(value, 2)
