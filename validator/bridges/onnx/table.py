"""The steps that look at an ONNX model and its checkpoint together."""

from __future__ import annotations

from validator.bridges.float_conversions import judge_float_conversion
from validator.bridges.onnx import md5, metadata, weights
from validator.formats import Checks
from validator.formats.onnx.checks.fuzzy import step as fuzzy
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult
from validator.steps.auxiliary import step as auxiliary


def _fuzzy(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    return judge_float_conversion(fuzzy.run(job.without_source()), job)


def _outputs(job: Job[OnnxModel, Checkpoint]) -> StepResult:
    from validator.formats.onnx.checks.outputs.checkpoint import compare_with_checkpoint

    return compare_with_checkpoint(job, job.reference.folder)


CHECKS: Checks[OnnxModel, Checkpoint] = {
    StepName.FUZZY: _fuzzy,
    StepName.AUXILIARY: auxiliary.run_for_export,
    StepName.METADATA: metadata.run,
    StepName.MD5: md5.run,
    StepName.WEIGHTS: weights.run,
    StepName.OUTPUTS: _outputs,
}
