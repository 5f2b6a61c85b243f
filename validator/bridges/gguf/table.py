"""The steps that look at a GGUF model and its checkpoint together."""

from __future__ import annotations

from validator.bridges.float_conversions import judge_float_conversion
from validator.bridges.gguf import md5, metadata, weights
from validator.formats import Checks
from validator.formats.gguf.checks import fuzzy
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult


def _fuzzy(job: Job[GgufModel, Checkpoint]) -> StepResult:
    return judge_float_conversion(fuzzy.run(job.without_source()), job)


def _auxiliary(job: Job[GgufModel, Checkpoint]) -> StepResult:
    reason = "a GGUF file holds its own tokenizer and settings, which the metadata step compares"
    return StepResult.not_applicable(StepName.AUXILIARY, reason)


def _metadata(job: Job[GgufModel, Checkpoint]) -> StepResult:
    if job.quantized.is_adapter:
        from validator.bridges.gguf.adapter import check_metadata

        return check_metadata(job)
    if job.quantized.is_projector:
        from validator.bridges.gguf.projector.metadata import run

        return run(job)
    return metadata.run(job)


def _weights(job: Job[GgufModel, Checkpoint]) -> StepResult:
    if job.quantized.is_adapter:
        from validator.bridges.gguf.adapter import check_weights

        return check_weights(job)
    if job.quantized.is_projector:
        from validator.bridges.gguf.projector.weights import run

        return run(job)
    return weights.run(job)


def _outputs(job: Job[GgufModel, Checkpoint]) -> StepResult:
    from validator.bridges.gguf.outputs import run

    return run(job)


CHECKS: Checks[GgufModel, Checkpoint] = {
    StepName.FUZZY: _fuzzy,
    StepName.AUXILIARY: _auxiliary,
    StepName.METADATA: _metadata,
    StepName.MD5: md5.run,
    StepName.WEIGHTS: _weights,
    StepName.OUTPUTS: _outputs,
}
