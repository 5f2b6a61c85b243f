"""The steps, in the order in which they run.

Each names a module for each format, with a function `run(job) -> StepResult`. Modules are imported when
they are needed, so that a commit hook starts quickly.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

from validator.report import StepResult
from validator.steps.job import Job


class Step(NamedTuple):
    name: str
    needs_source: bool
    onnx: str
    gguf: str | None

    def run(self, job: Job[Any]) -> StepResult:
        module = self.gguf if job.quantized.format == "gguf" else self.onnx
        if module is None:
            return StepResult.not_applicable(self.name, "it does not apply to GGUF files")
        result: StepResult = import_module(f"validator.steps.{module}").run(job)
        return result


STEPS = (
    Step("integrity", False, "integrity.onnx", "integrity.gguf"),
    Step("fuzzy", False, "fuzzy.onnx", "fuzzy.gguf"),
    Step("auxiliary", False, "auxiliary", "auxiliary"),
    Step("metadata", True, "metadata.onnx", "metadata.gguf"),
    Step("md5", True, "md5.onnx", "md5.gguf"),
    Step("invariants", False, "invariants.onnx", "invariants.gguf"),
    Step("weights", True, "weights.onnx", "weights.gguf"),
    Step("outputs", True, "outputs", None),
)
