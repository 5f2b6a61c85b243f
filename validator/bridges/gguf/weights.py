"""The route from a checkpoint to a GGUF model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from validator.bridges.gguf.converter.conversion import Conversion, conversion_of
from validator.bridges.gguf.converter.unknown import foreign_matrices
from validator.bridges.gguf.expectations import CONVERT_AGAIN, expectations_of
from validator.bridges.parameters import obstacle_to_conversion, parameters
from validator.formats.gguf.checks.weights.tensors import added_tensor, check_tensors, lost_tensor
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.types import PACKAGE_MISSING, block_types
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.rules.conversion import ARCHITECTURE_UNKNOWN, ROTARY_TABLE_WRONG
from validator.rules.weights import TENSOR_MISSING, WEIGHT_MISMATCH
from validator.steps.side_files.differences import quote
from validator.weights.correspond import Correspondence, Line, Unpaired
from validator.weights.summary import FileSizes


def obstacle(job: Job[GgufModel, Checkpoint]) -> str | None:
    if not block_types():
        return PACKAGE_MISSING
    if job.quantized.metadata is None:
        return job.quantized.gap or "the model's keys cannot be read"
    return obstacle_to_conversion(job.reference)


def run(job: Job[GgufModel, Checkpoint]) -> StepResult:
    if reason := obstacle(job):
        return StepResult.blocked(StepName.WEIGHTS, reason)
    model = job.quantized
    conversion = conversion_of(job.reference, model)
    expectations = expectations_of(conversion, model)
    guess = _why_guessed(conversion, model)
    findings = [*_lost_computed_tensors(conversion, model), *_changed_keys(conversion, model)]
    if guess:
        findings.append(ARCHITECTURE_UNKNOWN.at("general.architecture", guess))
        findings += foreign_matrices(conversion, model, list(parameters(job.reference).values()))
    rest = Correspondence(
        absent=list(without_counterpart(conversion, model)),
        added=list(_without_source(conversion, model, [name for name in model.tensors if name not in expectations])),
        sizes=FileSizes(job.reference.size, model.size),
        findings=findings,
        gap=guess,
    )
    return check_tensors(job, expectations, rest)


def _why_guessed(conversion: Conversion, model: GgufModel) -> str | None:
    if conversion.is_known:
        return None
    cause = f"the converter of {quote((model.metadata and model.metadata.architecture) or '')} is not known"
    if not conversion.config.values:
        cause = "the checkpoint has no config.json"
    return f"{cause}, so the layout of its tensors was not checked"


def _lost_computed_tensors(conversion: Conversion, model: GgufModel) -> Iterator[Finding]:
    severity = Severity.ERROR if conversion.is_known else Severity.WARNING
    for name in conversion.computed:
        if name in model.tensors or model.gap:
            continue
        if not name.startswith("rope_"):
            yield TENSOR_MISSING.at(name, "the model lacks this norm, which the converter adds", CONVERT_AGAIN)
        else:
            message = f"the model has no such tensor, so the {conversion.config.rope['rope_type']} rope_scaling is lost"
            yield ROTARY_TABLE_WRONG.at(name, message, severity=severity)


def _changed_keys(conversion: Conversion, model: GgufModel) -> Iterator[Finding]:
    """Apertus has four trained numbers in each layer's activation, which the converter stores as keys."""
    for key, tensors in conversion.keys.items():
        expected = [float(tensor.flat(0, 1)[0]) for tensor in tensors]
        found = model.metadata.numbers(key) if model.metadata else None
        if found is None or found.tolist() != expected:
            message = f"it does not list the values of {tensors[0].name} and of its like in the other layers"
            yield WEIGHT_MISMATCH.at(key, message, CONVERT_AGAIN)


def without_counterpart(conversion: Conversion, model: GgufModel) -> Iterator[Unpaired]:
    """Rule on the checkpoint's tensors that the file does not hold."""
    spare = chain(conversion.dropped, *conversion.keys.values())
    yield from (Unpaired(Line.of(tensor), matters=False) for tensor in spare)
    yield from (
        Unpaired(Line.of(tensor), None, "no tensor of the model was found for it") for tensor in conversion.unplaced
    )
    for name, converted in conversion.tensors.items():
        if name in model.tensors:
            continue
        lines = [Line.of(source) for source in converted.sources]
        if name.endswith(".bias") and not model.gap and all(source.is_all(0) for source in converted.sources):
            yield from (Unpaired(line, matters=False) for line in lines)
        else:
            lost = lost_tensor(name, lines[0], f"the checkpoint has {converted.name}", model, CONVERT_AGAIN)
            yield lost
            yield from (Unpaired(line, lost.matters, model.gap or "") for line in lines[1:])


def _without_source(conversion: Conversion, model: GgufModel, names: list[str]) -> Iterator[Unpaired]:
    """It may be what the converter made of a tensor that was not placed, computed, or took from another folder."""
    is_accounted = conversion.is_known and not conversion.unplaced
    for name in names:
        tensor = model.tensors[name]
        reason = f"the checkpoint has nothing for this {tensor.describe()}"
        added = added_tensor(tensor, reason, is_certain=is_accounted and not name.startswith(("rope_", "dense_")))
        yield added if conversion.is_known else replace(added, rule=None)
