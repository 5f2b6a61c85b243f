"""A Relu or Clip of the source that is gone must be made up for by the range of a quantization."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from validator.formats.onnx.checks.invariants.scope import MAX_HOPS, REARRANGING, Scope, operands, role, scalar
from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding
from validator.rules.invariants import CLAMP_REMOVED
from validator.tensors.dtypes import FLOAT

_CLAMPS = ("Relu", "Clip")
# A clamp gives the same result before and after these.
_COMMUTING = REARRANGING | {"Cast", "Dropout", "MaxPool", "Pad", "Slice", "Resize"}
# Optimizers fold the first into the second, and split a Gemm into MatMul and Add.
_LINEAR = frozenset({"BatchNormalization", "Add", "Sub", "Mul", "Div", "Conv", "ConvTranspose", "Gemm", "MatMul"})
_SAME_READER = {"Gemm": "MatMul", "FusedGemm": "MatMul", "FusedMatMul": "MatMul", "FusedConv": "Conv"}
_OUTPUT = "the output"
_MAX_VISITS = 200


class _Unknown(Exception):
    """Why it cannot be told."""


class _Range(NamedTuple):
    low: float = -inf
    high: float = inf
    slack: float = 0.0
    """A range is shifted by up to a step to put zero on a code, and symmetric ones leave out the lowest code."""
    site: Site | None = None

    def within(self, low: float, high: float) -> bool:
        return self.low >= low - self.slack and self.high <= high + self.slack


def check(scope: Scope) -> Iterator[Finding]:
    source, model = scope.source, scope.model
    clamps = [node for node in source.nodes if node.op in _CLAMPS and not node.domain] if source else []
    if source is None or not clamps:
        return
    finder = _Finder(model)
    fewer = sum(node.op in _CLAMPS or "activation" in node.attributes for node in model.nodes) < len(clamps)
    static = any(site.writes and site.node.op != "DynamicQuantizeLinear" for site in scope.sites)
    for clamp in clamps:
        try:
            yield from _judge(scope, source, clamp, finder)
        except _Unknown as reason:
            if fewer and static:
                scope.skip(clamp.label, f"whether the model still clamps as the source's {clamp.op} does: {reason}")


class _Finder:
    """Finds a source value in the model by its name, or by that of its node, with what onnxruntime adds to them."""

    def __init__(self, model: OnnxModel) -> None:
        self._main = model.graph
        self._graphs = {graph.label: graph for graph in model.graphs}
        self._nodes: dict[Graph, dict[str, Node]] = {}

    def value(self, original: Value) -> Value | None:
        graph = self._graphs.get(original.graph.label, self._main)
        for suffix in ("", "_quantized", "quantized", "_QuantizeLinear_Input", "_QuantizeLinear_Output"):
            if (found := graph.values.get(original.name + suffix)) and found.is_defined:
                return found
        if graph not in self._nodes:
            self._nodes[graph] = {node.name: node for node in graph.nodes if node.name}
        name, nodes = original.producer.name if original.producer else "", self._nodes[graph]
        node = nodes.get(name) or (nodes.get(f"{name}_quant") if name else None)
        return node.output if node and len(node.outputs) == 1 else None


def _root(value: Value, through: frozenset[str] = _COMMUTING) -> Value:
    """Where the numbers were last computed."""
    for _ in range(MAX_HOPS):
        earlier = value.producer.input(0) if value.producer and role(value.producer) in through else None
        if earlier is None:
            break
        value = earlier
    return value


def _bounds(clamp: Node, constants: Constants) -> tuple[float, float]:
    if clamp.op == "Relu":
        return 0.0, inf
    low = scalar(constants, clamp.input(1)) if clamp.input(1) else clamp.number("min", -inf)
    high = scalar(constants, clamp.input(2)) if clamp.input(2) else clamp.number("max", inf)
    if low is None or high is None:
        raise _Unknown("its bounds are not constants")
    return (-inf if low <= -FLOAT.largest else low), (inf if high >= FLOAT.largest else high)


def _judge(scope: Scope, source: OnnxModel, clamp: Node, finder: _Finder) -> Iterator[Finding]:
    data, result = clamp.input(0), clamp.output
    if data is None or result is None or not (result.consumers or result.is_output):
        return
    original = _root(data, _COMMUTING.union(_CLAMPS))
    found = finder.value(result) or finder.value(data) or finder.value(original) or scope.results.get(original)
    maker = _root(found).producer if found else None
    if original.tensor or (maker and (maker.op in _CLAMPS or "activation" in maker.attributes)):
        return
    ops = {role(node) if node else "" for node in (maker, original.producer)}
    if found is None or (len(ops) > 1 and not ops <= _LINEAR):
        raise _Unknown("its place was not found")
    low, high = _bounds(clamp, source.derived(Constants))
    leaks = [(reader, span) for reader, span in _readers(_root(found), scope, low, high) if not span.within(low, high)]
    if not leaks:
        return
    # Other readers may take the value as it was before the clamp, or may be what the clamp was rewritten as.
    unclamped = {_kind(reader) for reader, _ in _readers(original, None, low, high)}
    clamped = {_kind(reader) for reader, _ in _readers(result, None, low, high)}
    for reader, span in leaks:
        if _kind(reader) in clamped - unclamped:
            kept = f"{span.site.data.name} spans {span.low:.4g} to {span.high:.4g}" if span.site else "nothing clamps"
            message = (
                f"the source's {clamp.op} {clamp.label} is gone, and {kept} on the way to "
                f"{reader.label if reader else _OUTPUT}; expected no more than {low:g} to {high:g}"
            )
            yield CLAMP_REMOVED.at(clamp.label, message)
            return
    if not {_kind(reader) for reader, _ in leaks} <= unclamped:
        raise _Unknown("other operators stand in its place")


def _kind(reader: Node | None) -> str:
    return _SAME_READER.get(role(reader), role(reader)) if reader else _OUTPUT


def _readers(start: Value, scope: Scope | None, low: float, high: float) -> Iterator[tuple[Node | None, _Range]]:
    """The nodes that compute with a value, or None for an output, on the ways that pass no Relu or Clip.

    Given a scope, each comes with the range that the quantizations on its way let through.
    """
    stack = [(start, _Range())]
    for _ in range(_MAX_VISITS):
        if not stack:
            return
        value, span = stack.pop()
        site = scope.written(value.producer) if scope and value.producer else None
        if scope and site and site.node.op != "DynamicQuantizeLinear":
            span = _narrowed(scope, span, site, low if low > -inf else high)
        if site and span.within(low, high):
            continue
        if value.is_output:
            yield None, span
        for reader in dict.fromkeys(value.consumers):
            if reader.op in _CLAMPS or reader.op in ("Shape", "Size") or value not in operands(reader):
                continue
            if role(reader) in _COMMUTING and reader.output:
                stack.append((reader.output, span))
            else:
                yield reader, span
    raise _Unknown("too many nodes read its result")


def _narrowed(scope: Scope, span: _Range, site: Site, bound: float) -> _Range:
    affine = scope.affine(site)
    if affine is None:
        raise _Unknown(f"{site.data.name} has no single constant range")
    low, high = affine.range
    slack = affine.step(bound) * (1 + 2**-10)  # with room for a float16 scale's rounding
    return _Range(max(span.low, low), min(span.high, high), max(span.slack, slack), site)
