"""The user's own bounds on the outputs."""

from __future__ import annotations

from collections.abc import Iterator

from validator.report import Finding
from validator.report.facts.outputs import OutputsFacts
from validator.rules import outputs as rules
from validator.runners.metrics import Difference, Tolerance
from validator.settings import RunSettings

DEFAULT_TOLERANCE = Tolerance(rtol=1e-5, atol=1e-5)


def tolerance_of(settings: RunSettings) -> Tolerance | None:
    """Return the user's allclose test, if there is one."""
    given = {"rtol": settings.rtol, "atol": settings.atol}
    if stated := {name: value for name, value in given.items() if value is not None}:
        return DEFAULT_TOLERANCE._replace(**stated)
    return None


def has_bounds(settings: RunSettings) -> bool:
    """Whether the values are bounded, which replaces the default verdict. `--max-kl` only adds to it."""
    return any(bound is not None for bound in (settings.rtol, settings.atol, settings.min_sqnr, settings.min_cosine))


def exceeded_bounds(difference: Difference, settings: RunSettings) -> Iterator[str]:
    if difference.tolerance and difference.not_close:
        rtol, atol = difference.tolerance
        yield (
            f"{difference.not_close:,} values differ by more than rtol {rtol:g} and atol {atol:g} allow "
            f"(the largest difference is {difference.max_diff:.3g})"
        )
    if settings.min_sqnr is not None and not difference.sqnr >= settings.min_sqnr:
        yield f"its SQNR is {difference.sqnr:.2f} dB, below the bound of {settings.min_sqnr:g} dB"
    if settings.min_cosine is not None and not difference.cosine >= settings.min_cosine:
        yield f"its cosine is {difference.cosine:.6f}, below the bound of {settings.min_cosine:g}"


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
