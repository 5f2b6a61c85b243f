"""The quantized model against its source, by what always fails and by the user's own bounds."""

from __future__ import annotations

from dataclasses import replace

from validator.formats.onnx.checks.outputs import wording
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.runtime import locate
from validator.formats.onnx.runtime.bench import Bench
from validator.formats.onnx.runtime.lengths import Dependence
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.runners.metrics import Difference, Differences, ShapeMismatch
from validator.settings import RunSettings
from validator.steps.outputs.bounds import exceeded_bounds, has_bounds
from validator.steps.outputs.outcome import Outcome


def check_bounds(bench: Bench, differences: Differences, settings: RunSettings) -> Outcome:
    """Give a finding for each output that fails. The first error also says where the models diverge."""
    findings = list(filter(None, (_check_output(bench, name, differences[name], settings) for name in bench.outputs)))
    for index, found in enumerate(findings):
        difference = differences[found.subject]
        if bench.source and found.severity is Severity.ERROR and difference.shape is not None:
            symptom = locate.Symptom(found.subject, difference)
            node = locate.layer_in_source(bench, symptom, bench.draft(bench.source), keep_rounding=True)
            findings[index] = replace(found, message=found.message + wording.first_divergence(node))
            break
    return Outcome.of(findings)


def _check_output(bench: Bench, name: str, difference: Difference, settings: RunSettings) -> Finding | None:
    if difference.shape is None:
        return rules.OUTPUT_SHAPE_CHANGED.at(name, "the quantized model has no such output")
    if difference.not_finite:
        message = f"{difference.not_finite:,} values are NaN or infinite, but not in the source"
        return rules.OUTPUT_NOT_FINITE.at(name, message)
    if difference.shape_mismatch:
        return _changed_shape(bench, name, difference.shape_mismatch, settings)
    if exceeded := list(exceeded_bounds(difference, settings)):
        return rules.OUTPUT_OUT_OF_BOUNDS.at(name, "; ".join(exceeded))
    return None


def _changed_shape(bench: Bench, name: str, shapes: ShapeMismatch, settings: RunSettings) -> Finding:
    message = f"its shape is {list(shapes.found)}, but the source's is {list(shapes.expected)}"
    may_differ = len(shapes.expected) == len(shapes.found) and not has_bounds(settings)
    if may_differ and (node := _data_dependent_node(bench, name)):
        message += f", as {node.label} ({node.op}) sets it from computed values; such samples were not compared"
        hint = "Compare the results in a way that suits the task, or cut both models before that node."
        return rules.OUTPUT_SHAPE_CHANGED.at(name, message, hint, Severity.WARNING)
    return rules.OUTPUT_SHAPE_CHANGED.at(name, message)


def _data_dependent_node(bench: Bench, output: str) -> Node | None:
    """Find the node through which sound rounding can change the shape of an output."""
    model = bench.interface
    dependence = Dependence(model, {pin.nodes[model] for pin in bench.pins})
    return dependence.reshaped_by.get(model.graph.values[output])
