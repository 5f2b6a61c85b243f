"""`verify_outputs`: an allclose test of an ONNX model against its source, for people's own tests."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from validator.formats.onnx.checks.outputs import bounds, facts
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.runtime.bench import Bench, Runs, SampleSource
from validator.formats.onnx.runtime.callables import run_against_callable
from validator.formats.onnx.runtime.inputs import required_inputs
from validator.formats.onnx.runtime.process import open_runtime
from validator.registry import open_model
from validator.runners.failures import Blocked, ModelFailed
from validator.runners.samples import Sample, as_sample
from validator.runners.side_files import SideFiles
from validator.settings import RunSettings
from validator.steps.outputs.bounds import tolerance_of
from validator.system.errors import ReadError, UsageError

PathName = str | os.PathLike[str]
Source = PathName | Callable[..., Any]
Inputs = Mapping[str, Any] | Iterable[Mapping[str, Any]] | PathName
_DETAIL_KEYS = ("index", "name", "shape", "is_close", "max_diff", "mean_diff", "sqnr_db", "cosine", "top1_agreement")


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
    source: Source, quantized: PathName, inputs: Inputs | None = None, rtol: float = 1e-5, atol: float = 1e-5
) -> tuple[bool, VerificationReport]:
    """Run both models, and test that |quantized - source| <= atol + rtol * |source| everywhere.

    `source` is the path of an ONNX model, a PyTorch module, or any callable that takes the model's inputs as numpy
    arrays. ONNX models run in a child process, and a callable in this one.

    `inputs` is a dict of arrays by input name, a list of such dicts, or a path as `--inputs` takes. Without it, seeded
    inputs are made up. Every failure, of the models or of the call, comes back in `error_message`.
    """
    try:
        settings = RunSettings(rtol=float(rtol), atol=float(atol))
        if not (float(rtol) >= 0 and float(atol) >= 0):
            raise UsageError(f"rtol is {rtol} and atol is {atol}, but both must be 0 or more.")
        with np.errstate(all="ignore"):
            report = _verify(source, Path(quantized), inputs, settings)
    except (Blocked, ModelFailed, ReadError, UsageError) as error:
        report = VerificationReport(is_valid=False, error_message=str(error))
    except Exception as error:  # the promise covers arguments of the wrong type, and bugs of ours
        report = VerificationReport(is_valid=False, error_message=f"{type(error).__name__}: {error}")
    return report.is_valid, report


def _verify(source: Source, quantized: Path, inputs: Inputs | None, settings: RunSettings) -> VerificationReport:
    with ExitStack() as stack:
        source_model = None if callable(source) else stack.enter_context(closing(_open(Path(source))))
        model = stack.enter_context(closing(_open(quantized)))
        bench = Bench(stack.enter_context(open_runtime(settings)), source_model, model)
        side_files = SideFiles.beside([quantized.parent, bench.interface.path.parent], Path())
        samples = SampleSource(_given_samples(inputs, bench.interface), {}, side_files)
        if callable(source):
            return _report(bench, run_against_callable(bench, source, samples), settings)
        return _report(bench, bench.run_both(samples, may_pin=False), settings)


def _report(bench: Bench, runs: Runs, settings: RunSettings) -> VerificationReport:
    differences = bench.differences(runs.source, runs.quantized, tolerance_of(settings))
    outcome = bounds.check_bounds(bench, differences, settings)
    error = "; ".join(f"{finding.subject}: {finding.message}" for finding in outcome.findings)
    if error and bench.is_generated:
        error += " (on generated inputs)"
    figures = facts.basic_facts(bench, differences, outcome)
    return VerificationReport(
        is_valid=figures.is_valid,
        max_diff=figures["max_diff"],
        mean_diff=figures["mean_diff"],
        num_outputs=figures.num_outputs,
        output_details=[{key: detail[key] for key in _DETAIL_KEYS} for detail in figures["output_details"]],
        error_message=error or None,
    )


def _open(path: Path) -> OnnxModel:
    try:
        model = open_model(path)
    except ReadError as error:
        raise UsageError(f"{path} cannot be read: {error.message}") from None
    if not isinstance(model, OnnxModel):
        model.close()
        raise UsageError(f"{path} is not an ONNX model")
    return model


def _given_samples(inputs: Inputs | None, model: OnnxModel) -> Path | list[Sample] | None:
    if inputs is None:
        return None
    if isinstance(inputs, str | os.PathLike):
        return Path(inputs)
    samples = [inputs] if isinstance(inputs, Mapping) else list(inputs)
    if not samples or not all(isinstance(sample, Mapping) for sample in samples):
        raise UsageError("inputs must be a dict of arrays by input name, a list of one or more such dicts, or a path.")
    wanted = required_inputs(model)
    return [as_sample(sample, wanted, f"sample {index}") for index, sample in enumerate(samples)]
