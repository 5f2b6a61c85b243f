"""Types and shapes of all values, and the nodes that break their operator's definition.

onnx's whole-model checker and inference stop at the first complaint, need sorted nodes, and copy the graph twice.
Here each distinct case is worked out once, so a deep graph of like layers costs a dictionary look-up a node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.file.native import pb, text
from validator.formats.onnx.graph.node_types import TAKES_INTEGERS, Flaw, Form, Inputs, Kind, Outcome
from validator.formats.onnx.graph.signatures import newest_opsets
from validator.formats.onnx.graph.value_types import TENSOR_NAMES, UNKNOWN, ValueType, from_proto, type_name
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.system.limits import MAX_NESTING, MAX_RANK
from validator.tensors import dtypes

# A function's body is followed for this many different sets of argument types; real models have one or two.
_MAX_INSTANCES = 4


class Conflict(NamedTuple):
    value: Value
    declared: str
    actual: str


def root_of(graph: Graph) -> Graph:
    while graph.owner:
        graph = graph.owner.graph
    return graph


class Inference:
    """Get it with `model.derived(Inference)`. Shapes follow from the inputs and the weights, not from `value_info`."""

    def __init__(self, model: OnnxModel) -> None:
        self.types: dict[Value | None, ValueType] = {}
        self.flaws: dict[Node, Flaw] = {}
        self.conflicts: list[Conflict] = []
        """Outputs of nodes that are declared to have another type than they do."""
        self.unknown_ops: Counter[str] = Counter()
        """Operators of which we have no definition."""
        self.undeclared: dict[str, Node] = {}
        """Domains that a node uses and `opset_import` lacks."""
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._declared: dict[Value, str] = {}
        self._functions: dict[tuple[str, str, str], Graph] = {}
        self._instances: dict[Graph, dict[Inputs, Outcome]] = {}
        self._calling: list[Graph] = []
        self._opsets = model.opsets
        self._seed(model)
        self._bodies: dict[Graph, list[Node]] = {model.graph: model.derived(sorted_nodes)}
        if self._functions:
            self._bodies = {}
            for node in model.derived(sorted_nodes):
                self._bodies.setdefault(root_of(node.graph), []).append(node)
        self._walk(self._bodies.get(model.graph, ()), model.opsets)
        for value, declared in self._declared.items():
            if value.producer and (actual := self.type_of(value).name) and actual != declared:
                self.conflicts.append(Conflict(value, declared, actual))

    def type_of(self, value: Value | None) -> ValueType:
        return self.types.get(value, UNKNOWN)

    def _seed(self, model: OnnxModel) -> None:
        headers: dict[tuple[int, tuple[int, ...]], ValueType] = {}
        for value in model.constants:
            assert value.tensor is not None
            code, shape = header = value.tensor.dtype.code, value.tensor.shape
            if header not in headers:
                headers[header] = ValueType(TENSOR_NAMES.get(code, ""), shape if min(shape, default=0) >= 0 else None)
            self.types[value] = headers[header]
        for graph in model.graphs:
            proto = graph.proto
            if isinstance(proto, pb.FunctionProto):
                domain = "" if proto.domain == "ai.onnx" else text(proto.domain)
                self._functions[domain, text(proto.name), text(proto.overload)] = graph
                continue
            for value, info in zip(graph.inputs, proto.input, strict=True):
                if value.tensor is None:  # a loop's values may change their shape from one turn to the next
                    self.types[value] = ValueType(type_name(info.type)) if graph.owner else from_proto(info.type)
            for info in (*proto.value_info, *proto.output):  # as in onnxruntime, the last one counts
                named = graph.values.get(text(info.name))
                if named and (name := type_name(info.type)):
                    self._declared[named] = name

    def _walk(self, nodes: Iterable[Node], opsets: Mapping[str, int]) -> None:
        types, declared = self.types, self._declared
        for node in nodes:
            if node.op == "Constant" and not node.domain and len(node.proto.attribute) == 1:
                continue
            inputs = tuple([types.get(value, UNKNOWN) if value else None for value in node.inputs])
            function = self._functions and self._functions.get((node.domain, node.op, text(node.proto.overload)))
            outputs, flaw = self._call(function, inputs) if function else self._apply(node, inputs, opsets)
            if flaw:
                self.flaws.setdefault(node, flaw)
            for value, found in zip(node.outputs, outputs, strict=False):
                if value is not None:
                    types[value] = found if found.name else ValueType(declared.get(value, ""))

    def _apply(self, node: Node, inputs: Inputs, opsets: Mapping[str, int]) -> Outcome:
        version = opsets.get(node.domain)
        if version is None:
            self.undeclared.setdefault(node.domain, node)
            version = newest_opsets().get(node.domain, 1)
        if node.subgraphs:
            return self._control_flow(node, Form(node, version), inputs)
        attributes = node.proto.attribute
        key = (
            *(node.op, node.domain, version, len(inputs), len(node.outputs)),
            tuple([attribute.SerializeToString() for attribute in attributes]) if attributes else None,
            None if all(inputs) and all(node.outputs) else tuple(map(bool, (*inputs, *node.outputs))),
        )
        form = self._forms.get(key)
        if form is None:
            form = self._forms[key] = Form(node, version)
        if form.signature is None and form.flaw is None:
            self.unknown_ops[f"{node.domain}.{node.op}"] += 1
        case = inputs, _integers(node.input(1)) if node.op in TAKES_INTEGERS else None
        outcome = form.outcomes.get(case)
        if outcome is None:
            outcome = form.outcomes[case] = form.apply(*case)
        return outcome

    def _control_flow(self, node: Node, form: Form, inputs: Inputs) -> Outcome:
        outcome = form.apply(inputs, None)
        if outcome.flaw or node.domain or node.op not in ("If", "Loop", "Scan"):
            return outcome
        skipped = node.op == "Loop"  # its body gives the condition first
        results = [[self.type_of(value).name for value in graph.outputs[skipped:]] for graph in node.subgraphs]
        outputs = tuple(map(ValueType, results[0]))
        if any(len(names) != len(node.outputs) for names in results) and node.op == "If":
            counts = " and ".join(str(len(names)) for names in results)
            return Outcome(outputs, Flaw(Kind.FORM, f"it has {len(node.outputs)} outputs, but its branches {counts}"))
        if node.op == "If":
            for value, first, second in zip(node.subgraphs[0].outputs, *results[:2], strict=False):
                if first and second and first != second:
                    labels = f"{ValueType(first).label} and {ValueType(second).label}"
                    return Outcome(outputs, Flaw(Kind.TYPES_DIFFER, f"its branches give {labels} for {value.name}"))
        elif len(inputs) == len(node.subgraphs[0].inputs):
            for slot, (given, value) in enumerate(zip(inputs, node.subgraphs[0].inputs, strict=True)):
                if given and given.dtype and (taken := self.type_of(value).dtype) and given.dtype != taken:
                    complaint = f"its body takes {value.name} as {taken.name}"
                    return Outcome(outputs, Flaw(Kind.TYPES_DIFFER, complaint, (slot,)))
        return Outcome(tuple(found if found.dtype else UNKNOWN for found in outputs))

    def _call(self, function: Graph, inputs: Inputs) -> Outcome:
        if function in self._calling:
            return Outcome((), Flaw(Kind.RECURSION, f"the {function.name} calls itself"))
        arguments = tuple(found and ValueType(found.name) for found in inputs)
        instances = self._instances.setdefault(function, {})
        if arguments not in instances:
            if len(instances) >= _MAX_INSTANCES or len(self._calling) >= MAX_NESTING:
                return Outcome(())
            for slot, value in enumerate(function.inputs):
                self.types[value] = (arguments[slot] if slot < len(arguments) else None) or UNKNOWN
            assert isinstance(function.proto, pb.FunctionProto)
            opsets = {text(entry.domain): entry.version for entry in function.proto.opset_import}
            self._calling.append(function)
            self._walk(self._bodies.get(function, ()), {**self._opsets, **opsets})
            self._calling.pop()
            instances[arguments] = Outcome(tuple(map(self.type_of, function.outputs)))
        return instances[arguments]


def _integers(value: Value | None) -> tuple[int, ...] | None:
    tensor = value.tensor if value and not value.is_input else None
    if tensor and tensor.dtype is dtypes.INT64 and len(tensor.shape) == 1 and tensor.size <= MAX_RANK:
        return tuple(tensor.array().tolist()) if tensor.readable else None
    return None
