"""`verify_outputs`: an allclose test of two ONNX models, for people's own tests."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from validator.formats.onnx.checks.outputs import bounds
from validator.formats.onnx.checks.outputs.bench import Bench, Blocked, Failed
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.runtime.process import open_runtime
from validator.formats.onnx.runtime.samples import Sample, fitted, read_samples, required_inputs
from validator.registry import open_model
from validator.settings import RunSettings
from validator.system.errors import ReadError, UsageError

PathName = str | os.PathLike[str]
Inputs = Mapping[str, Any] | Iterable[Mapping[str, Any]] | PathName


@dataclass(frozen=True)
class VerificationReport:
    """The differences are absolute, and infinite where the outputs could not be compared."""

    is_valid: bool
    max_diff: float = math.inf
    mean_diff: float = math.inf
    """The largest of the outputs' mean differences."""
    num_outputs: int = 0
    output_details: list[dict[str, Any]] = field(default_factory=list)
    """For each output: `index`, `name`, `shape`, `is_close`, `max_diff`, `mean_diff` and further measures."""
    error_message: str | None = None


def verify_outputs(
    source: PathName, quantized: PathName, inputs: Inputs | None = None, rtol: float = 1e-5, atol: float = 1e-5
) -> tuple[bool, VerificationReport]:
    """Run both models in a child process, and test that |quantized - source| <= atol + rtol * |source| everywhere.

    `inputs` is a dict of arrays by input name, a list of such dicts, or a path as `--inputs` takes. Without it, seeded
    inputs are made up. Every failure, of the models or of the call, comes back in `error_message`.
    """
    try:
        with np.errstate(all="ignore"):
            report = _verify(source, quantized, inputs, RunSettings(rtol=float(rtol), atol=float(atol)))
    except (Blocked, Failed, ReadError, UsageError) as error:
        report = VerificationReport(False, error_message=str(error))
    except Exception as error:  # the promise covers arguments of the wrong type, and bugs of ours
        report = VerificationReport(False, error_message=f"{type(error).__name__}: {error}")
    return report.is_valid, report


def _verify(source: PathName, quantized: PathName, inputs: Inputs | None, settings: RunSettings) -> VerificationReport:
    rtol, atol = bounds.tolerances(settings)
    if not (rtol >= 0 and atol >= 0):
        raise UsageError(f"rtol is {rtol} and atol is {atol}, but both must be 0 or more.")
    with ExitStack() as stack:
        models = [stack.enter_context(closing(_open(Path(path)))) for path in (source, quantized)]
        bench = Bench(stack.enter_context(open_runtime(settings.timeout_seconds)), *models)
        outcome = bench.both(None if inputs is None else _samples(inputs, bench.source), {})
        gaps = bench.gaps(outcome.source, outcome.quantized, rtol, atol)
        failures = {finding.subject: finding.message for finding in bounds.judge(bench, gaps, settings)}
    error = "; ".join(f"{name}: {message}" for name, message in failures.items())
    if error and bench.generated:
        error += " (on generated inputs)"
    return VerificationReport(**bounds.summary(gaps, failures, error or None))


def _open(path: Path) -> OnnxModel:
    try:
        model = open_model(path)
    except ReadError as error:
        raise UsageError(f"{path} cannot be read: {error.message}") from None
    if not isinstance(model, OnnxModel):
        model.close()
        raise UsageError(f"{path} is not an ONNX model")
    return model


def _samples(inputs: Inputs, source: OnnxModel) -> Iterator[Sample]:
    wanted = required_inputs(source)
    if isinstance(inputs, str | os.PathLike):
        return read_samples(Path(inputs), wanted, Path())
    samples = [inputs] if isinstance(inputs, Mapping) else list(inputs)
    if not samples or not all(isinstance(sample, Mapping) for sample in samples):
        raise UsageError("inputs must be a dict of arrays by input name, a list of one or more such dicts, or a path.")
    return (fitted(sample, wanted, f"sample {index}") for index, sample in enumerate(samples))
