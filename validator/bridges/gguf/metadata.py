"""Step 3 for a GGUF model and its checkpoint: keys against config.json, the head, and the tokenizer."""

from __future__ import annotations

from collections.abc import Iterator

from validator.architectures.config import ModelConfig
from validator.architectures.llama_cpp.catalogue import CONFIRMED, converted_to
from validator.bridges.gguf.heads import lost_layers
from validator.bridges.gguf.keys import compare_keys
from validator.bridges.gguf.tokenizer import compare_tokenizer
from validator.formats.gguf.file.reader import GgufModel
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.steps.metadata import metadata_result
from validator.steps.side_files.folder import SideFiles


def run(job: Job[GgufModel, Checkpoint]) -> StepResult:
    metadata = job.quantized.metadata
    if metadata is None:
        return StepResult.blocked(StepName.METADATA, job.quantized.gap or "the model's keys cannot be read")
    checkpoint = job.reference
    config = ModelConfig(checkpoint.config)
    name = metadata.architecture or ""
    is_known = name in CONFIRMED
    files = SideFiles(job.settings.source_model_dir or checkpoint.folder, checkpoint.workspace)
    findings = list(_other_architecture(name, config)) if is_known else []
    if checkpoint.config:
        findings += compare_keys(job.quantized, checkpoint, files, is_followed=is_known)
    if job.quantized.gap is None:
        findings += lost_layers(job.quantized.tensors, checkpoint.tensors, files)

    tokenizer_findings, undone = compare_tokenizer(metadata, files, config)
    if not checkpoint.config:
        undone = "the checkpoint has no config.json, so the hyperparameters were not compared"
    return metadata_result(job.pair, [*findings, *tokenizer_findings], undone)


def _other_architecture(name: str, config: ModelConfig) -> Iterator[Finding]:
    """Some models run correctly as a related architecture, so this alone proves no fault."""
    usual = converted_to(config)
    if usual and name not in usual:
        message = f"it is {name}, but a checkpoint whose model_type is {config.model_type} is converted to {usual[0]}"
        yield HYPERPARAMETER_CHANGED.at("general.architecture", message, severity=Severity.WARNING)
