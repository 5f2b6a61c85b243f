"""The function behind each step for ONNX. Those that most runs leave out are imported when they are called."""

from __future__ import annotations

from validator.formats import Checks
from validator.formats.onnx.checks import md5
from validator.formats.onnx.checks.fuzzy import step as fuzzy
from validator.formats.onnx.checks.integrity import step as integrity
from validator.formats.onnx.checks.invariants import step as invariants
from validator.formats.onnx.checks.metadata import step as metadata
from validator.formats.onnx.checks.weights import step as weights
from validator.formats.onnx.file.model import OnnxModel
from validator.job import Job
from validator.report import StepName, StepResult
from validator.steps.auxiliary import step as auxiliary


def _graph(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    from validator.formats.onnx.checks.graph.step import run

    return run(job)


def _target(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    from validator.formats.onnx.checks.target.step import run

    return run(job)


def _outputs(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    from validator.formats.onnx.checks.outputs.step import run

    return run(job)


CHECKS: Checks[OnnxModel, OnnxModel] = {
    StepName.INTEGRITY: integrity.run,
    StepName.FUZZY: fuzzy.run,
    StepName.AUXILIARY: auxiliary.run,
    StepName.METADATA: metadata.run,
    StepName.MD5: md5.run,
    StepName.INVARIANTS: invariants.run,
    StepName.WEIGHTS: weights.run,
    StepName.GRAPH: _graph,
    StepName.TARGET: _target,
    StepName.OUTPUTS: _outputs,
}
