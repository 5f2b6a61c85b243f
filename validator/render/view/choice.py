"""Helps to choose among the variants of one source: which does another beat on both size and quality?"""

from __future__ import annotations

from collections.abc import Sequence

from validator.render import units
from validator.render.view.types import Measures, ModelView, Standing


def beaten_by(model: ModelView, variants: Sequence[ModelView]) -> ModelView | None:
    """Find the smallest variant that passed, is no larger, and is better. Figures count as far as they are shown."""
    if model.standing is Standing.FAILED:
        return None
    rivals = (other for other in variants if other.standing >= Standing.WARNED or _is_measured_whole(other))
    better = [other for other in rivals if _is_no_larger(other, model) and _is_better(other.measures, model.measures)]
    return min(better, key=lambda other: other.measures.size_bytes or 0, default=None)


def _is_measured_whole(model: ModelView) -> bool:
    return model.standing is Standing.INCOMPLETE and model.measures.weight_sqnr_db is not None


def _is_no_larger(model: ModelView, other: ModelView) -> bool:
    ours, theirs = model.measures.size_bytes, other.measures.size_bytes
    return bool(ours and theirs and (ours < theirs or units.size(ours) == units.size(theirs)))


def _is_better(ours: Measures, theirs: Measures) -> bool:
    """Compare by the most telling figure that both have."""
    if ours.kl_divergence is not None and theirs.kl_divergence is not None and ours.text == theirs.text:
        return ours.kl_divergence + (ours.kl_standard_error or 0) < theirs.kl_divergence
    pairs = [(ours.output_sqnr_db, theirs.output_sqnr_db), (ours.weighted_sqnr_db, theirs.weighted_sqnr_db)]
    if not theirs.is_tuned:  # tuning gives up plain SQNR for better outputs
        pairs.append((ours.weight_sqnr_db, theirs.weight_sqnr_db))
    for our_db, their_db in pairs:
        if our_db is not None and their_db is not None:
            return round(our_db, 1) > round(their_db, 1)
    return False
