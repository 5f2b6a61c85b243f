"""Inputs and outputs beside the source's: names, order, types and shapes."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import text
from validator.formats.onnx.graph.value_types import Dim, ValueType, from_proto
from validator.report import Finding, Rule, Severity
from validator.rules import metadata as rules

Declarations = dict[str, ValueType]
"""By name, in the graph's order."""


class Side(StrEnum):
    INPUT = "input"
    OUTPUT = "output"


class _ShapeChange(NamedTuple):
    rule: Rule
    severity: Severity


_REFINED = _ShapeChange(rules.IO_SHAPE_REFINED, Severity.NOTE)
_LOOSENED = _ShapeChange(rules.IO_SHAPE_CHANGED, Severity.WARNING)
_CHANGED = _ShapeChange(rules.IO_SHAPE_CHANGED, Severity.ERROR)
_FROZEN = _ShapeChange(rules.DYNAMIC_AXIS_FROZEN, Severity.ERROR)
_PERHAPS_FROZEN = _ShapeChange(rules.DYNAMIC_AXIS_FROZEN, Severity.WARNING)


def compare_signatures(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    before = {Side.INPUT: _inputs(source), Side.OUTPUT: _outputs(source)}
    after = {Side.INPUT: _inputs(model), Side.OUTPUT: _outputs(model)}
    for side in Side:
        yield from _missing_and_added(side, before[side], after[side])
        yield from _reordered(side, before[side], after[side])
    free_axes = _named_axes(before[Side.INPUT])
    for side in Side:
        for name, declared in before[side].items():
            if name in after[side]:
                yield from _declaration(side, name, declared, after[side][name], free_axes)
    yield from _initializer_inputs(source, model)


def _inputs(model: OnnxModel) -> Declarations:
    """Return those that a caller has to feed."""
    pairs = zip(model.graph.inputs, model.proto.graph.input, strict=True)
    return {value.name: from_proto(info.type) for value, info in pairs if not (value.tensor or value.is_sparse)}


def _outputs(model: OnnxModel) -> Declarations:
    return {text(info.name): from_proto(info.type) for info in model.proto.graph.output}


def _named_axes(declarations: Declarations) -> set[str]:
    return {dim for declared in declarations.values() for dim in declared.shape or () if isinstance(dim, str)}


def _missing_and_added(side: Side, before: Declarations, after: Declarations) -> Iterator[Finding]:
    """A new name in the position of a missing one is taken for a renaming."""
    added = {position: name for position, name in enumerate(after) if name not in before}
    for position, name in enumerate(before):
        if name in after:
            continue
        if position in added:
            message = f"{side} {position} is named {added.pop(position)}, but the source calls it {name}"
            yield rules.IO_RENAMED.at(name, message)
        else:
            yield rules.IO_REMOVED.at(name, f"the source's {side} {name} is not an {side} of the model")
    for position, name in added.items():
        message = f"{side} {position}, {name}, is not an {side} that the source has"
        if side is Side.OUTPUT and position >= len(before):  # callers that go by position do not notice it
            yield rules.IO_ADDED.at(name, message, severity=Severity.WARNING)
        else:
            yield rules.IO_ADDED.at(name, message)


def _reordered(side: Side, before: Declarations, after: Declarations) -> Iterator[Finding]:
    old_order = [name for name in before if name in after]
    new_order = [name for name in after if name in before]
    for old, new in zip(old_order, new_order, strict=True):
        if old != new:
            yield rules.IO_REORDERED.at(old, f"the {side} {new} comes before {old}; in the source it comes after")
            return


def _declaration(side: Side, name: str, before: ValueType, after: ValueType, free_axes: set[str]) -> Iterator[Finding]:
    if before.name and after.name not in ("", before.name):
        yield rules.IO_TYPE_CHANGED.at(name, f"the {side} {name} is {after.label}, but {before.label} in the source")
    if before.shape != after.shape:
        change = _shape_change(side, before.shape, after.shape, free_axes)
        message = f"the {side} {name} is {after.shape_label}, but {before.shape_label} in the source"
        yield change.rule.at(name, message, severity=change.severity)


def _shape_change(
    side: Side, before: tuple[Dim, ...] | None, after: tuple[Dim, ...] | None, free_axes: set[str]
) -> _ShapeChange:
    """Return the most serious of the changes."""
    if before is None:
        return _REFINED
    if after is None:
        return _LOOSENED
    if len(before) != len(after):
        return _CHANGED
    changes = []
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        if old == new:
            continue
        if side is Side.INPUT:
            changes.append(_input_axis_change(old, new))
        else:
            changes.append(_output_axis_change(axis, old, new, free_axes))
    return min(changes, key=lambda change: list(Severity).index(change.severity))


def _input_axis_change(old: Dim, new: Dim) -> _ShapeChange:
    match old, new:
        case int(), _:
            return _CHANGED
        case _, int():
            return _FROZEN
        case str(), _:
            return _LOOSENED
    return _REFINED


def _output_axis_change(axis: int, old: Dim, new: Dim, free_axes: set[str]) -> _ShapeChange:
    """`free_axes` are those that the source's caller chooses. An output's other names are only placeholders."""
    match old, new:
        case int(), int():
            return _CHANGED
        case int(), _:
            return _LOOSENED
        case str(), int() if old in free_axes:
            # Exporters give a pooled output's features the name of the input's sequence axis. Inference corrects that.
            return _FROZEN if axis == 0 else _PERHAPS_FROZEN
    return _REFINED


def _initializer_inputs(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    listed = {value.name for value in model.graph.inputs}
    dropped = [value.name for value in source.graph.inputs if value.tensor and value.name not in listed]
    if dropped:
        message = f"the source lists {len(dropped):,} more of its initializers as inputs, such as {dropped[0]}"
        yield rules.INITIALIZER_INPUTS_DROPPED.at(dropped[0], message, related=dropped)
