"""The function behind each step for GGUF."""

from __future__ import annotations

from validator.formats import Checks
from validator.formats.gguf.checks import auxiliary, fuzzy, integrity, invariants, md5, metadata
from validator.formats.gguf.checks.weights import step as weights
from validator.formats.gguf.file.reader import GgufModel
from validator.job import Job
from validator.report import StepName, StepResult


def _outputs(job: Job[GgufModel, GgufModel]) -> StepResult:
    from validator.formats.gguf.checks.outputs.step import run

    return run(job)


CHECKS: Checks[GgufModel, GgufModel] = {
    StepName.INTEGRITY: integrity.run,
    StepName.FUZZY: fuzzy.run,
    StepName.AUXILIARY: auxiliary.run,
    StepName.METADATA: metadata.run,
    StepName.MD5: md5.run,
    StepName.INVARIANTS: invariants.run,
    StepName.WEIGHTS: weights.run,
    StepName.OUTPUTS: _outputs,
}
