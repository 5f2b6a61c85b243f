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


def _outputs(job: Job[GgufModel, Checkpoint]) -> StepResult:
    from validator.bridges.gguf.outputs import run

    return run(job)


CHECKS: Checks[GgufModel, Checkpoint] = {
    StepName.FUZZY: _fuzzy,
    StepName.AUXILIARY: _auxiliary,
    StepName.METADATA: metadata.run,
    StepName.MD5: md5.run,
    StepName.WEIGHTS: weights.run,
    StepName.OUTPUTS: _outputs,
}
