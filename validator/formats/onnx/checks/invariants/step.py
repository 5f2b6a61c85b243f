"""Are the scales, zero points, axes, biases and ranges of an ONNX model valid?"""

from __future__ import annotations

from validator.formats.onnx.checks.invariants import axes as onnx_axes
from validator.formats.onnx.checks.invariants import bias as onnx_bias
from validator.formats.onnx.checks.invariants import clamps as onnx_clamps
from validator.formats.onnx.checks.invariants import floats as onnx_floats
from validator.formats.onnx.checks.invariants import layout as onnx_layout
from validator.formats.onnx.checks.invariants import pairs as onnx_pairs
from validator.formats.onnx.checks.invariants import ranges as onnx_ranges
from validator.formats.onnx.checks.invariants import scales as onnx_scales
from validator.formats.onnx.checks.invariants.scope import Scope
from validator.formats.onnx.file.model import OnnxModel
from validator.job import Job
from validator.report import StepResult
from validator.rules.invariants import INVARIANT_UNCHECKED

MAX_LISTED = 50
# The layout comes first: the others pass over the sites that it rejects.
_CHECKS = (onnx_layout, onnx_scales, onnx_pairs, onnx_axes, onnx_bias, onnx_floats, onnx_ranges, onnx_clamps)


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    model = job.quantized
    scope = Scope(model, job.source)
    functions = {graph.proto.name for graph in model.graphs[1:] if graph.owner is None}
    for node in model.nodes:
        if node.domain and node not in scope.by_node and node.is_quantized and node.op not in functions:
            scope.skip(node.label, f"{node.domain}.{node.op} is not an operator that this check knows")
    findings = [finding for module in _CHECKS for finding in module.check(scope)]
    findings += [INVARIANT_UNCHECKED.at(subject, reason) for subject, reason in scope.unchecked.items()]
    listed = list(scope.unchecked.items())[:MAX_LISTED]
    facts = {
        "quantized_node_count": len(scope.by_node),
        "unchecked": [{"subject": subject, "reason": reason} for subject, reason in listed],
        "unchecked_count": len(scope.unchecked),
    }
    reason = f"{len(scope.unchecked):,} of the nodes and tensors could not be checked" if listed else None
    return StepResult("invariants", tuple(findings), facts, reason, incomplete=bool(listed))
