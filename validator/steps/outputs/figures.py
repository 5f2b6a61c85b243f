"""The figures of the `outputs` step."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from validator.report.facts.outputs import OutputDetail, OutputsFacts
from validator.runners.divergence import Divergence
from validator.runners.logits import Tokens
from validator.runners.metrics import Difference, Differences
from validator.steps.outputs.outcome import Outcome

SIGNIFICANT_DIGITS = 4


def not_run(error_message: str) -> OutputsFacts:
    return OutputsFacts(max_diff=math.inf, mean_diff=math.inf, error_message=error_message)


def rounded(figure: float) -> float:
    return float(f"{figure:.{SIGNIFICANT_DIGITS}g}")


def of_outputs(differences: Differences, outcome: Outcome) -> OutputsFacts:
    """Return the figures of the quantized model against its source. An output is close unless it is failing."""
    details = tuple(
        _detail(index, name, differences[name], is_close=name not in outcome.failing)
        for index, name in enumerate(differences)
    )
    error = outcome.first_error
    return OutputsFacts(
        is_valid=error is None,
        max_diff=_largest(detail.max_diff for detail in details),
        mean_diff=_largest(detail.mean_diff for detail in details),
        num_outputs=len(details),
        output_details=details,
        error_message=f"{error.subject}: {error.message}" if error else None,
        sqnr_db=worst(detail.sqnr_db for detail in details),
        cosine=worst(detail.cosine for detail in details),
        top1_agreement=worst(detail.top1_agreement for detail in details),
    )


def with_divergence(facts: OutputsFacts, divergence: Divergence, tokens: Sequence[Tokens]) -> OutputsFacts:
    """Add the figures of the quantized model's next-token distributions against the source's, if they are finite."""
    if not math.isfinite(divergence.mean):
        return facts
    ratio = divergence.perplexity_ratio
    return replace(
        facts,
        kl_divergence=rounded(divergence.mean),
        kl_standard_error=float(f"{divergence.standard_error:.2g}"),
        top1_agreement=round(divergence.top1, 4),
        perplexity_ratio=round(ratio, 4) if ratio is not None and math.isfinite(ratio) else None,
        num_positions=divergence.positions,
        tokens_digest=hashlib.sha256(repr(list(tokens)).encode()).hexdigest()[:16],
    )


def sqnr_db(difference: Difference | None) -> float | None:
    if difference is None or not difference.count:
        return None
    return round(difference.sqnr, 2)


def _top1(difference: Difference) -> float | None:
    if difference.top1 is None:
        return None
    return round(difference.top1, 4)


def _detail(index: int, name: str, difference: Difference, *, is_close: bool) -> OutputDetail:
    detail = OutputDetail(
        index=index,
        name=name,
        shape=difference.shape or (),
        is_close=is_close,
        max_diff=difference.max_diff,
        mean_diff=difference.mean_diff,
        sqnr_db=sqnr_db(difference),
        cosine=round(difference.cosine, 6) if difference.count else None,
        top1_agreement=_top1(difference),
    )
    is_measured_whole = difference.shape is not None and not (difference.not_finite or difference.shape_mismatch)
    if is_close or is_measured_whole:
        return detail
    return replace(detail, max_diff=math.inf, mean_diff=math.inf)


def _largest(figures: Iterable[float | None]) -> float:
    return max((figure for figure in figures if figure is not None), default=math.inf)


def worst(figures: Iterable[float | None]) -> float | None:
    return min((figure for figure in figures if figure is not None), default=None)
