"""Nodes against their operators' definitions, and values against their declared types."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.flaws import Flaw, Kind
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.signatures import newest_opsets
from validator.formats.onnx.graph.value_types import ValueType
from validator.report import Finding, Severity
from validator.rules import integrity as rules

_RULES = {
    Kind.OPERATOR: rules.OPERATOR_NOT_IN_OPSET,
    Kind.FORM: rules.NODE_INVALID,
    Kind.TYPE_LACKING: rules.TYPE_NOT_IN_OPSET,
    Kind.TYPES_DIFFER: rules.TYPE_MISMATCH,
    Kind.SHAPES: rules.SHAPE_MISMATCH,
    Kind.RECURSION: rules.GRAPH_CYCLE,
}


def check(model: OnnxModel) -> Iterator[Finding]:
    inference = model.derived(Inference)
    too_new = {domain for domain, last in newest_opsets().items() if model.opsets.get(domain, 0) > last}
    for domain in sorted(too_new):
        message = f"{_named(domain)} is at opset {model.opsets[domain]}, but onnx ends at {newest_opsets()[domain]}"
        yield rules.VERSION_UNKNOWN.at(domain or "ai.onnx", message)
    for domain, node in inference.undeclared.items():
        message = f"{node.label} belongs to {_named(domain)}, which opset_import lacks"
        yield rules.DOMAIN_NOT_IMPORTED.at(domain or "ai.onnx", message)

    nonstandard: dict[str, list[Node]] = {}
    for node, flaw in inference.flaws.items():
        if flaw.kind is Kind.RUNTIME_ONLY:
            nonstandard.setdefault(node.op, []).append(node)
        else:
            # A branch may be there for other shapes than those that the inputs declare.
            doubtful = node.domain in too_new or (flaw.kind is Kind.SHAPES and node.graph.owner is not None)
            severity = Severity.WARNING if doubtful else None
            yield _RULES[flaw.kind].at(node.label, _described(node, flaw, inference), severity=severity)
    for op, nodes in nonstandard.items():
        message = f"{inference.flaws[nodes[0]].text} ({len(nodes):,} of the nodes, the first {nodes[0].label})"
        yield rules.OPERATOR_NOT_STANDARD.at(op, message)

    for value, declared, actual in inference.conflicts:
        assert value.producer is not None
        made = f"the {value.producer.op} node {value.producer.label} gives {value.name} as {ValueType(actual).label}"
        # onnxruntime makes a Constant an initializer, and takes the type of those from their data.
        severity = Severity.WARNING if value.tensor and not value.is_output else None
        yield rules.TYPE_MISMATCH.at(
            value.name, f"{made}, but it is declared {ValueType(declared).label}", None, severity
        )


def _named(domain: str) -> str:
    return f"the domain {domain}" if domain else "the default domain"


def _described(node: Node, flaw: Flaw, inference: Inference) -> str:
    def described(value: Value) -> str:
        found = inference.type_of(value)
        return f"{value.name} ({found.shape_label if flaw.kind is Kind.SHAPES else found.label})"

    reads = " and ".join(described(value) for slot in flaw.slots if (value := node.input(slot)))
    return f"{node.label} reads {reads}: {flaw.text}" if reads else f"{node.label}: {flaw.text}"
