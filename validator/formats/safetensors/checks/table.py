"""The function behind each step for checkpoints."""

from __future__ import annotations

from validator.formats import Checks
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import StepName, StepResult


def _integrity(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    return StepResult.blocked(StepName.INTEGRITY, "a checkpoint is read only as a source")


CHECKS: Checks[Checkpoint, Checkpoint] = {StepName.INTEGRITY: _integrity}
