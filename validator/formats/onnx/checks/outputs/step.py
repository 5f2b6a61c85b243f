"""The `outputs` step for an ONNX source: do both models compute the same thing?"""

from __future__ import annotations

from dataclasses import replace

from validator.formats.onnx.checks.outputs import bounds, facts, shared
from validator.formats.onnx.checks.outputs.advice import advise_exclusions
from validator.formats.onnx.checks.outputs.breakdown import Breakdown, break_down
from validator.formats.onnx.checks.outputs.optimizer import check_optimizations
from validator.formats.onnx.checks.outputs.overflow import check_overflow
from validator.formats.onnx.checks.outputs.twin import TwinVerdict, check_against_twin
from validator.formats.onnx.checks.outputs.usage import check_usage
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.runtime.bench import Bench
from validator.job import Job
from validator.report import StepResult
from validator.steps.outputs.bounds import has_bounds, tolerance_of
from validator.steps.outputs.outcome import Outcome
from validator.steps.outputs.step import STEP, report_progress, weights_step_failed


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    return shared.run_on_bench(job, job.reference, lambda bench: _compare(job, bench))


def _compare(job: Job[OnnxModel, OnnxModel], bench: Bench) -> StepResult:
    settings = job.settings.run
    is_bounded = has_bounds(settings)
    weights_failed = weights_step_failed(job)

    runs = bench.run_both(shared.sample_source(job, job.reference.path.parent), may_pin=True)
    by_value = bench.differences(runs.source, runs.quantized, tolerance_of(settings))
    outcome = bounds.check_bounds(bench, by_value, settings)
    bench.compare_waveforms_by_spectrum(runs.source)
    total = bench.differences(runs.source, runs.quantized) if bench.waveforms else by_value
    report_progress(job, 1 / 3)

    breakdown = break_down(bench, job.reference, runs, total)
    twin = check_against_twin(bench, breakdown, runs.quantized, weights_failed=weights_failed)
    outcome += twin.outcome.as_warnings() if is_bounded else twin.outcome
    report_progress(job, 2 / 3)

    usage, usage_caveats = check_usage(
        bench, total, {name: parts.activations for name, parts in breakdown.parts.items()}
    )
    overflow, unwatched = check_overflow(bench, runs)
    outcome = shared.with_causes_first(usage + overflow, outcome)

    optimizer = check_optimizations(bench, runs, total)
    outcome = shared.without_what_saturation_explains(outcome + optimizer.outcome)
    outcome += Outcome.of(shared.note_pins(bench, total))

    figures = facts.with_spectra(facts.basic_facts(bench, by_value, outcome), bench, total)
    figures = facts.with_breakdown(figures, breakdown.parts)
    figures = facts.with_optimized(figures, optimizer.differences, optimizer.fusions)
    figures = facts.with_language_measures(figures, bench, runs, total)
    figures = replace(figures, caveats=(*breakdown.caveats, *usage_caveats))

    undone = shared.uncompared_samples(bench, total, outcome) or unwatched
    if undone is None and not is_bounded:
        undone = _left_unjudged(twin, breakdown, outcome, weights_failed=weights_failed)
    if settings.advise:
        advice = advise_exclusions(job, bench, runs, breakdown)
        outcome += Outcome(advice.findings)
        figures = replace(figures, nodes_to_exclude=advice.rows)
        undone = undone or advice.undone
    return StepResult(STEP, outcome.findings, figures, undone, incomplete=undone is not None)


def _left_unjudged(twin: TwinVerdict, breakdown: Breakdown, outcome: Outcome, *, weights_failed: bool) -> str | None:
    if twin.is_undecided:
        return f"rounding cannot be told from a fault: {breakdown.caveats[0]}"
    if weights_failed and not outcome.first_error:
        return "the twin has the same faulty weights, so only the rest of the model was judged"
    return None
