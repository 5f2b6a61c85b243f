"""A float model beside its checkpoint is a fair question: was it converted faithfully?"""

from __future__ import annotations

from dataclasses import replace

from validator.job import Job, Model
from validator.report import StepResult
from validator.rules.fuzzy import QUANTIZATION_DID_NOT_RUN


def judge_float_conversion(fuzzy: StepResult, job: Job[Model, Model]) -> StepResult:
    """Fail a float model, of any precision, only if its name says that it is quantized."""
    if job.quantized.is_quantized:
        return fuzzy
    findings = [finding for finding in fuzzy.findings if finding.rule != QUANTIZATION_DID_NOT_RUN.id]
    if job.pair.named_quantized:
        message = "its name says that it is quantized, but all of its weights are floats"
        findings.append(QUANTIZATION_DID_NOT_RUN.at(job.quantized.path.name, message))
    return replace(fuzzy, findings=tuple(findings))
