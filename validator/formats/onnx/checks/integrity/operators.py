"""Nodes against their operators' definitions, and values against their declared types."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.graph.flaws import Flaw, Kind
from validator.formats.onnx.graph.inference import Conflict, Inference
from validator.formats.onnx.graph.signatures import newest_opsets, schema_of
from validator.formats.onnx.graph.value_types import ValueType
from validator.formats.onnx.schemes.site import MICROSOFT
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
    too_new = {domain for domain, newest in newest_opsets().items() if model.opsets.get(domain, 0) > newest}
    for domain in sorted(too_new):
        message = f"{_in_words(domain)} is at opset {model.opsets[domain]}, but onnx ends at {newest_opsets()[domain]}"
        yield rules.VERSION_UNKNOWN.at(_as_subject(domain), message)
    for domain, node in inference.undeclared.items():
        message = f"{node.label} belongs to {_in_words(domain)}, which opset_import lacks"
        yield rules.DOMAIN_NOT_IMPORTED.at(_as_subject(domain), message)
    runtime_only: dict[str, list[Node]] = {}
    for node, flaw in inference.flaws.items():
        if flaw.kind is Kind.RUNTIME_ONLY:
            runtime_only.setdefault(node.op, []).append(node)
        else:
            yield _flawed(node, flaw, inference, is_too_new=node.domain in too_new)
    for nodes in runtime_only.values():
        yield _not_standard(model, nodes, inference.flaws[nodes[0]])
    yield from map(_misdeclared, inference.conflicts)


def _in_words(domain: str) -> str:
    if not domain:
        return "the default domain"
    return f"the domain {domain}"


def _as_subject(domain: str) -> str:
    return domain or "ai.onnx"


def _flawed(node: Node, flaw: Flaw, inference: Inference, *, is_too_new: bool) -> Finding:
    inputs = []
    for value in filter(None, map(node.input, flaw.slots)):
        found = inference.type_of(value)
        inputs.append(f"{value.name} ({found.shape_label if flaw.kind is Kind.SHAPES else found.label})")
    message = f"{node.label}: {flaw.text}"
    if inputs:
        message = f"{node.label} reads {' and '.join(inputs)}: {flaw.text}"
    # A branch may be there for other shapes than those that the inputs declare.
    may_never_run = flaw.kind is Kind.SHAPES and node.graph.owner is not None
    if is_too_new or may_never_run:
        return _RULES[flaw.kind].at(node.label, message, severity=Severity.WARNING)
    return _RULES[flaw.kind].at(node.label, message)


def _not_standard(model: OnnxModel, nodes: list[Node], flaw: Flaw) -> Finding:
    op = nodes[0].op
    message = f"{flaw.text} ({len(nodes):,} of the nodes, the first {nodes[0].label})"
    if any(node.domain == MICROSOFT for node in model.nodes):
        hint = f"Nothing to do: the model's {MICROSOFT} operators need onnxruntime anyway."
        return rules.OPERATOR_NOT_STANDARD.at(op, message, hint, Severity.NOTE)
    for version in range(model.opsets.get("", 0) + 1, newest_opsets()[""] + 1):
        if schema_of(op, "", version):
            hint = f"If the model is for another runtime, export it at opset {version} or later, which has {op}."
            return rules.OPERATOR_NOT_STANDARD.at(op, message, hint)
    return rules.OPERATOR_NOT_STANDARD.at(op, message)


def _misdeclared(conflict: Conflict) -> Finding:
    value = conflict.value
    assert value.producer is not None
    message = (
        f"the {value.producer.op} node {value.producer.label} gives {value.name} as "
        f"{ValueType(conflict.actual).label}, but it is declared {ValueType(conflict.declared).label}"
    )
    # onnxruntime makes a Constant an initializer, and takes the type of those from their data.
    if value.tensor and not value.is_output:
        return rules.TYPE_MISMATCH.at(value.name, message, severity=Severity.WARNING)
    return rules.TYPE_MISMATCH.at(value.name, message)
