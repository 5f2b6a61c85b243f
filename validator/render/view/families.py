"""Sets the variants of each source side by side."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from validator.render import units
from validator.render.view.tables import without_empty_columns
from validator.render.view.types import Family, Measures, ModelView, Name, Standing, Table

_HEADER = (
    "Model",
    "Scheme",
    "Size",
    "Bits",
    "Weight SQNR",
    "Output cosine",
    "Top-1",
    "KL",
    "Against baseline",
    "Verdict",
)
# What the columns mean, for those that need saying.
LEGEND = {
    "Size": "The share is of the source's size.",
    "Bits": "Bits are per weight, scales included.",
    "Weight SQNR": "SQNR is signal over rounding noise: 6 dB more halves the noise.",
    "Output cosine": "A cosine of 1 is the source's own output.",
    "Top-1": "Top-1 is how often both models pick the same next token.",
    "KL": "KL divergence is in nats a token; lower is closer.",
}


def families_of(quantized: Sequence[ModelView], floats: Sequence[ModelView]) -> tuple[Family, ...]:
    """Make a family for each source, one for the models without a source, and one for the float files."""
    by_source: dict[str | None, list[ModelView]] = {}
    for model in quantized:
        by_source.setdefault(model.source, []).append(model)
    families = [_family(source, _caption(source, models), models) for source, models in by_source.items()]
    if floats:
        families.append(_family(None, "Float files, checked only for integrity", floats))
    return tuple(sorted(families, key=lambda family: family.standing))


def _caption(source: str | None, models: Sequence[ModelView]) -> str:
    if source is None:
        return "Without a source"
    return units.size(next(filter(None, (model.measures.source_bytes for model in models)), None))


def _family(source: str | None, caption: str, models: Sequence[ModelView]) -> Family:
    ordered = tuple(sorted(models, key=_row_order))
    rows = [_row(model) for model in ordered]
    return Family(source, caption, ordered, without_empty_columns(Table(_HEADER, rows)))


def _row_order(model: ModelView) -> tuple[Standing, int]:
    """What needs attention comes first. The variants that one may ship follow, from the largest to the smallest."""
    return min(model.standing, Standing.WARNED), -(model.measures.size_bytes or 0)


def _row(model: ModelView) -> tuple[str, ...]:
    measures = model.measures
    return (
        Name(short_path(model)),
        model.scheme,
        _size_and_share(measures),
        units.figure(measures.bits_per_weight, "{:.1f}"),
        units.decibels(measures.weight_sqnr_db),
        units.cosine(measures.output_cosine),
        units.percent(measures.top1_agreement),
        units.figure(measures.kl_divergence, "{:.2g}"),
        model.change,
        model.verdict,
    )


def short_path(model: ModelView) -> str:
    """A model in its source's folder goes by its name alone, since the table's heading has the folder."""
    folder, name = posixpath.split(model.path)
    if name and model.source and folder == posixpath.dirname(model.source):
        return name
    return model.path


def _size_and_share(measures: Measures) -> str:
    size = units.size(measures.size_bytes)
    if measures.size_bytes and measures.source_bytes:
        return f"{size} ({units.percent(measures.size_bytes / measures.source_bytes, decimals=0)})"
    return size
