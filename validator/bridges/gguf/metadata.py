"""Step 3 for a GGUF model and its checkpoint: hyperparameters against config.json, and the tokenizer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from validator.architectures.config import Declared, ModelConfig
from validator.bridges.gguf.architectures import ARCHITECTURES, Architecture
from validator.bridges.gguf.hyperparameters import expected_numbers
from validator.bridges.gguf.tokenizer import compare_tokenizer
from validator.formats.gguf.file.metadata import Metadata
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.steps.metadata import metadata_result
from validator.steps.side_files.differences import quote
from validator.steps.side_files.folder import SideFiles

# What llama.cpp uses for a file without `rope.freq_base`.
DEFAULT_ROPE_BASE = 10_000
# The scalings that GGUF states in keys. Llama 3's and LongRoPE's are tensors, which the weights step judges.
_SCALINGS_IN_KEYS = ("linear", "yarn")


def run(job: Job[GgufModel, Checkpoint]) -> StepResult:
    metadata = job.quantized.metadata
    if metadata is None:
        return StepResult.blocked(StepName.METADATA, job.quantized.gap or "the model's keys cannot be read")
    checkpoint = job.reference
    config = ModelConfig(checkpoint.config)
    name = metadata.architecture or ""
    architecture = ARCHITECTURES.get(name)
    findings = list(_hyperparameters(metadata, name, architecture or Architecture((), copies_rope=False), config))
    if architecture is None:  # its converter may well compute these keys otherwise
        findings = [replace(finding, severity=Severity.WARNING) for finding in findings]

    files = SideFiles(job.settings.source_model_dir or checkpoint.folder, checkpoint.workspace)
    tokenizer_findings, undone = compare_tokenizer(metadata, files, config, architecture)
    if not checkpoint.config:
        undone = "the checkpoint has no config.json, so the hyperparameters were not compared"
    return metadata_result(job.pair, [*findings, *tokenizer_findings], undone)


def _hyperparameters(
    metadata: Metadata, name: str, architecture: Architecture, config: ModelConfig
) -> Iterator[Finding]:
    yield from _other_architecture(name, architecture, config)
    for key, allowed in expected_numbers(config):
        if not allowed or key in architecture.fixed_keys:
            continue
        subject = f"{name}.{key}"
        found = metadata.number(subject)
        if found is not None and not any(_same_as_float32(found, declared) for declared in allowed):
            yield HYPERPARAMETER_CHANGED.at(subject, f"it is {found:.6g}, but in config.json {allowed[0]}")
        elif subject not in metadata and key in architecture.required_keys:
            yield HYPERPARAMETER_CHANGED.at(subject, f"the key is missing; in config.json {allowed[0]}")
        elif subject not in metadata and key == "rope.freq_base" and allowed[0].value != DEFAULT_ROPE_BASE:
            message = f"the key is missing, so llama.cpp takes {DEFAULT_ROPE_BASE}; in config.json {allowed[0]}"
            yield HYPERPARAMETER_CHANGED.at(subject, message, severity=_rope_severity(architecture))
    yield from _rope_scaling(metadata, name, architecture, config)
    yield from _parallel_residual(metadata, name, config)


def _same_as_float32(found: float, declared: Declared) -> bool:
    return found == declared.value or bool(found == float(np.float32(declared.value)))


def _rope_severity(architecture: Architecture) -> Severity:
    """Where the converter never writes these keys, no other conversion is to be had."""
    return Severity.ERROR if architecture.copies_rope else Severity.WARNING


def _other_architecture(name: str, architecture: Architecture, config: ModelConfig) -> Iterator[Finding]:
    """Some models run correctly as a related architecture, so this alone proves no fault."""
    usual = [other for other, known in ARCHITECTURES.items() if config.model_type in known.model_types]
    if usual and architecture.model_types and name not in usual:
        message = f"it is {name}, but a checkpoint whose model_type is {config.model_type} is converted to {usual[0]}"
        yield HYPERPARAMETER_CHANGED.at("general.architecture", message, severity=Severity.WARNING)


def _rope_scaling(metadata: Metadata, name: str, architecture: Architecture, config: ModelConfig) -> Iterator[Finding]:
    if "rope.scaling.type" in architecture.fixed_keys or not config.values:
        return
    subject = f"{name}.rope.scaling.type"
    expected = config.rope["rope_type"]
    found = metadata.text(subject)
    if found is None and f"{name}.rope.scale_linear" in metadata:  # the key's first spelling
        found = "linear"
    if found != expected and (expected in _SCALINGS_IN_KEYS or found in _SCALINGS_IN_KEYS):
        message = f"it is {quote(found) if found else 'absent'}, but config.json's rope_scaling is {quote(expected)}"
        yield HYPERPARAMETER_CHANGED.at(subject, message, severity=_rope_severity(architecture))


def _parallel_residual(metadata: Metadata, name: str, config: ModelConfig) -> Iterator[Finding]:
    subject = f"{name}.use_parallel_residual"
    found = metadata.boolean(subject)
    expected = config.values.get("use_parallel_residual")
    if found is not None and isinstance(expected, bool) and found != expected:
        yield HYPERPARAMETER_CHANGED.at(subject, f"it is {quote(found)}, but {quote(expected)} in config.json")
