"""The parts of the `outputs` step that do not depend on what kind of model the source is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from validator.formats.onnx.checks.outputs import wording
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.runtime.bench import Bench, SampleSource
from validator.formats.onnx.runtime.process import open_runtime
from validator.job import Job, Model
from validator.profiles import needs_fixed_shapes
from validator.report import Finding, Severity, StepResult, plural
from validator.rules import outputs as rules
from validator.runners.metrics import Differences
from validator.runners.side_files import SideFiles
from validator.steps.outputs.outcome import Outcome
from validator.steps.outputs.step import run_step

OnnxJob = Job[OnnxModel, Model]


def run_on_bench(job: OnnxJob, source: OnnxModel | None, compare: Callable[[Bench], StepResult]) -> StepResult:
    """Call `compare` with a bench for the job."""
    notes: list[Finding] = []

    def on_bench() -> StepResult:
        with open_runtime(job.settings.run) as runtime:
            bench = Bench(runtime, source, job.quantized)
            try:
                return compare(bench)
            finally:
                notes.extend(_note_generated_inputs(bench))

    result = run_step(job, on_bench)
    return result if result.skipped else replace(result, findings=(*result.findings, *notes))


def sample_source(job: OnnxJob, source_folder: Path) -> SampleSource:
    settings = job.settings
    folders = [settings.quantized_model_dir, job.quantized.path.parent, settings.source_model_dir, source_folder]
    side_files = SideFiles.beside(list(filter(None, folders)), settings.workspace)
    return SampleSource(settings.run.inputs, settings.run.dims, side_files, needs_fixed_shapes(settings.targets))


def with_causes_first(causes: Outcome, symptoms: Outcome) -> Outcome:
    """Drop the warnings that an output is far off for no known reason, where an error has named one."""
    vague = (rules.OUTPUT_RUINED.id, rules.OUTPUT_UNEXPLAINED.id)
    kept = (
        found
        for found in symptoms.findings
        if not (found.rule in vague and found.subject in causes.failing and found.severity is Severity.WARNING)
    )
    return causes + replace(symptoms, findings=tuple(kept))


def without_what_saturation_explains(outcome: Outcome) -> Outcome:
    """Drop the warning that an output is ruined, where another finding shows that the CPU's kernels did it."""
    saturated = {found.subject for found in outcome.findings if found.rule == rules.INTEGER_KERNEL_SATURATES.id}

    def is_explained(found: Finding) -> bool:
        is_ruin_warning = found.rule == rules.OUTPUT_RUINED.id and found.severity is Severity.WARNING
        return is_ruin_warning and found.subject in saturated

    return replace(outcome, findings=tuple(found for found in outcome.findings if not is_explained(found)))


def uncompared_samples(bench: Bench, differences: Differences, outcome: Outcome) -> str | None:
    """Say why some of the outputs' values were never compared, if so."""
    if bench.rejection:
        return f"the source fails on some of the made-up inputs: {bench.rejection}"
    if any(difference.never_comparable for difference in differences.values()) and not outcome.first_error:
        return "an output has another shape in every sample, so its values were not compared"
    return None


def note_pins(bench: Bench, differences: Differences) -> Iterator[Finding]:
    for pin in bench.pins:
        node = pin.nodes[bench.interface]
        distance = wording.distance(differences[pin.before(bench.interface)])
        message = (
            f"{node.label} ({node.op}) rounds values that set the length of an output, so both models went on with "
            f"the source's result; before the rounding, those values are {distance} from the source's"
        )
        yield rules.OUTPUT_LENGTH_PINNED.at(node.label, message)


def _note_generated_inputs(bench: Bench) -> Iterator[Finding]:
    if not (bench.is_generated and bench.samples):
        return
    pinned = {pin.feed_name(bench.interface) for pin in bench.pins}
    shapes = (f"{name} {list(array.shape)}" for name, array in bench.samples[0].items() if name not in pinned)
    listed = ", ".join(islice(shapes, 3)) or "none"
    message = f"the verdict rests on {plural(len(bench.samples), 'sample')} of generated inputs ({listed})"
    yield rules.INPUTS_GENERATED.at(bench.quantized.path.as_posix(), f"{message}, so only gross failure is an error")
