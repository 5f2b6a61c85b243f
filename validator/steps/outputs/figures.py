"""The figures that a language model of any format gets, and the user's bound on them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from validator.report import Finding
from validator.report.facts.outputs import OutputsFacts
from validator.rules import outputs as rules
from validator.runners.divergence import Divergence
from validator.settings import RunSettings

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


def check_max_kl(subject: str, facts: OutputsFacts, settings: RunSettings) -> Iterator[Finding]:
    """Hold the KL divergence to `--max-kl`. A model that ran and has none cannot meet that bound."""
    bound = settings.max_kl
    if bound is None:
        return
    if facts.kl_divergence is None:
        message = f"max-kl = {bound:g} cannot be met: the model gives no finite logits over a vocabulary"
        hint = "Set `max-kl` for language models only, and bound others with `min-sqnr` or `min-cosine`."
        yield rules.OUTPUT_OUT_OF_BOUNDS.at(subject, message, hint)
    elif facts.kl_divergence > bound:
        measured = f"{facts.kl_divergence:g} ± {facts.kl_standard_error:g}"
        message = f"its KL divergence from the source is {measured} nats, above the bound of {bound:g}"
        yield rules.OUTPUT_OUT_OF_BOUNDS.at(subject, message, "Give the model more bits, or widen the bound.")
