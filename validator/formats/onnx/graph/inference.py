"""Types and shapes of all values, and the nodes that break their operator's definition.

onnx's whole-model checker and inference stop at the first complaint, need sorted nodes, and copy the graph twice.
Here each distinct case is worked out once, so a deep graph of like layers costs a dictionary look-up a node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from validator.formats.onnx.file.model import NO_ATTRIBUTES, Graph, Node, OnnxModel, Value, opset_versions
from validator.formats.onnx.file.native import pb, text
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.flaws import Flaw, Kind
from validator.formats.onnx.graph.node_shapes import TAKES_INTEGERS
from validator.formats.onnx.graph.node_types import NodeForm, Outcome
from validator.formats.onnx.graph.signatures import newest_opsets
from validator.formats.onnx.graph.value_types import TENSOR_NAMES, UNKNOWN, Inputs, ValueType, from_proto, type_name
from validator.formats.onnx.graph.walk import outermost, sorted_nodes
from validator.system.limits import MAX_NESTING, MAX_RANK
from validator.tensors import dtypes
from validator.tensors.lazy import Shape

# A function's body is followed for this many different sets of argument types; real models have one or two.
_MAX_INSTANCES = 4
_SUBGRAPH_NAMES = {"If": {"then_branch", "else_branch"}, "Loop": {"body"}, "Scan": {"body"}}


class Conflict(NamedTuple):
    value: Value
    declared: str
    actual: str


class Inference:
    """Get it with `model.derived(Inference)`. Shapes follow from the inputs and the weights, not from `value_info`."""

    def __init__(self, model: OnnxModel) -> None:
        self.types: dict[Value | None, ValueType] = {}
        self.flaws: dict[Node, Flaw] = {}
        self.unknown_ops: Counter[str] = Counter()
        """Operators of which we have no definition."""
        self.undeclared: dict[str, Node] = {}
        """Domains that a node uses and `opset_import` lacks."""
        self._model = model
        self._forms: dict[Hashable, NodeForm] = {}
        self._declared: dict[Value, str] = {}
        self._instances: dict[Graph, dict[Inputs, Outcome]] = {}
        self._call_stack: list[Graph] = []
        self._bodies = _nodes_by_body(model)
        self._type_constants()
        for graph in model.graphs:
            self._read_declarations(graph)
        self._infer(self._bodies.get(model.graph, ()), model.opsets)
        self.conflicts = list(self._conflicts())
        """Outputs of nodes that are declared to have another type than they do."""

    def type_of(self, value: Value | None) -> ValueType:
        return self.types.get(value, UNKNOWN)

    def _type_constants(self) -> None:
        shared_type = cache(_stored_type)
        for value in self._model.constants:
            assert value.tensor is not None
            self.types[value] = shared_type(value.tensor.dtype.code, value.tensor.shape)

    def _read_declarations(self, graph: Graph) -> None:
        proto = graph.proto
        if isinstance(proto, pb.FunctionProto):
            return
        for value, info in zip(graph.inputs, proto.input, strict=True):
            if value.tensor is not None:
                continue
            if graph.owner is None:
                self.types[value] = from_proto(info.type)
            else:  # a loop's values may change their shape from one turn to the next
                self.types[value] = ValueType(type_name(info.type))
        for info in (*proto.value_info, *proto.output):  # as in onnxruntime, the last one counts
            named = graph.values.get(text(info.name))
            if named and (name := type_name(info.type)):
                self._declared[named] = name

    def _conflicts(self) -> Iterator[Conflict]:
        for value, declared in self._declared.items():
            actual = self.type_of(value).name
            if value.producer and actual not in ("", declared):
                yield Conflict(value, declared, actual)

    def _infer(self, nodes: Iterable[Node], opsets: Mapping[str, int]) -> None:
        types = self.types
        for node in nodes:
            if node.op == "Constant" and _is_plain_constant(node):
                continue
            outputs, flaw = self._outcome(node, opsets)
            if flaw:
                self.flaws.setdefault(node, flaw)
            for value, found in zip(node.outputs, outputs, strict=False):
                if value is None:
                    continue
                if found.name:
                    types[value] = found
                else:
                    types[value] = ValueType(self._declared.get(value, ""))

    def _outcome(self, node: Node, opsets: Mapping[str, int]) -> Outcome:
        inputs = tuple([self.types.get(value, UNKNOWN) if value else None for value in node.inputs])
        if function := self._model.function_of(node):
            return self._call(function, inputs)
        version = opsets.get(node.domain)
        if version is None:
            self.undeclared.setdefault(node.domain, node)
            version = newest_opsets().get(node.domain, 1)
        if node.subgraphs or node.op in traits.CONTROL_FLOW:
            return self._control_flow(node, NodeForm(node, version).outcome(inputs), inputs)
        form = self._form(node, version)
        if form.is_unknown:
            self.unknown_ops[f"{node.domain}.{node.op}"] += 1
        if node.op in TAKES_INTEGERS:
            return form.outcome(inputs, _stored_integers(node.input(1)))
        return form.outcome(inputs)

    def _form(self, node: Node, version: int) -> NodeForm:
        key: Hashable = (node.op, node.domain, version, len(node.inputs), len(node.outputs))
        if node.attributes is not NO_ATTRIBUTES:
            key = (key, *[attribute.SerializeToString() for attribute in node.proto.attribute])
        if None in node.inputs or None in node.outputs:
            key = (key, *map(bool, node.inputs), *map(bool, node.outputs))
        form = self._forms.get(key)
        if form is None:
            form = self._forms[key] = NodeForm(node, version)
        return form

    def _control_flow(self, node: Node, by_signature: Outcome, inputs: Inputs) -> Outcome:
        """The outputs of If, Loop and Scan are those of their subgraphs, which have been inferred already."""
        if by_signature.flaw or node.domain or node.op not in traits.CONTROL_FLOW:
            return by_signature
        if missing := _SUBGRAPH_NAMES[node.op] - {graph.name for graph in node.subgraphs}:
            return by_signature._replace(flaw=_subgraph_missing(node, min(missing)))
        results = node.subgraphs[0].outputs
        if node.op == "Loop":  # its body gives the condition first
            results = results[1:]
        outputs = tuple(ValueType(self.type_of(value).name) for value in results)
        flaw = self._branch_flaw(node) if node.op == "If" else self._body_flaw(node, inputs)
        if flaw:
            return Outcome(outputs, flaw)
        return Outcome(tuple(map(_if_tensor, outputs)))

    def _branch_flaw(self, node: Node) -> Flaw | None:
        first, second, *_ = node.subgraphs
        if not len(first.outputs) == len(second.outputs) == len(node.outputs):
            counts = f"{len(first.outputs)} and {len(second.outputs)}"
            return Flaw(Kind.FORM, f"it has {len(node.outputs)} outputs, but its branches {counts}")
        for value, other in zip(first.outputs, second.outputs, strict=True):
            one, another = map(self.type_of, (value, other))
            if one.name and another.name not in ("", one.name):
                return Flaw(Kind.TYPES_DIFFER, f"its branches give {one.label} and {another.label} for {value.name}")
        return None

    def _body_flaw(self, node: Node, inputs: Inputs) -> Flaw | None:
        parameters = node.subgraphs[0].inputs
        if len(inputs) != len(parameters):
            return None
        for slot, (given, parameter) in enumerate(zip(inputs, parameters, strict=True)):
            taken = self.type_of(parameter).dtype
            if given and taken and given.dtype not in (None, taken):
                return Flaw(Kind.TYPES_DIFFER, f"its body takes {parameter.name} as {taken.name}", (slot,))
        return None

    def _call(self, function: Graph, inputs: Inputs) -> Outcome:
        if function in self._call_stack:
            return Outcome((), Flaw(Kind.RECURSION, f"the {function.name} calls itself"))
        arguments = tuple(ValueType((found or UNKNOWN).name) for found in inputs)
        instances = self._instances.setdefault(function, {})
        if arguments not in instances:
            if len(instances) >= _MAX_INSTANCES or len(self._call_stack) >= MAX_NESTING:
                return Outcome(())
            instances[arguments] = self._instantiate(function, arguments)
        return instances[arguments]

    def _instantiate(self, function: Graph, arguments: tuple[ValueType, ...]) -> Outcome:
        assert isinstance(function.proto, pb.FunctionProto)
        self.types.update(dict.fromkeys(function.inputs, UNKNOWN))
        self.types.update(zip(function.inputs, arguments, strict=False))
        self._call_stack.append(function)
        self._infer(self._bodies.get(function, ()), self._model.opsets | opset_versions(function.proto.opset_import))
        self._call_stack.pop()
        return Outcome(tuple(map(self.type_of, function.outputs)))


def _nodes_by_body(model: OnnxModel) -> dict[Graph, list[Node]]:
    """Return the sorted nodes of the main graph and of each function, those of their subgraphs included."""
    if not model.functions:
        return {model.graph: model.derived(sorted_nodes)}
    bodies: dict[Graph, list[Node]] = {}
    for node in model.derived(sorted_nodes):
        bodies.setdefault(outermost(node.graph), []).append(node)
    return bodies


def _stored_type(code: int, shape: Shape) -> ValueType:
    name = TENSOR_NAMES.get(code, "")
    if min(shape, default=0) < 0:
        return ValueType(name)
    return ValueType(name, shape)


def _is_plain_constant(node: Node) -> bool:
    return not node.domain and len(node.proto.attribute) == 1


def _if_tensor(found: ValueType) -> ValueType:
    """A sequence or an optional may be wrapped or unwrapped on its way out of a subgraph."""
    if found.dtype is None:
        return UNKNOWN
    return found


def _subgraph_missing(node: Node, name: str) -> Flaw | None:
    """Inside a function, a subgraph may be a reference to an attribute of the caller."""
    if isinstance(outermost(node.graph).proto, pb.FunctionProto):
        return None
    return Flaw(Kind.FORM, f"its {name} is no graph; only a node in a function may refer to another attribute")


def _stored_integers(value: Value | None) -> tuple[int, ...] | None:
    """Read a stored shape or list of axes, unless a caller may feed another in its place."""
    if value is None or value.is_input or value.tensor is None:
        return None
    tensor = value.tensor
    is_short_list = len(tensor.shape) == 1 and tensor.size <= MAX_RANK
    if is_short_list and tensor.dtype is dtypes.INT64 and tensor.readable:
        return tuple(tensor.array().tolist())
    return None
