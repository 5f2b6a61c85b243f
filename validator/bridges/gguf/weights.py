"""The route from a checkpoint to a GGUF model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from validator.architectures.config import ModelConfig
from validator.bridges.gguf.architectures import ARCHITECTURES, Architecture
from validator.bridges.gguf.by_value import match_by_value
from validator.bridges.gguf.conversion import Conversion, Converted, convert, first_rows, rope_tensors
from validator.bridges.gguf.expectations import CONVERT_AGAIN, computed_expectation, expectation
from validator.bridges.parameters import is_filled_with, obstacle_to_conversion, parameters
from validator.formats.gguf.checks.weights.tensors import added_tensor, check_tensors
from validator.formats.gguf.file.reader import EMBEDDING, OUTPUT, GgufModel
from validator.formats.gguf.file.types import PACKAGE_MISSING, block_types
from validator.formats.gguf.tokenizer import TOKENS
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.rules.conversion import ARCHITECTURE_UNKNOWN, ROTARY_TABLE_WRONG
from validator.steps.side_files.differences import quote
from validator.weights.correspond import Correspondence, Line, Unpaired
from validator.weights.summary import FileSizes


@dataclass(frozen=True)
class Comparison:
    """A model, and what the converter should have put into it."""

    model: GgufModel
    config: ModelConfig
    name: str
    architecture: Architecture | None
    conversion: Conversion


def obstacle(job: Job[GgufModel, Checkpoint]) -> str | None:
    if not block_types():
        return PACKAGE_MISSING
    if job.quantized.metadata is None:
        return job.quantized.gap or "the model's keys cannot be read"
    return obstacle_to_conversion(job.reference)


def compare(job: Job[GgufModel, Checkpoint]) -> Comparison:
    model = job.quantized
    config = ModelConfig(job.reference.config)
    name = (model.metadata and model.metadata.architecture) or ""
    # Without config.json, the head counts that the transforms need are not known either.
    architecture = ARCHITECTURES.get(name) if config.values else None
    shapes = {tensor.name: tensor.shape for tensor in model.tensors.values()}
    conversion = convert(parameters(job.reference), config, name, architecture or Architecture(()), shapes)
    tensors = conversion.tensors
    if OUTPUT in model.tensors and OUTPUT not in tensors and EMBEDDING in tensors:  # a tied head, stored twice
        tensors[OUTPUT] = tensors[EMBEDDING]
    if architecture is None:
        _match_the_rest_by_value(conversion, model)
    elif architecture.trims_embedding:
        _trim_embedding(conversion, model)
    return Comparison(model, config, name, architecture, conversion)


def _match_the_rest_by_value(conversion: Conversion, model: GgufModel) -> None:
    """The name tables are only a guess here, so a tensor that they put where the file has none is searched for too."""
    tensors = conversion.tensors
    for name in [name for name in tensors if name not in model.tensors and name != OUTPUT]:
        conversion.unplaced.extend(tensors.pop(name).sources)
    spare = [tensor for name, tensor in model.tensors.items() if name not in tensors]
    found = dict(match_by_value(spare, [*conversion.unplaced, *conversion.dropped]))
    tensors.update((name, Converted((source,), source, source)) for name, source in found.items())
    taken = set(found.values())
    for group in (conversion.unplaced, conversion.dropped):
        group[:] = [tensor for tensor in group if tensor not in taken]


def _trim_embedding(conversion: Conversion, model: GgufModel) -> None:
    """The file may stop at its last token. The metadata step sees to it that no token was lost."""
    tokens = model.metadata.length(TOKENS) if model.metadata else None
    for name in (EMBEDDING, OUTPUT):
        if name in model.tensors and name in conversion.tensors:
            rows = model.tensors[name].shape[0]
            shape = conversion.tensors[name].values.shape
            if len(shape) == 2 and 0 < rows < shape[0] and tokens in (None, rows):
                conversion.tensors[name] = first_rows(conversion.tensors[name], rows)


def run(job: Job[GgufModel, Checkpoint]) -> StepResult:
    if reason := obstacle(job):
        return StepResult.blocked(StepName.WEIGHTS, reason)
    comparison = compare(job)
    stored = comparison.model.tensors
    is_known = comparison.architecture is not None
    expectations = {
        name: expectation(converted, stored[name], comparison.config, is_known=is_known)
        for name, converted in comparison.conversion.tensors.items()
        if name in stored
    }
    rope = dict(rope_tensors(comparison.config))
    expectations.update((name, computed_expectation(values)) for name, values in rope.items() if name in stored)
    added = [name for name in stored if name not in expectations]
    guess = _why_guessed(comparison)
    rest = Correspondence(
        absent=list(_without_counterpart(comparison)),
        added=list(_without_source(comparison, added)),
        sizes=FileSizes(job.reference.size, job.quantized.size),
        findings=[
            *([ARCHITECTURE_UNKNOWN.at("general.architecture", guess)] if guess else []),
            *_lost_rope_tensors(comparison, list(rope)),
        ],
        gap=guess,
    )
    return check_tensors(job, expectations, rest)


def _why_guessed(comparison: Comparison) -> str | None:
    if comparison.architecture is not None:
        return None
    cause = f"the converter of {quote(comparison.name)} is not known"
    if not comparison.config.values:
        cause = "the checkpoint has no config.json"
    return f"{cause}, so the layout of its tensors was not checked"


def _lost_rope_tensors(comparison: Comparison, names: list[str]) -> Iterator[Finding]:
    model = comparison.model
    severity = Severity.ERROR if comparison.architecture else Severity.WARNING
    for name in names:
        if name not in model.tensors and not model.gap:
            message = f"the model has no such tensor, so the {comparison.config.rope['rope_type']} rope_scaling is lost"
            yield ROTARY_TABLE_WRONG.at(name, message, severity=severity)


def _without_counterpart(comparison: Comparison) -> Iterator[Unpaired]:
    """Rule on the checkpoint's tensors that the file does not hold."""
    conversion = comparison.conversion
    yield from (Unpaired(Line.of(tensor), matters=False) for tensor in conversion.dropped)
    yield from (
        Unpaired(Line.of(tensor), None, "no tensor of the model was found for it") for tensor in conversion.unplaced
    )
    for name, converted in conversion.tensors.items():
        if name not in comparison.model.tensors:
            yield from _rule_on_absent(name, converted, comparison)


def _rule_on_absent(name: str, converted: Converted, comparison: Comparison) -> Iterator[Unpaired]:
    first, *others = converted.sources
    if gap := comparison.model.gap:
        yield from (Unpaired(Line.of(source), None, gap) for source in converted.sources)
    elif (name == OUTPUT and _is_tied(converted, comparison)) or (name.endswith(".bias") and is_filled_with(first, 0)):
        yield Unpaired(Line.of(first), matters=False)
    else:
        message = f"the checkpoint has {converted.source_name}, but the model has no tensor for it"
        if name == OUTPUT:
            message += f", so llama.cpp would use {EMBEDDING} in its place"
        yield Unpaired(Line.of(first), True, message, CONVERT_AGAIN, subject=name)
        yield from (Unpaired(Line.of(source), matters=True) for source in others)


def _is_tied(head: Converted, comparison: Comparison) -> bool:
    """transformers ties the head by the config, whatever the checkpoint stores for it."""
    by_default = comparison.architecture is None or comparison.architecture.ties_head
    embedding = comparison.conversion.tensors.get(EMBEDDING)
    if comparison.config.values.get("tie_word_embeddings", by_default) is True:
        return True
    return embedding is not None and head.sources[0].same_bytes(embedding.sources[0])


def _without_source(comparison: Comparison, names: list[str]) -> Iterator[Unpaired]:
    """It may be what the converter made of a tensor that was not placed, or a rotary table that it computed."""
    is_accounted = comparison.architecture is not None and not comparison.conversion.unplaced
    for name in names:
        tensor = comparison.model.tensors[name]
        reason = f"the checkpoint has nothing for this {tensor.describe()}"
        added = added_tensor(tensor, reason, is_certain=is_accounted and not name.startswith("rope_"))
        yield added if comparison.architecture else replace(added, rule=None)
