"""Inputs and outputs beside the source's: names, order, types and shapes."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import text
from validator.formats.onnx.graph.value_types import Dim, ValueType, from_proto
from validator.report import Finding, Rule, Severity
from validator.rules import metadata as rules

Signature = dict[str, ValueType]


def compare_signatures(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    inputs, new_inputs = _inputs(source), _inputs(model)
    outputs, new_outputs = ({text(i.name): from_proto(i.type) for i in m.proto.graph.output} for m in (source, model))
    yield from _names("input", inputs, new_inputs)
    yield from _names("output", outputs, new_outputs)
    free = {dim for declared in inputs.values() for dim in declared.shape or () if isinstance(dim, str)}
    for kind, before, after in (("input", inputs, new_inputs), ("output", outputs, new_outputs)):
        for name in filter(after.__contains__, before):
            yield from _declaration(kind, name, before[name], after[name], free)
    listed = {value.name for value in model.graph.inputs}
    if dropped := [value.name for value in source.graph.inputs if value.tensor and value.name not in listed]:
        message = f"the source lists {len(dropped):,} more of its initializers as inputs, such as {dropped[0]}"
        yield rules.INITIALIZER_INPUTS_DROPPED.at(dropped[0], message)


def _inputs(model: OnnxModel) -> Signature:
    """Those that a caller has to feed."""
    pairs = zip(model.graph.inputs, model.proto.graph.input, strict=True)
    return {value.name: from_proto(info.type) for value, info in pairs if not (value.tensor or value.is_sparse)}


def _names(kind: str, before: Signature, after: Signature) -> Iterator[Finding]:
    new_names, renamed = list(after), set()
    for position, name in enumerate(before):
        if name in after:
            continue
        if position < len(new_names) and (new := new_names[position]) not in before:
            renamed.add(new)
            yield rules.IO_RENAMED.at(name, f"{kind} {position} is named {new}, but the source calls it {name}")
        else:
            yield rules.IO_REMOVED.at(name, f"the source's {kind} {name} is not an {kind} of the model")
    for position, name in enumerate(after):
        if name not in before and name not in renamed:
            harmless = kind == "output" and position >= len(before)
            message = f"{kind} {position}, {name}, is not an {kind} that the source has"
            yield rules.IO_ADDED.at(name, message, severity=Severity.WARNING if harmless else None)
    old_order, new_order = [name for name in before if name in after], [name for name in after if name in before]
    for old, new in zip(old_order, new_order, strict=True):
        if old != new:
            yield rules.IO_REORDERED.at(old, f"the {kind} {new} comes before {old}; in the source it comes after")
            break


def _declaration(kind: str, name: str, before: ValueType, after: ValueType, free: set[str]) -> Iterator[Finding]:
    if before.name and after.name and before.name != after.name:
        yield rules.IO_TYPE_CHANGED.at(name, f"the {kind} {name} is {after.label}, but {before.label} in the source")
    if before.shape == after.shape:
        return
    verdicts: list[tuple[Rule, Severity]]
    if before.shape is None:
        verdicts = [(rules.IO_SHAPE_REFINED, Severity.NOTE)]
    elif after.shape is None:
        verdicts = [(rules.IO_SHAPE_CHANGED, Severity.WARNING)]
    elif len(before.shape) != len(after.shape):
        verdicts = [(rules.IO_SHAPE_CHANGED, Severity.ERROR)]
    else:
        pairs = enumerate(zip(before.shape, after.shape, strict=True))
        verdicts = [_dimension(kind == "input", axis, old, new, free) for axis, (old, new) in pairs if old != new]
    rule, severity = min(verdicts, key=lambda verdict: list(Severity).index(verdict[1]))
    message = f"the {kind} {name} is {after.shape_label}, but {before.shape_label} in the source"
    yield rule.at(name, message, severity=severity)


def _dimension(is_input: bool, axis: int, old: Dim, new: Dim, free: set[str]) -> tuple[Rule, Severity]:
    """`free` names the axes that the source's caller chooses. An output's other names are only placeholders."""
    if isinstance(old, int):
        return rules.IO_SHAPE_CHANGED, Severity.ERROR if is_input or isinstance(new, int) else Severity.WARNING
    if isinstance(new, int) and (is_input or old in free):
        # Exporters give a pooled output's features the name of the input's sequence axis; inference puts that right.
        return rules.DYNAMIC_AXIS_FROZEN, Severity.ERROR if is_input or not axis else Severity.WARNING
    if is_input and old is not None:
        return rules.IO_SHAPE_CHANGED, Severity.WARNING
    return rules.IO_SHAPE_REFINED, Severity.NOTE
