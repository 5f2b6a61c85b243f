"""A Relu or Clip of the source that is gone must be made up for by the range of a quantization."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from validator.formats.onnx.checks.invariants.scope import Scope, scalar
from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.graph.walk import origin
from validator.formats.onnx.schemes import float_inputs, float_op
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding
from validator.rules.invariants import CLAMP_REMOVED
from validator.tensors.dtypes import FLOAT, FLOAT16

# Optimizers fold these into each other, and split a Gemm into MatMul and Add.
_FOLDABLE = traits.MATRIX_PRODUCTS | traits.CONVOLUTIONS | traits.SUMS | traits.SCALINGS | {"BatchNormalization"}
# What onnxruntime's quantizers add to the name of a value.
_VALUE_SUFFIXES = ("", "_quantized", "quantized", "_QuantizeLinear_Input", "_QuantizeLinear_Output")
_OUTPUT = "the output"
# Values that are followed from one clamp.
_MAX_VISITS = 200


class _CannotTell(Exception):
    """Why it cannot be told whether the model still clamps."""


class _Bounds(NamedTuple):
    low: float
    high: float


class _Range(NamedTuple):
    """What the quantizations on a path let through."""

    low: float = -inf
    high: float = inf
    slack: float = 0.0
    """A range is shifted by up to a step to put zero on a code, and symmetric ones leave out the lowest code."""
    site: Site | None = None
    """The last of them."""

    def within(self, bounds: _Bounds) -> bool:
        return self.low >= bounds.low - self.slack and self.high <= bounds.high + self.slack


class _Use(NamedTuple):
    """A node that computes with a value, or None for a graph output, and the range that arrives there."""

    reader: Node | None
    range: _Range

    @property
    def kind(self) -> str:
        if self.reader is None:
            return _OUTPUT
        op = float_op(self.reader)
        return traits.UNFUSED.get(op, op)


def check(scope: Scope) -> Iterator[Finding]:
    source = scope.source
    if source is None:
        return
    clamps = [node for node in source.nodes if node.op in traits.CLAMPS and not node.domain]
    if not clamps:
        return
    finder = _Finder(scope.model)
    some_may_be_folded = sum(map(_clamps, scope.model.nodes)) < len(clamps) and any(map(_has_fixed_range, scope.sites))
    for clamp in clamps:
        try:
            yield from _check_clamp(scope, clamp, source.derived(Constants), finder)
        except _CannotTell as reason:
            if some_may_be_folded:
                scope.skip(clamp.label, f"whether the model still clamps as the source's {clamp.op} does: {reason}")


def _clamps(node: Node) -> bool:
    return node.op in traits.CLAMPS or "activation" in node.attributes


def _has_fixed_range(site: Site) -> bool:
    return site.writes and site.node.op != "DynamicQuantizeLinear"


class _Finder:
    """Finds a source value in the model by its name, or by that of its node, with what onnxruntime adds to them."""

    def __init__(self, model: OnnxModel) -> None:
        self._main = model.graph
        self._graphs = {graph.label: graph for graph in model.graphs}
        self._nodes: dict[Graph, dict[str, Node]] = {}

    def find(self, original: Value) -> Value | None:
        graph = self._graphs.get(original.graph.label, self._main)
        for suffix in _VALUE_SUFFIXES:
            found = graph.values.get(original.name + suffix)
            if found and found.is_defined:
                return found
        if original.producer is None or not original.producer.name:
            return None
        return self._output_of(graph, original.producer.name)

    def _output_of(self, graph: Graph, name: str) -> Value | None:
        if graph not in self._nodes:
            self._nodes[graph] = {node.name: node for node in graph.nodes}
        nodes = self._nodes[graph]
        match nodes.get(name) or nodes.get(f"{name}_quant"):
            case Node(outputs=[output]):
                return output
        return None


def _check_clamp(scope: Scope, clamp: Node, constants: Constants, finder: _Finder) -> Iterator[Finding]:
    data = clamp.input(0)
    result = clamp.output
    if data is None or result is None or not _is_used(result):
        return
    unclamped = origin(data, traits.COMMUTE_WITH_CLAMP | traits.CLAMPS)
    if unclamped.tensor:
        return
    counterpart = _counterpart(scope, finder, (result, data, unclamped))
    if counterpart.producer and _clamps(counterpart.producer):
        return
    if not _are_computed_alike(unclamped, counterpart):
        raise _CannotTell("its place was not found")
    bounds = _bounds(clamp, constants)
    if leaks := _leaks(scope, counterpart, bounds):
        yield from _blame(clamp, bounds, leaks, _kinds_of_use(unclamped), _kinds_of_use(result))


def _is_used(value: Value) -> bool:
    return value.is_output or bool(value.consumers)


def _counterpart(scope: Scope, finder: _Finder, chain: tuple[Value, ...]) -> Value:
    """Find where the model computes the numbers that the source clamps. `chain` runs from the clamp back to there."""
    found = next(filter(None, map(finder.find, chain)), None) or scope.results.get(chain[-1])
    if found is None:
        raise _CannotTell("its place was not found")
    return origin(found, traits.COMMUTE_WITH_CLAMP)


def _are_computed_alike(first: Value, second: Value) -> bool:
    ops = {float_op(value.producer) if value.producer else "" for value in (first, second)}
    return len(ops) == 1 or ops <= _FOLDABLE


def _bounds(clamp: Node, constants: Constants) -> _Bounds:
    if clamp.op == "Relu":
        return _Bounds(0.0, inf)

    def bound(slot: int, attribute: str, absent: float) -> float:
        number: float | None = clamp.number(attribute, absent)
        if clamp.input(slot):
            number = scalar(constants, clamp.input(slot))
        if number is None:
            raise _CannotTell("its bounds are not constants")
        return absent if abs(number) >= FLOAT.largest else number

    return _Bounds(bound(1, "min", -inf), bound(2, "max", inf))


def _blame(clamp: Node, bounds: _Bounds, leaks: list[_Use], before: set[str], after: set[str]) -> Iterator[Finding]:
    """`before` and `after` are the kinds of node that read the source's value before and after the clamp.

    Other readers of the model may take the value as it was before the clamp, or be what the clamp was rewritten as.
    """
    for leak in leaks:
        if leak.kind in after - before:
            yield _removed(clamp, bounds, leak)
            return
    if any(leak.kind not in before for leak in leaks):
        raise _CannotTell("other operators stand in its place")


def _removed(clamp: Node, bounds: _Bounds, leak: _Use) -> Finding:
    passed = "nothing clamps"
    if leak.range.site:
        passed = f"{leak.range.site.data.name} spans {leak.range.low:.4g} to {leak.range.high:.4g}"
    reader = leak.reader.label if leak.reader else _OUTPUT
    message = (
        f"the source's {clamp.op} {clamp.label} is gone, and {passed} on the way to {reader}; "
        f"expected no more than {bounds.low:g} to {bounds.high:g}"
    )
    return CLAMP_REMOVED.at(clamp.label, message)


def _kinds_of_use(value: Value) -> set[str]:
    return {use.kind for use in _uses(value, lambda _, arriving: arriving)}


def _leaks(scope: Scope, start: Value, bounds: _Bounds) -> list[_Use]:
    """Return the uses of a value that numbers outside the bounds can reach."""

    def narrow(producer: Node, arriving: _Range) -> _Range | None:
        site = scope.written(producer)
        if site is None or not _has_fixed_range(site):
            return arriving
        narrowed = _narrowed(scope, arriving, site, bounds)
        return None if narrowed.within(bounds) else narrowed

    return [use for use in _uses(start, narrow) if not use.range.within(bounds)]


def _uses(start: Value, narrow: Callable[[Node, _Range], _Range | None]) -> Iterator[_Use]:
    """Yield the uses of a value on the paths that pass no Relu or Clip.

    `narrow` gives the range behind each node on the way, or None to follow that path no further.
    """
    pending = [(start, _Range())]
    for _ in range(_MAX_VISITS):
        if not pending:
            return
        value, arriving = pending.pop()
        passed = narrow(value.producer, arriving) if value.producer else arriving
        if passed is None:
            continue
        if value.is_output:
            yield _Use(None, passed)
        for reader in _unclamped_readers(value):
            if float_op(reader) in traits.COMMUTE_WITH_CLAMP and reader.output:
                pending.append((reader.output, passed))
            else:
                yield _Use(reader, passed)
    raise _CannotTell("too many nodes read its result")


def _unclamped_readers(value: Value) -> Iterator[Node]:
    for reader in dict.fromkeys(value.consumers):
        if reader.op not in traits.CLAMPS | traits.SHAPE_ONLY and value in float_inputs(reader):
            yield reader


def _narrowed(scope: Scope, arriving: _Range, site: Site, bounds: _Bounds) -> _Range:
    quantization = scope.per_tensor(site)
    if quantization is None:
        raise _CannotTell(f"{site.data.name} has no single constant range")
    low, high = quantization.range
    finite_bound = bounds.low if bounds.low > -inf else bounds.high
    slack = quantization.step(finite_bound) * (1 + 2 * FLOAT16.roundoff)  # the scale may have been a float16
    return _Range(max(arriving.low, low), min(arriving.high, high), max(arriving.slack, slack), site)
