"""Are the scales, zero points, axes, biases and packing of an ONNX model valid?"""

from __future__ import annotations

from validator.formats.onnx.graph import OnnxModel
from validator.report import StepResult
from validator.steps.job import Job


def run(job: Job[OnnxModel]) -> StepResult:
    return StepResult.blocked("invariants", "no rule is written for ONNX yet")
