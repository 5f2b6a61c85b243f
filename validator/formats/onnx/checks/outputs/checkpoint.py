"""The `outputs` step for a Hugging Face checkpoint as the source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from validator.formats.onnx.checks.outputs import bounds, facts, shared, wording
from validator.formats.onnx.checks.outputs.allowance import (
    arithmetic_error,
    chance_factor,
    computes_in_half,
    is_gross,
    is_ruined,
)
from validator.formats.onnx.checks.outputs.calibration import check_ranges
from validator.formats.onnx.checks.outputs.collapse import collapsed_slices
from validator.formats.onnx.checks.outputs.optimizer import check_optimizations
from validator.formats.onnx.checks.outputs.overflow import check_overflow
from validator.formats.onnx.checks.outputs.twin import ruined_output
from validator.formats.onnx.checks.outputs.usage import check_usage
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.runtime.bench import Bench, Runs
from validator.formats.onnx.runtime.checkpoint import run_against_checkpoint
from validator.formats.onnx.runtime.dither import dither, quantized_weights
from validator.formats.onnx.runtime.language import is_cache_output
from validator.formats.onnx.runtime.variants import run_unrounded
from validator.report import Finding, StepResult, first_few
from validator.rules import outputs as rules
from validator.runners.failures import RunFailure
from validator.runners.metrics import Difference, Differences, decibels
from validator.steps.outputs.bounds import has_bounds, tolerance_of
from validator.steps.outputs.outcome import Outcome
from validator.steps.outputs.step import STEP, report_progress, weights_step_failed
from validator.steps.outputs.thresholds import (
    ONE_BIT,
)

# A power ratio of two bits, 12 dB. The cost of the weights is one random draw, and quantizers that clip lose more.
ESTIMATE_MARGIN = ONE_BIT**2


class _Precision(NamedTuple):
    """What the precision of a model accounts for in one output."""

    error: float
    is_exact: bool
    """Nothing is quantized or in half precision, so the error is no estimate."""


def compare_with_checkpoint(job: shared.OnnxJob, folder: Path) -> StepResult:
    """Run the checkpoint in `folder` through transformers, and compare the ONNX model's outputs with it."""
    return shared.run_on_bench(job, None, lambda bench: _compare(job, bench, folder))


def _compare(job: shared.OnnxJob, bench: Bench, folder: Path) -> StepResult:
    settings = job.settings.run
    is_bounded = has_bounds(settings)
    declared = [name for name in bench.outputs if not is_cache_output(name)]

    runs = run_against_checkpoint(bench, folder, shared.sample_source(job, folder))
    by_value = bench.differences(runs.source, runs.quantized, tolerance_of(settings))
    outcome = bounds.check_bounds(bench, by_value, settings)
    bench.compare_waveforms_by_spectrum(runs.source)
    total = bench.differences(runs.source, runs.quantized) if bench.waveforms else by_value
    report_progress(job, 1 / 2)

    unrounded = run_unrounded(bench, runs.quantized)
    weights_cost = _estimate_weights_cost(bench, runs)
    default = check_ranges(bench, unrounded.ranges, runs.source)
    default += Outcome.of(collapsed_slices(bench, runs.source, runs.quantized, total))
    activations_cost = bench.differences(unrounded.outputs, runs.quantized)
    if weights_cost is not None:
        default += Outcome.of(_check_distances(bench, total, activations_cost, weights_cost))
    default += Outcome.of(_ruined_outputs(total, default, weights_failed=weights_step_failed(job)))
    outcome += default.as_warnings() if is_bounded else default

    usage, usage_caveats = check_usage(bench, total, activations_cost)
    overflow, unwatched = check_overflow(bench, runs)
    outcome = shared.with_causes_first(usage + overflow, outcome)

    optimizer = check_optimizations(bench, runs, total)
    outcome = shared.without_what_saturation_explains(outcome + optimizer.outcome)

    caveats = [*unrounded.caveats, *usage_caveats]
    if weights_cost is None:
        caveats.append("what the rounding of the weights costs cannot be estimated")
    figures = facts.with_spectra(facts.basic_facts(bench, by_value, outcome), bench, total)
    figures = facts.with_optimized(figures, optimizer.differences, optimizer.fusions)
    figures = facts.with_language_measures(figures, bench, runs, total)
    figures = replace(figures, caveats=tuple(caveats))

    reasons = [shared.uncompared_samples(bench, total, outcome), unwatched]
    if weights_cost is None and not is_bounded:
        reasons.append(f"rounding cannot be told from a fault: {caveats[-1]}")
    if unmatched := [name for name in declared if name not in bench.outputs]:
        reasons.append(f"the checkpoint has no output to compare with {first_few(unmatched)}")
    if settings.advise:
        reasons.append("--advise names the nodes of an ONNX source, so give the float export as the source")
    undone = "; ".join(filter(None, reasons)) or None
    return StepResult(STEP, outcome.findings, figures, undone, incomplete=undone is not None)


def _estimate_weights_cost(bench: Bench, runs: Runs) -> Differences | None:
    """Return the change that noise like the weights' own rounding makes; empty if no weight is quantized."""
    weights = quantized_weights(bench.quantized)
    if weights is None:
        return None
    if not weights:
        return {}
    try:
        draft = bench.draft(bench.quantized)
        dither(draft, weights)
        return bench.differences(runs.quantized, bench.run(draft.write()))
    except (RunFailure, *DECODE_ERRORS):
        return None


def _check_distances(
    bench: Bench, total: Differences, activations_cost: Differences, weights_cost: Differences
) -> Iterator[Finding]:
    model = bench.quantized
    is_full_precision = not (model.is_quantized or computes_in_half(model))
    for name, difference in _measured(total).items():
        rounding = activations_cost[name].error + weights_cost.get(name, Difference()).error
        error = chance_factor(difference) * rounding + arithmetic_error(difference, model)
        yield from _check_distance(name, difference, _Precision(error, is_exact=is_full_precision))


def _ruined_outputs(total: Differences, so_far: Outcome, *, weights_failed: bool) -> Iterator[Finding]:
    reported = so_far.failing | {finding.subject for finding in so_far.findings}
    for name, difference in _measured(total).items():
        if is_ruined(difference) and name not in reported:
            yield ruined_output(name, difference, "", weights_failed=weights_failed)


def _measured(differences: Differences) -> Differences:
    return {name: each for name, each in differences.items() if each.count and not each.not_finite}


def _check_distance(name: str, total: Difference, precision: _Precision) -> Iterator[Finding]:
    margin = 1 if precision.is_exact else ESTIMATE_MARGIN
    if not total.error > margin * precision.error:
        return
    message = (
        f"it is {wording.distance(total)} from the checkpoint, "
        f"where precision accounts for {decibels(total.signal, precision.error):.1f} dB"
    )
    hint = "Export the checkpoint to float ONNX, and check that against it; then check this model against the export."
    if precision.is_exact or is_gross(total, precision.error):
        yield rules.OUTPUT_DIVERGES.at(name, message, hint)
    else:
        yield rules.OUTPUT_UNEXPLAINED.at(name, f"{message}; no fault is shown, since that is an estimate", hint)
