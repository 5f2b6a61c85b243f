"""The `outputs` step: do both models compute the same thing?"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import Any

from validator.formats.onnx.checks.outputs import bounds, optimizer, twin
from validator.formats.onnx.checks.outputs.bench import Bench, Blocked, Failed, Outcome
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.runtime.process import Cause, open_runtime
from validator.formats.onnx.runtime.samples import read_samples, required_inputs
from validator.job import Job
from validator.report import Finding, Severity, StepResult, plural
from validator.rules import outputs as rules
from validator.system.errors import ReadError

STEP = "outputs"
_BY_CAUSE = {Cause.LOAD: rules.MODEL_DOES_NOT_LOAD, Cause.LIMIT: rules.INFERENCE_LIMIT_EXCEEDED}


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    settings = job.settings.run
    try:
        with open_runtime(settings.timeout_seconds, settings.memory_mib, settings.custom_op_library) as runtime:
            return _run(job, Bench(runtime, job.reference, job.quantized))
    except Blocked as blocked:
        return StepResult.blocked(STEP, str(blocked))
    except ReadError as error:
        return StepResult.blocked(STEP, f"a model's data cannot be read: {error.message}")
    except OSError as error:
        return StepResult.blocked(STEP, f"temporary files cannot be written: {error.strerror}")


def _run(job: Job[OnnxModel, OnnxModel], bench: Bench) -> StepResult:
    path, dims = job.settings.run.inputs, job.settings.run.dims
    given = read_samples(path, required_inputs(bench.source), job.settings.workspace) if path else None
    try:
        outcome = bench.both(given, dims)
    except Failed as failed:
        finding = _BY_CAUSE.get(failed.cause, rules.INFERENCE_FAILED).at(failed.model.path.as_posix(), str(failed))
        return StepResult(STEP, (finding, *_note(bench)), bounds.summary({}, (), finding.message))
    return _compare(job, bench, outcome)


def _compare(job: Job[OnnxModel, OnnxModel], bench: Bench, outcome: Outcome) -> StepResult:
    settings, label = job.settings.run, f"{job.pair.quantized.as_posix()}: {STEP}"
    gaps = bench.gaps(outcome.source, outcome.quantized, *bounds.tolerances(settings))
    findings = bounds.judge(bench, gaps, settings)
    failing = {finding.subject for finding in findings if finding.severity is Severity.ERROR}

    job.progress(label, 1 / 3)
    weights_failed = any(step.step == "weights" and step.ok is False for step in job.earlier)
    second = twin.compare(bench, outcome, gaps, weights_failed)
    if bounds.has_bounds(settings):
        findings += map(_at_most_a_warning, second.findings)
    else:
        findings += second.findings
        failing |= second.failing

    job.progress(label, 2 / 3)
    third = optimizer.compare(bench, outcome, gaps)
    saturated = {found.subject for found in third.findings if found.rule == rules.INTEGER_KERNEL_SATURATES.id}
    findings = [found for found in findings if not _explained_by_saturation(found, saturated)] + third.findings
    error = next((f"{found.subject}: {found.message}" for found in findings if found.severity is Severity.ERROR), None)
    facts = bounds.summary(gaps, failing | third.failing, error)
    for entry in facts["output_details"]:
        optimized = third.gaps.get(entry["name"])
        entry |= second.figures[entry["name"]] | {"optimized_sqnr_db": bounds.sqnr_fact(optimized)}
    facts |= _worst(facts["output_details"]) | {
        "inputs": "generated" if bench.generated else "given",
        "num_samples": len(bench.samples),
        "caveats": second.doubts,
        "fusions": third.fusions,
        "onnxruntime": bench.runtime.version,
    }

    reason = None
    if bench.unreached:
        reason = f"the source fails on some of the made-up inputs: {bench.unreached}"
    elif any(gap.misshapen and not gap.count for gap in gaps.values()) and not error:
        reason = "an output has another shape in every sample, so its values were not compared"
    elif second.undecided and not bounds.has_bounds(settings):
        reason = f"rounding cannot be told from a fault: {second.doubts[0]}"
    elif weights_failed and not error and not bounds.has_bounds(settings):
        reason = "the twin has the same faulty weights, so only the rest of the model was judged"
    return StepResult(STEP, (*findings, *_note(bench)), facts, reason, incomplete=reason is not None)


def _at_most_a_warning(finding: Finding) -> Finding:
    return replace(finding, severity=Severity.WARNING) if finding.severity is Severity.ERROR else finding


def _explained_by_saturation(finding: Finding, outputs: set[str]) -> bool:
    ruined = finding.rule == rules.OUTPUT_RUINED.id and finding.severity is Severity.WARNING
    return ruined and finding.subject in outputs


def _worst(details: list[dict[str, Any]]) -> dict[str, float | None]:
    keys = ("sqnr_db", "cosine", "top1_agreement", "twin_sqnr_db")
    return {key: min((entry[key] for entry in details if entry[key] is not None), default=None) for key in keys}


def _note(bench: Bench) -> list[Finding]:
    if not (bench.generated and bench.samples):
        return []
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in islice(bench.samples[0].items(), 3))
    message = f"the verdict rests on {plural(len(bench.samples), 'sample')} of generated inputs ({shapes or 'none'}), "
    return [rules.INPUTS_GENERATED.at(bench.quantized.path.as_posix(), f"{message}so only gross failure is an error")]
