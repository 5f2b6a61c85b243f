"""Sets the variants of each source side by side."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from validator.render import units
from validator.render.view.choice import beaten_by
from validator.render.view.tables import without_empty_columns
from validator.render.view.types import Family, Measures, ModelView, Name, Standing, Table

_HEADER = (
    "Model",
    "Scheme",
    "Size",
    "Bits",
    "Weight SQNR",
    "Weighted SQNR",
    "Output cosine",
    "Top-1",
    "KL",
    "Perplexity",
    "Beaten by",
    "Against baseline",
    "Verdict",
)
# Variants. Each is set beside each other, and nobody chooses among more.
MAX_RANKED = 200
# What the columns mean, for those that need saying.
LEGEND = {
    "Size": "The share is of the source, less what the model does not use.",
    "Bits": "Bits are per weight, scales included.",
    "Weight SQNR": "SQNR is signal over rounding noise: 6 dB more halves the noise.",
    "Weighted SQNR": "Weighted SQNR counts each column by the importance matrix.",
    "Output cosine": "A cosine of 1 is the source's own output.",
    "Top-1": "Top-1 is how often both models pick the same next token.",
    "KL": "KL divergence is in nats a token; lower is closer.",
    "Perplexity": "Perplexity is relative to the source's.",
    "Beaten by": "A model is beaten by one that is no larger and has a lower KL, or failing that a higher SQNR.",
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
    if source and len(ordered) <= MAX_RANKED:
        winners = [beaten_by(model, ordered) for model in ordered]
        pairs = zip(ordered, winners, strict=True)
        ordered = tuple(model._replace(beaten_by=short_path(winner)) if winner else model for model, winner in pairs)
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
        measures.without_sqnr or units.decibels(measures.weight_sqnr_db),
        units.decibels(measures.weighted_sqnr_db),
        units.cosine(measures.output_cosine),
        units.percent(measures.top1_agreement),
        units.with_error(measures.kl_divergence, measures.kl_standard_error),
        units.figure(measures.perplexity_ratio, "{:.3f}x"),
        Name(model.beaten_by),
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
    return f"{size} ({units.percent(measures.size_share, decimals=0)})" if measures.size_share else size
