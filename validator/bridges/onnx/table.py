"""The steps that look at an ONNX model and its checkpoint together."""

from __future__ import annotations

from validator.bridges.float_conversions import judge_float_conversion
from validator.bridges.onnx import md5, metadata, weights
from validator.formats import Checks
from validator.formats.onnx.checks.fuzzy import step as fuzzy
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.source import Source
from validator.job import Job
from validator.report import StepName, StepResult
from validator.steps.auxiliary import step as auxiliary


def _fuzzy(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    return judge_float_conversion(fuzzy.run(job.without_source()), job)


def _graph(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    """Right weights say nothing of the operators between them, and a checkpoint has none to compare."""
    if job.settings.run.enabled:
        return StepResult.not_applicable(StepName.GRAPH, "a checkpoint has no graph, so the outputs are compared")
    reason = (
        "a checkpoint has no graph to compare the operators with; add --run, or name the float export as the source"
    )
    return StepResult.blocked(StepName.GRAPH, reason)


def _outputs(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    from validator.formats.onnx.checks.outputs.checkpoint import compare_with_checkpoint

    source = job.reference
    if source.is_quantized or (isinstance(source, Source) and source.changed):
        reason = (
            "transformers would be given the source's files, and those are quantized or lack its adapter; "
            "name the float export, or the decoded and merged checkpoint, as the source"
        )
        return StepResult.blocked(StepName.OUTPUTS, reason)
    return compare_with_checkpoint(job, source.folder)


CHECKS: Checks[OnnxModel, Checkpoint] = {
    StepName.FUZZY: _fuzzy,
    StepName.AUXILIARY: auxiliary.run_for_export,
    StepName.METADATA: metadata.run,
    StepName.MD5: md5.run,
    StepName.WEIGHTS: weights.run,
    StepName.GRAPH: _graph,
    StepName.OUTPUTS: _outputs,
}
