"""Says in a sentence how a node of the quantized model differs from the source's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from validator.formats.onnx.equivalence.closeness import Mismatch
from validator.formats.onnx.equivalence.outcome import (
    Counterexample,
    InputChange,
    Misfit,
    OtherShape,
    Place,
    RemovedClamp,
    StaleRange,
)
from validator.formats.onnx.equivalence.terms import Term
from validator.formats.onnx.equivalence.view.forms import normalized
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.graph.walk import upstream
from validator.formats.onnx.schemes import float_op
from validator.report import first_few
from validator.tensors.tensor import Tensor

_LISTED_NODES = 4
_LISTED_VALUES = 8


def nodes_of(terms: Iterable[Term]) -> list[Node]:
    return list(dict.fromkeys(term.node for term in terms if term.node is not None))


def titled(node: Node) -> str:
    """Return a node's operator and name. The label of an unnamed node has the operator already."""
    if node.name:
        return f"{node.op} {node.name}"
    return node.label


def subject_of(place: Place) -> str:
    return place.output or place.found.label


def describe(place: Place) -> str:
    found = place.found
    expected = place.expected
    if place.output is not None or found.node is None:
        change = place.changed_inputs[0]
        return f"the output {place.output} is {_value(change.found)}; {_instead(change, 'in the source it is')}"
    ours = titled(found.node)
    theirs = "the source"
    if expected.node is not None and expected.node.label != found.node.label:
        theirs = f"the source's {titled(expected.node)}"
    if changed := changed_attributes(place):
        has = " and ".join(f"{name} {_setting(values[0])}" for name, values in changed.items())
        had = " and ".join(_setting(values[1]) for values in changed.values())
        return f"{ours} has {has}; {theirs} has {had}{_removed(place)}"
    if expected.node is None or _is_inserted(place):
        return f"{_value(expected)} goes through {_listed(place.found_region)}; the source uses it as it is"
    if found.op == expected.op and place.has_exchanged_inputs:
        return f"{ours} takes its inputs in another order than {theirs}"
    is_one_node = len(nodes_of(place.expected_region)) == 1 or len(place.changed_inputs) < len(found.operands)
    if found.op == expected.op and place.changed_inputs and (is_one_node or len(found.operands) == 1):
        change = place.changed_inputs[0]
        read = _value(change.found) + _route(found.node, change.found)
        if _value(change.found) == _value(change.expected):
            return f"{ours} reads {read}, which is computed otherwise than in the source"
        return f"{ours} reads {read}; {_instead(change, f'{theirs} reads')}"
    region = _listed(place.found_region, settings=_settings(found.node))
    return f"the model has {region} where the source has {_listed(place.expected_region)}"


def missing_clamp(removed: RemovedClamp, place: Place) -> str:
    passed = "nothing clamps"
    if removed.site and removed.range:
        passed = f"{removed.site.data.name} spans {removed.range.low:.4g} to {removed.range.high:.4g}"
    reader = f"the output {place.output}" if place.output else place.found.label
    return (
        f"the source's {removed.clamp.op} {removed.clamp.label} is gone, and {passed} on the way to {reader}; "
        f"expected no more than {removed.bounds.low:g} to {removed.bounds.high:g}"
    )


def stale_range(stale: StaleRange) -> str:
    found, expected = stale.found, stale.expected
    return (
        f"{_listed([stale.cause])} shifts or scales values that {titled(stale.site.node)} then holds between "
        f"{found.low:.4g} and {found.high:.4g}; expected about {expected.low:.4g} to {expected.high:.4g}, "
        f"going by the range of {stale.reference.data.name}"
    )


def _route(reader: Node, term: Term | None) -> str:
    """Name the casts and Q/DQ nodes through which a node gets a value. The wrong edge may be one of theirs."""
    for value in reader.inputs:
        route = [node for node in upstream(value, traits.PASS_THROUGH) if float_op(node) in traits.PASS_THROUGH]
        start = route[-1].input(0) if route else None
        if term is not None and start is not None and start.tensor is None and start.producer is term.node:
            return f" through {first_few([titled(node) for node in reversed(route)], _LISTED_NODES)}"
    return ""


def _removed(place: Place) -> str:
    for change in place.changed_inputs:
        if change.bypassed:
            return f", and first passes the input through {_listed(change.bypassed)}"
    return ""


def _settings(node: Node) -> str:
    """List a node's attributes. Those of a fused node stand for whole nodes and constants of the source."""
    if not node.attributes:
        return ""
    settings = [f"{name} {_setting(value)}" for name, value in sorted(node.attributes.items())]
    return f" ({first_few(settings, _LISTED_VALUES)})"


def _is_inserted(place: Place) -> bool:
    return any(place.expected in term.inputs for term in place.found_region)


def _instead(change: InputChange, lead: str) -> str:
    if change.bypassed:
        return f"the source first passes it through {_listed(change.bypassed)}"
    return f"{lead} {_value(change.expected)}"


def changed_attributes(place: Place) -> dict[str, tuple[Any, Any]]:
    """Return the attributes that differ, with both values: of the two nodes if they are alike, else of the terms."""
    found = place.found
    expected = place.expected
    changed = {}
    if found.node is not None and expected.node is not None and _have_same_attributes(found.node, expected.node):
        changed = _differing(_attributes(found.node, found), _attributes(expected.node, expected))
    if not changed and found.op == expected.op:
        changed = _differing(found.form.attributes, expected.form.attributes)
    return changed


def _have_same_attributes(found: Node, expected: Node) -> bool:
    return found.op == expected.op or (found.op.startswith("Q") and float_op(found) == expected.op)


def _attributes(node: Node, term: Term) -> Mapping[str, Any]:
    return normalized(float_op(node), "", term.form.opset, node.attributes)


def _differing(found: Mapping[str, Any], expected: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {name: (found.get(name), expected.get(name)) for name in sorted({*found, *expected})}
    return {name: pair for name, pair in pairs.items() if _setting(pair[0]) != _setting(pair[1])}


def _setting(value: Any) -> str:
    if value is None:
        return "unset"
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return f"[{first_few([_setting(entry) for entry in value], _LISTED_VALUES)}]"
    if isinstance(value, Tensor):
        is_short = value.readable and value.size <= _LISTED_VALUES
        return _setting(value.array().reshape(-1).tolist()) if is_short else value.header
    return str(value)


def _value(term: Term | None) -> str:
    if term is None:
        return "nothing"
    if term.node is not None and len(term.node.outputs) > 1 and (term.op == "If" or term.op == term.node.op):
        return f"output {term.form.attributes.get('output', term.slot)} of {titled(term.node)}"
    if term.node is not None:
        return f"the result of {titled(term.node)}"
    if term.literal is None:
        return f"the input {term.label}"
    shape = term.literal.type.shape
    try:
        if 0 < prod(shape) <= _LISTED_VALUES:
            values = term.literal.open().array().reshape(-1).tolist()
            return f"the constant {_setting(values if shape else values[0])}"
    except DECODE_ERRORS:
        pass
    return f"the constant {term.label} {list(shape)}"


def _listed(terms: Iterable[Term], settings: str = "") -> str:
    """Name the nodes of a region. The last ones matter most, so they come first."""
    *earlier, last = [titled(node) for node in nodes_of(terms)] or ["nothing"]
    return first_few([last + settings, *reversed(earlier)], _LISTED_NODES)


def demonstration(counterexample: Counterexample) -> str:
    match counterexample:
        case Misfit(node, reason):
            return f"On seeded inputs that the source takes, {titled(node) if node else 'it'} cannot run: {reason}"
        case OtherShape(found, expected):
            return f"On seeded inputs the result has the shape {list(found)}, and the source's {list(expected)}"
        case Mismatch(index, found, expected):
            element = f"element {list(index)}" if index else "the result"
            return f"On seeded inputs {element} is {found:.5g}, and the source's is {expected:.5g}"
