"""The figures of the `outputs` step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from validator.formats.onnx.checks.outputs.breakdown import Parts
from validator.formats.onnx.runtime import language
from validator.formats.onnx.runtime.bench import Bench, Runs
from validator.report.facts.outputs import OutputDetail, OutputsFacts
from validator.runners.divergence import Divergence
from validator.runners.metrics import Difference, Differences
from validator.steps.outputs.figures import with_divergence
from validator.steps.outputs.outcome import Outcome


def basic_facts(bench: Bench, differences: Differences, outcome: Outcome) -> OutputsFacts:
    """Return the figures of the quantized model against its source. An output is close unless it is failing."""
    details = tuple(
        _detail(index, name, differences[name], is_close=name not in outcome.failing)
        for index, name in enumerate(bench.outputs)
    )
    error = outcome.first_error
    return OutputsFacts(
        is_valid=error is None,
        max_diff=_largest(detail.max_diff for detail in details),
        mean_diff=_largest(detail.mean_diff for detail in details),
        num_outputs=len(details),
        output_details=details,
        error_message=f"{error.subject}: {error.message}" if error else None,
        inputs="generated" if bench.is_generated else "given",
        num_samples=len(bench.samples),
        sqnr_db=_worst(detail.sqnr_db for detail in details),
        cosine=_worst(detail.cosine for detail in details),
        top1_agreement=_worst(detail.top1_agreement for detail in details),
        onnxruntime=bench.runtime.version,
    )


def with_breakdown(facts: OutputsFacts, parts: Mapping[str, Parts]) -> OutputsFacts:
    details = tuple(
        replace(
            detail,
            twin_sqnr_db=sqnr_db(parts[detail.name].from_twin),
            weights_sqnr_db=sqnr_db(parts[detail.name].weights),
            activations_sqnr_db=sqnr_db(parts[detail.name].activations),
            unexplained_sqnr_db=sqnr_db(parts[detail.name].unexplained),
        )
        for detail in facts.output_details
    )
    return replace(facts, output_details=details, twin_sqnr_db=_worst(detail.twin_sqnr_db for detail in details))


def with_optimized(facts: OutputsFacts, differences: Differences, fusions: Mapping[str, int]) -> OutputsFacts:
    details = tuple(
        replace(detail, optimized_sqnr_db=sqnr_db(differences.get(detail.name))) for detail in facts.output_details
    )
    return replace(facts, output_details=details, fusions=fusions)


def with_language_measures(facts: OutputsFacts, bench: Bench, runs: Runs, differences: Differences) -> OutputsFacts:
    """For a language model, add the KL divergence, and take the top-1 agreement from the logits alone."""
    logits = language.logits_output(bench.interface, differences)
    if logits is None:
        return facts
    divergence = Divergence()
    pairs = (pair for pair in bench.pairs(runs.source, runs.quantized) if pair.name == logits)
    for sample, pair in zip(bench.samples, pairs, strict=False):
        if pair.reference.shape == pair.other.shape:
            tokens = None if bench.is_generated else dict(sample.items()).get("input_ids")
            divergence.add(pair.reference, pair.other, language.next_tokens(tokens, pair.reference))
    return with_divergence(facts, divergence)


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


def _worst(figures: Iterable[float | None]) -> float | None:
    return min((figure for figure in figures if figure is not None), default=None)
