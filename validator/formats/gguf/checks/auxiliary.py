"""Side files beside a GGUF model, which carries its own tokenizer and config."""

from __future__ import annotations

from dataclasses import replace

from validator.formats.gguf.file.reader import GgufModel
from validator.job import Job
from validator.report import Finding, Severity, StepResult
from validator.rules.auxiliary import SIDE_FILE_MISSING
from validator.steps.auxiliary import step as auxiliary


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    result = auxiliary.run(job)
    if job.settings.source_model_dir or job.settings.quantized_model_dir:
        return result
    return replace(result, findings=tuple(map(_missing_as_warning, result.findings)))


def _missing_as_warning(finding: Finding) -> Finding:
    """llama.cpp's converter writes into the checkpoint's folder, whose other files the model does not need."""
    if finding.rule == SIDE_FILE_MISSING.id:
        return replace(finding, severity=Severity.WARNING)
    return finding
