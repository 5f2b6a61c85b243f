"""A model with each call of a function replaced by the function's body, as onnxruntime's tools leave it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value, opset_versions
from validator.formats.onnx.file.native import pb, text
from validator.formats.onnx.file.reader import PLAIN_ATTRIBUTES, numbers_as_tensor
from validator.system.limits import MAX_NESTING
from validator.tensors.tensor import Tensor

Bindings = MutableMapping[Value | None, Value | None]
"""What each value of the original stands for in the copy. None is an optional input that the caller left out."""


class _Context(NamedTuple):
    """Where a graph or a function's body is copied to, and for which call."""

    into: Graph
    bindings: Bindings
    prefix: str
    """Put before names, to tell the copies of one body apart."""
    attributes: Mapping[str, Any]
    """Those of the call."""

    def bound(self, values: Iterable[Value | None]) -> list[Value | None]:
        return [self.bindings.get(value, value) for value in values]


class _TooLarge(Exception):
    """Functions call themselves, or each other so often that the result would be past the limit."""


class _CopiedNode(Node):
    __slots__ = ("original",)

    def __init__(self, op: str, domain: str, original: Node, context: _Context) -> None:
        super().__init__(op, domain, context.prefix + original.label, context.into, len(context.into.nodes))
        self.original = original

    @property
    def proto(self) -> pb.NodeProto:
        return self.original.proto


def calls(model: OnnxModel) -> Counter[tuple[str, str]]:
    """Count the calls of each function, by domain and name."""
    if not model.functions:
        return Counter()
    return Counter((node.domain, node.op) for node in model.nodes if model.function_of(node))


def inlined(model: OnnxModel, max_nodes: int) -> OnnxModel:
    """Return a copy without calls; or the model itself if it has none, or if the copy would be too large.

    The copy shares the model's constant values, so that a weight is the same object in both. Their `consumers` are
    therefore the original nodes.
    """
    if not calls(model):
        return model
    try:
        return _Inliner(model, max_nodes).copy
    except _TooLarge:
        return model


class _Inliner:
    def __init__(self, model: OnnxModel, max_nodes: int) -> None:
        self._model = model
        self._nodes_left = max_nodes
        self._depth = 0
        self._own_graphs: set[Graph] = set()
        """Those of the copy. A value of any other graph is shared with the original, and is left as it is."""
        self.copy = OnnxModel(model.proto, model.path, model.file, model.external)
        for function in model.proto.functions:
            self.copy.opsets = {**opset_versions(function.opset_import), **self.copy.opsets}
        self.copy.tensors = model.tensors
        self.copy.constants = list(model.constants)
        self._copy_graph(model.graph, _Context(self.copy.graph, {}, prefix="", attributes={}))

    def _copy_graph(self, graph: Graph, context: _Context) -> None:
        into = context.into
        self.copy.graphs.append(into)
        self._own_graphs.add(into)
        self._define(graph.inputs, context)
        into.inputs = list(filter(None, context.bound(graph.inputs)))
        self._copy_nodes(graph, context)
        into.outputs = list(filter(None, context.bound(graph.outputs)))

    @staticmethod
    def _define(values: Iterable[Value | None], context: _Context) -> None:
        for value in filter(None, values):
            if value.tensor is None:
                copy = context.bindings[value] = Value(context.prefix + value.name, context.into)
                copy.is_input = value.is_input
                copy.is_output = value.is_output and not isinstance(value.graph.proto, pb.FunctionProto)

    def _copy_nodes(self, graph: Graph, context: _Context) -> None:
        self._nodes_left -= 1 + len(graph.nodes)
        if self._nodes_left < 0 or self._depth > MAX_NESTING:
            raise _TooLarge
        self._depth += 1
        for node in graph.nodes:
            self._define(node.outputs, context)
        for node in graph.nodes:
            if function := self._model.function_of(node):
                self._expand_call(node, function, context)
            elif node.op == "Constant":
                self._copy_constant(node, context)
            else:
                self._copy_node(node, context)
        self._depth -= 1

    def _copy_node(self, node: Node, context: _Context) -> None:
        copy = _CopiedNode(node.op, node.domain, node, context)
        copy.attributes = _resolved_attributes(node, context.attributes)
        for subgraph in node.subgraphs:
            into = Graph(subgraph.proto, subgraph.name, copy)
            copy.subgraphs += (into,)
            self._copy_graph(subgraph, context._replace(into=into))
        self._connect(copy, context.bound(node.inputs), context.bound(node.outputs))

    def _copy_constant(self, node: Node, context: _Context) -> None:
        """A Constant's output is shared with the original, unless the caller gives its tensor."""
        value = next(iter(context.bound(node.outputs)), None)
        for name, given in _resolved_attributes(node, context.attributes).items():
            if value is not None and value.tensor is None:
                value.tensor = given if isinstance(given, Tensor) else numbers_as_tensor(value, name, given)
                if value.tensor is not None:
                    self.copy.constants.append(value)

    def _expand_call(self, call: Node, function: Graph, outer: _Context) -> None:
        arguments: Bindings = dict.fromkeys(function.inputs)
        arguments.update(zip(function.inputs, outer.bound(call.inputs), strict=False))
        attributes = {**_default_attributes(function), **_resolved_attributes(call, outer.attributes)}
        inner = _Context(outer.into, arguments, f"{outer.prefix}{call.label}/", attributes)
        self._copy_nodes(function, inner)
        for result, output in zip(inner.bound(function.outputs), outer.bound(call.outputs), strict=False):
            self._connect(_CopiedNode("Identity", "", call, outer), [result], [output])

    def _connect(self, node: Node, inputs: list[Value | None], outputs: list[Value | None]) -> None:
        node.inputs = tuple(inputs)
        node.outputs = tuple(outputs)
        for value in filter(None, inputs):
            if value.graph in self._own_graphs:
                value.consumers.append(node)
        for value in filter(None, outputs):
            if value.graph in self._own_graphs:
                value.producer = node
        node.graph.nodes.append(node)
        self.copy.nodes.append(node)


def _resolved_attributes(node: Node, given: Mapping[str, Any]) -> Mapping[str, Any]:
    attributes = dict(node.attributes)
    for proto in node.proto.attribute:
        if text(proto.ref_attr_name) in given:
            attributes[text(proto.name)] = given[text(proto.ref_attr_name)]
    return attributes


def _default_attributes(function: Graph) -> dict[str, Any]:
    assert isinstance(function.proto, pb.FunctionProto)
    defaults = function.proto.attribute_proto
    return {
        text(proto.name): PLAIN_ATTRIBUTES[proto.type](proto) for proto in defaults if proto.type in PLAIN_ATTRIBUTES
    }
