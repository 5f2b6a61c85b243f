"""The figures that a language model of any format gets."""

from __future__ import annotations

import math
from dataclasses import replace

from validator.report.facts.outputs import OutputsFacts
from validator.runners.divergence import Divergence

SIGNIFICANT_DIGITS = 4


def not_run(error_message: str) -> OutputsFacts:
    return OutputsFacts(max_diff=math.inf, mean_diff=math.inf, error_message=error_message)


def rounded(figure: float) -> float:
    return float(f"{figure:.{SIGNIFICANT_DIGITS}g}")


def with_divergence(facts: OutputsFacts, divergence: Divergence) -> OutputsFacts:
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
    )
