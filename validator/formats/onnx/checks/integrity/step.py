"""Is this a whole, well-formed ONNX model with all its data?"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from validator.formats.onnx.checks.integrity import data, declarations, operators, wiring
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.inference import Inference
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.report.facts.integrity import IntegrityFacts
from validator.rules.integrity import NODES_NOT_SORTED, VERSION_UNKNOWN

MAX_LISTED = 50


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    model = job.quantized
    findings = list(data.unreadable(model, "model"))
    defects = _defects(model)
    if job.source is not None:
        findings += data.unreadable(job.source, "source")
        defects = _excuse_inherited(defects, job.source)
    findings += data.layout(model)
    findings += defects
    facts = IntegrityFacts(
        size_bytes=model.size,
        node_count=len(model.nodes),
        tensor_count=len(model.tensors),
        ir_version=model.proto.ir_version,
        opset=model.opsets.get(""),
        unknown_operators=dict(model.derived(Inference).unknown_ops.most_common(MAX_LISTED)),
    )
    result = StepResult(StepName.INTEGRITY, tuple(findings), facts)
    if any(finding.rule == VERSION_UNKNOWN.id for finding in defects):
        return replace(result, reason="the model is newer than the installed onnx", incomplete=True)
    return result


def _defects(model: OnnxModel) -> list[Finding]:
    return [*wiring.check(model), *operators.check(model), *declarations.check(model)]


def _excuse_inherited(defects: list[Finding], source: OnnxModel) -> list[Finding]:
    """Make a warning of each defect that the source has too, since quantization did not cause it."""
    if not defects:
        return []
    in_source = set(map(_identity, _defects(source)))
    return [_as_inherited(finding) if _identity(finding) in in_source else finding for finding in defects]


def _identity(finding: Finding) -> Hashable:
    if finding.rule == NODES_NOT_SORTED.id:  # its subject is only the first of many
        return finding.rule, finding.severity
    return finding.rule, finding.severity, finding.subject


def _as_inherited(finding: Finding) -> Finding:
    if finding.severity is Severity.NOTE:
        return finding
    message = f"inherited from the source: {finding.message}"
    return replace(finding, severity=Severity.WARNING, message=message, hint=f"Fix the source first. {finding.hint}")
