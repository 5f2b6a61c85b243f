"""Is this a whole, well-formed ONNX model with all its data?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from validator.formats.onnx.checks.integrity import data as onnx_data
from validator.formats.onnx.checks.integrity import declarations as onnx_declarations
from validator.formats.onnx.checks.integrity import operators as onnx_operators
from validator.formats.onnx.checks.integrity import wiring as onnx_wiring
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.inference import Inference
from validator.job import Job
from validator.report import Finding, Severity, StepResult
from validator.rules.integrity import NODES_NOT_SORTED, VERSION_UNKNOWN

MAX_LISTED = 50


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    model, source = job.quantized, job.source
    defects = list(_defects(model))
    if defects and source:
        known = set(map(_identity, _defects(source)))
        defects = [_inherited(finding) if _identity(finding) in known else finding for finding in defects]
    findings = (
        *onnx_data.unreadable(model, "model"),
        *(onnx_data.unreadable(source, "source") if source else ()),
        *onnx_data.layout(model),
        *defects,
    )
    facts = {
        "node_count": len(model.nodes),
        "tensor_count": len(model.tensors),
        "ir_version": model.proto.ir_version,
        "opset": model.opsets.get(""),
        "unknown_operators": dict(model.derived(Inference).unknown_ops.most_common(MAX_LISTED)),
    }
    if any(finding.rule == VERSION_UNKNOWN.id for finding in defects):
        return StepResult("integrity", findings, facts, "the model is newer than the installed onnx", incomplete=True)
    return StepResult("integrity", findings, facts)


def _defects(model: OnnxModel) -> Iterator[Finding]:
    yield from onnx_wiring.check(model)
    yield from onnx_operators.check(model)
    yield from onnx_declarations.check(model)


def _identity(finding: Finding) -> tuple[str, str, Severity]:
    return finding.rule, "" if finding.rule == NODES_NOT_SORTED.id else finding.subject, finding.severity


def _inherited(finding: Finding) -> Finding:
    message = f"inherited from the source: {finding.message}"
    return replace(finding, severity=Severity.WARNING, message=message, hint=f"Mend the source first. {finding.hint}")
