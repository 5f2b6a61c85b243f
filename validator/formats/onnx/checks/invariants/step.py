"""Are the scales, zero points, axes, biases and ranges of an ONNX model valid?"""

from __future__ import annotations

from dataclasses import replace

from validator.formats.onnx.checks.invariants import (
    axes,
    bias,
    blanks,
    floats,
    half_norms,
    layout,
    masks,
    pairs,
    ranges,
    scales,
)
from validator.formats.onnx.checks.invariants.scope import Scope
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.walk import downstream
from validator.formats.onnx.schemes.dynamic import INTEGER_OPS
from validator.job import Job
from validator.report import StepName, StepResult
from validator.report.facts.invariants import InvariantsFacts, Unchecked
from validator.rules.invariants import INVARIANT_UNCHECKED
from validator.tensors.dtypes import FLOAT16

MAX_LISTED = 50
# The layout comes first: the others pass over the sites that it rejects.
_CHECKS = (layout, scales, pairs, axes, bias, floats, ranges, masks, blanks)


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    scope = Scope(job.quantized, job.source)
    _skip_unknown_operators(scope)
    _skip_sums_in_float16(scope)
    findings = [finding for module in _CHECKS for finding in module.check(scope)]
    if not (job.settings.run.enabled and job.source):  # the `outputs` step then measures the values
        findings += half_norms.check(scope)
    unchecked = [Unchecked(subject=subject, reason=reason) for subject, reason in scope.unchecked.items()]
    findings += [INVARIANT_UNCHECKED.at(entry.subject, entry.reason) for entry in unchecked]
    facts = InvariantsFacts(
        quantized_node_count=len(scope.by_node), unchecked=tuple(unchecked[:MAX_LISTED]), unchecked_count=len(unchecked)
    )
    result = StepResult(StepName.INVARIANTS, tuple(findings), facts)
    if not unchecked:
        return result
    return replace(result, reason=f"{len(unchecked):,} of the nodes and tensors could not be checked", incomplete=True)


def _skip_unknown_operators(scope: Scope) -> None:
    """A function is checked through its body, whatever its name."""
    for node in scope.model.nodes:
        if node in scope.by_node or not node.domain:
            continue
        if node.is_quantized and not scope.model.function_of(node):
            scope.skip(node.label, f"{node.domain}.{node.op} is not an operator that this check knows")


def _skip_sums_in_float16(scope: Scope) -> None:
    """A float16 converter does this to a dynamic quantization. Three products of 8-bit codes can overflow."""
    for node in scope.by_node:
        readers = downstream(node.output, traits.CASTS | traits.SUMS) if node.op in INTEGER_OPS else ()
        if any(reader.op == "Cast" and reader.integer("to", 0) == FLOAT16.code for reader in readers):
            scope.skip(node.label, "its integer sums are cast to float16 before they are scaled, and may overflow")
