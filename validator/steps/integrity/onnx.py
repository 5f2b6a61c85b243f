"""Is this a whole, well-formed ONNX model with all its data?"""

from __future__ import annotations

from validator.formats.onnx.graph import OnnxModel
from validator.report import StepResult
from validator.rules import reading
from validator.steps.job import Job


def run(job: Job[OnnxModel]) -> StepResult:
    model = job.quantized
    findings = tuple(
        reading.BY_DAMAGE[problem.damage].at(problem.file or tensor.name, f"{tensor.name}: {problem.message}")
        for tensor in model.tensors
        if (problem := tensor.problem)
    )
    facts = {"node_count": len(model.nodes), "tensor_count": len(model.tensors)}
    return StepResult("integrity", findings, facts, "only the tensors' data is checked", incomplete=True)
