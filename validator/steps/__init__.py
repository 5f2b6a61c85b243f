"""The steps, in the order in which they run.

Each names a module for each format, with a function `run(job) -> StepResult`. Modules are imported when
they are needed, so that a commit hook starts quickly.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

from validator.job import Job
from validator.report import StepResult


class Step(NamedTuple):
    name: str
    needs_source: bool
    onnx: str
    gguf: str | None

    def run(self, job: Job[Any]) -> StepResult:
        module = self.gguf if job.quantized.format == "gguf" else self.onnx
        if module is None:
            return StepResult.not_applicable(self.name, "it does not apply to GGUF files")
        result: StepResult = import_module(f"validator.{module}").run(job)
        return result


STEPS = (
    Step("integrity", False, "formats.onnx.checks.integrity.step", "formats.gguf.checks.integrity"),
    Step("fuzzy", False, "formats.onnx.checks.fuzzy.step", "formats.gguf.checks.fuzzy"),
    Step("auxiliary", False, "steps.auxiliary.step", "steps.auxiliary.step"),
    Step("metadata", True, "formats.onnx.checks.metadata.step", "formats.gguf.checks.metadata"),
    Step("md5", True, "formats.onnx.checks.md5", "formats.gguf.checks.md5"),
    Step("invariants", False, "formats.onnx.checks.invariants.step", "formats.gguf.checks.invariants"),
    Step("weights", True, "formats.onnx.checks.weights.step", "formats.gguf.checks.weights"),
    Step("outputs", True, "formats.onnx.checks.outputs.step", None),
)
