"""Builds the float view of a model, with functions inlined and the bodies of If, Loop and Scan laid out flat."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from validator.formats.onnx.equivalence import terms
from validator.formats.onnx.equivalence.pairing import Pairing, Side, Use
from validator.formats.onnx.equivalence.terms import Form, Term, key_of, scalar_of
from validator.formats.onnx.equivalence.view.codes import INTEGER_PRODUCTS, Codes, Rescaling
from validator.formats.onnx.equivalence.view.forms import Forms, known_attributes
from validator.formats.onnx.equivalence.view.fusions import EXPANSIONS, MICROSOFT, Operand
from validator.formats.onnx.equivalence.view.literals import Literals
from validator.formats.onnx.equivalence.view.units import Units
from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.graph import inlining, traits
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.walk import dead_nodes, enclosing_nodes, sorted_nodes
from validator.formats.onnx.schemes import OPERATORS, float_inputs
from validator.formats.onnx.schemes.site import Site
from validator.system import limits
from validator.tensors import dtypes
from validator.tensors.tensor import Tensor

# The opset in which expansions are written. Operators take their axes and bounds as inputs there.
_EXPANSION_OPSET = 18
_CONTRIB_ONLY = frozenset({"Attention", "EmbedLayerNormalization"})


class TooLarge(Exception):
    """The functions of a model call themselves, or each other too often to be inlined."""


@dataclass
class View:
    model: OnnxModel
    codes: Codes
    terms: list[Term] = field(default_factory=list)
    """The operators that an output depends on, inputs first."""
    by_key: dict[Hashable, Term] = field(default_factory=dict)
    """Filled for the source only."""
    inputs: dict[Value, Term] = field(default_factory=dict)
    outputs: dict[str, Term] = field(default_factory=dict)
    quantizations: dict[Term, list[Site]] = field(default_factory=dict)
    """Where each activation is held as codes. Their range may stand in for a Relu or Clip."""


class Views:
    """The views of both models. They share their inputs, their forms and the constants that they have in common."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel, rejected: Container[str]) -> None:
        self.pairing = Pairing(source, quantized, rejected)
        source, quantized = self.pairing.source.model, self.pairing.target.model
        if inlining.calls(source) or inlining.calls(quantized):
            raise TooLarge
        self.indices = count()
        self.forms = Forms()
        self.literals = Literals(self.pairing, self.forms, self.indices)
        self.source = _Builder(self, self.pairing.source, in_source=True).build({})
        self.target = _Builder(self, self.pairing.target, in_source=False).build(self._shared(quantized))
        self.shared_weights = self.literals.substituted

    def paired_outputs(self) -> Iterator[tuple[str, Term, Term | None]]:
        """Yield each output of the source with the quantized model's, by name, or by order if they were renamed."""
        expected = self.source.outputs
        found = self.target.outputs
        missing = [name for name in expected if name not in found]
        renamed = [term for name, term in found.items() if name not in expected]
        by_order = dict(zip(missing, renamed, strict=True)) if len(missing) == len(renamed) else {}
        for name, term in expected.items():
            yield name, term, found.get(name) or by_order.get(name)

    def _shared(self, quantized: OnnxModel) -> dict[Value, Term]:
        """Pair the inputs by name, and those that were renamed by their order."""
        by_name = {value.name: term for value, term in self.source.inputs.items()}
        fed = _fed_inputs(quantized)
        shared = {value: by_name.pop(value.name) for value in fed if value.name in by_name}
        renamed = [value for value in fed if value not in shared]
        if len(renamed) == len(by_name):
            shared.update(zip(renamed, by_name.values(), strict=True))
        return shared


def _fed_inputs(model: OnnxModel) -> list[Value]:
    return [value for value in model.graph.inputs if value.tensor is None]


class _Builder:
    """It is also the `Writer` of the node at hand."""

    node: Node
    attributes: Mapping[str, Any]

    def __init__(self, views: Views, side: Side, *, in_source: bool) -> None:
        self._views = views
        self._model = model = side.model
        self._side = side
        self._in_source = in_source
        self._view = View(model, Codes(model, side.constants))
        self._units = Units(model, self, self._leaf)
        self._values: dict[Value, Operand] = {}
        self._operands: Sequence[Operand] = ()
        self._rescalings: dict[Node, Rescaling] = {}
        """By their Mul."""
        self._stored: dict[Value, Term] = {}
        self._nodes: dict[Graph, list[Node]] = {graph: [] for graph in model.graphs}
        dead = model.derived(dead_nodes)
        for node in model.derived(sorted_nodes):
            if node not in dead and node.graph in self._nodes:  # an inlined copy shares its Constant nodes
                self._nodes[node.graph].append(node)

    def build(self, shared_inputs: Mapping[Value, Term]) -> View:
        view = self._view
        for value in _fed_inputs(self._model):
            view.inputs[value] = shared_inputs.get(value) or self._leaf(terms.INPUT, value.name)
        self._values.update(view.inputs)
        self._add_graph(self._model.graph)
        for value in self._model.graph.outputs:
            view.outputs[value.name] = self._result(value)
        view.terms = _needed(view)
        del self._units  # it refers to this builder, whose tables would then outlast it
        return view

    def _add_graph(self, graph: Graph) -> None:
        values = self._values
        constants = self._side.constants
        for node in self._nodes[graph]:
            first = node.output
            if first is not None and first.tensor is not None:
                continue
            if node in constants.absorbed and _is_numeric(constants.get(first)):
                continue
            for value, result in zip(node.outputs, self._read_node(node), strict=False):
                if value is not None and result is not None:
                    values[value] = result

    def _read_node(self, node: Node) -> Sequence[Operand]:
        self.node = node
        self.attributes = node.attributes
        if (node.domain, node.op) in OPERATORS:
            return self._quantized(node)
        self._operands = self._units.operands(node, [self._read(node, value) for value in node.inputs])
        if node in self._rescalings:
            return [self._rescaled(self._rescalings[node])]
        if node in self._side.skipped:
            return [next((operand for operand in self._operands if isinstance(operand, Term)), self.input(0))]
        if node.subgraphs:
            return self._control_flow(node)
        if not node.domain and node.op in traits.PASS_THROUGH:
            return [self._passed_through(node)]
        return self._operator(node.domain, node.op)

    def _operator(self, domain: str, op: str) -> Sequence[Operand]:
        expansion = EXPANSIONS.get((domain, op))
        if expansion is not None and (expanded := expansion(self)) is not None:
            return expanded
        opset = self._model.opsets.get(domain, 1)
        attributes = self.attributes
        if op != self.node.op and not domain:
            opset = self.node.integer("opset", opset)  # QLinearSoftmax says which Softmax it means
            attributes = known_attributes(op, opset, attributes)
        form = self._views.forms.get(op, domain, opset, attributes, len(self.node.outputs))
        return self._apply(form, self._operands)

    def _read(self, node: Node, value: Value | None) -> Operand:
        if value is None:
            return None
        operand = self._lookup(value)
        if isinstance(operand, Constant) and not operand.is_weight:
            return self._view.codes.decoded(node, value, operand)
        return operand

    def _lookup(self, value: Value) -> Operand:
        if value in self._values:
            return self._values[value]
        return self._side.constants.get(value) or self._leaf(terms.UNDEFINED, value.name)

    def _result(self, value: Value) -> Term:
        return self._term_of(self._lookup(value)) or self._leaf(terms.UNDEFINED, value.name)

    def _rescaled(self, rescaling: Rescaling) -> Operand:
        """The product was read as a float one, so the scales that belong to it are applied already."""
        assert rescaling.product.output is not None
        product = self._lookup(rescaling.product.output)
        if rescaling.bias is not None and Use(rescaling.product) not in self._side.bare:
            return self.term("Add", product, rescaling.bias)
        if rescaling.foreign is None:
            return product
        self.node, used, own = rescaling.foreign
        excess = self.term("Div", self._lookup(used), self._lookup(own))
        self.node = rescaling.mul
        return self.term("Mul", product, excess)

    def _passed_through(self, node: Node) -> Operand:
        data = self.input(0)
        if node.op == "Dropout" and self._may_be_true(self.input(2)):
            return self.term("Dropout", *self._operands)
        if node.op in traits.COPIES or self._units.holds_codes(node.output):
            return data
        types = self._model.derived(Inference)
        to = types.type_of(node.output).dtype
        if node.op == "Cast" and isinstance(code := self.attributes.get("to"), int):
            to = dtypes.by_code(code)
        if to is None:
            return self.term("CastLike", data, self.input(1))
        widened = _widened(to)
        given = types.type_of(node.input(0)).dtype
        if given is not None and _widened(given) is widened:
            return data
        return self.term("Cast", data, to=widened.code)

    def _may_be_true(self, flag: Operand) -> bool:
        return flag is not None and scalar_of(self._term_of(flag)) != 0

    def _quantized(self, node: Node) -> Sequence[Operand]:
        op = OPERATORS[node.domain, node.op].acts_as
        self._operands = [self._read_codes(node, value) for value in float_inputs(node)]
        results: Sequence[Operand]
        self._units.note(self._view.codes.sites[node])
        if node.op == "DynamicQuantizeLinear":
            return [self.input(0), self.term(terms.DYNAMIC_SCALE, self.input(0))]
        if op == "Identity" or node in self._side.skipped:
            results = [self.input(0)]
        elif node.op in INTEGER_PRODUCTS:
            results = self._integer_product(node, op)
        else:
            results = self._operator(MICROSOFT if op in _CONTRIB_ONLY else "", op)
        for site in self._view.codes.sites[node]:
            held = results[0] if site.writes else self._values.get(site.data)
            if isinstance(held, Term) and site.data not in self._units.computed:
                self._view.quantizations.setdefault(held, []).append(site)
        if node.op in INTEGER_PRODUCTS and node in self._side.skipped:
            self._note_rescaling(node)
        return results

    def _read_codes(self, node: Node, value: Value | None) -> Operand:
        operand = self._read(node, value)
        if value in self._units.computed:
            for site in self._view.codes.sites[node]:
                if site.data is value:
                    return self._units.decoded(operand, site)
        return operand

    def _note_rescaling(self, product: Node) -> bool:
        rescaling = self._view.codes.rescaling(product)
        if rescaling is not None:
            self._rescalings[rescaling.mul] = rescaling
        return rescaling is not None

    def _integer_product(self, node: Node, op: str) -> Sequence[Operand]:
        """Read MatMulInteger or ConvInteger. Unless the usual Mul follows, it gives the sums in units of the scales."""
        if self._note_rescaling(node):
            return self._operator("", op)
        operands: list[Operand] = []
        for site in self._view.codes.sites[node]:
            if (literal := self._view.codes.unscaled(site)) is not None:
                operands.append(self._views.literals.of_literal(literal, in_source=self._in_source))
            elif site.scale is not None:
                operands.append(self.term("Div", self._lookup(site.data), self._lookup(site.scale)))
            else:
                return []
        return [self.as_written(op, *operands)]

    def _control_flow(self, node: Node) -> Sequence[Operand]:
        """Write a node with subgraphs as an operator on its inputs and on the outputs of its bodies."""
        inputs = tuple(map(self._term_of, self._operands))
        attributes = self.attributes
        results = []
        for body in sorted(node.subgraphs, key=lambda graph: graph.name, reverse=True):  # `then` before `else`
            self.node = node
            self._add_body_inputs(body, inputs, attributes)
            self._add_graph(body)
            results.append([self._result(value) for value in body.outputs])
        self.node = node
        if node.op == "If" and not node.domain:
            by_output = enumerate(zip(*results, strict=False))
            return [self.term("If", *inputs, *branches, output=index) for index, branches in by_output]
        described = {**attributes, "input_count": len(inputs)}
        form = self._views.forms.get(node.op, node.domain, 0, described, len(node.outputs))
        return self._apply(form, [*inputs, *(term for result in results for term in result)])

    def _add_body_inputs(self, body: Graph, given: tuple[Term | None, ...], attributes: Mapping[str, Any]) -> None:
        """Write each input of a body as an operator on the value that it starts from."""
        fed = [value for value in body.inputs if value.tensor is None]
        depth = len(list(enclosing_nodes(body)))
        described = {**attributes, "owner": self.node.op, "body": body.name, "depth": depth}
        form = self._views.forms.get(terms.BODY_INPUT, "", 0, described, len(fed))
        for slot, value in enumerate(fed):
            is_counter_or_flag = self.node.op == "Loop" and slot < 2
            start = () if is_counter_or_flag else given[slot : slot + 1]
            self._values[value] = self._output(form, start, slot)

    def _leaf(self, op: str, name: str) -> Term:
        form = self._views.forms.get(op, "", 0, {"name": name})
        return Term(form, (), 0, None, next(self._views.indices), self._in_source)

    def _term_of(self, operand: Operand) -> Term | None:
        if not isinstance(operand, Constant):
            return operand
        is_as_stored = not operand.links and operand.site is None
        if is_as_stored and operand.stored in self._stored:
            return self._stored[operand.stored]
        literals = self._views.literals
        term = literals.of_source(operand) if self._in_source else literals.of_target(operand)
        if is_as_stored:
            self._stored[operand.stored] = term
        return term

    def _apply(self, form: Form, operands: Sequence[Operand]) -> list[Term]:
        inputs = tuple(map(self._term_of, operands))
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        return [self._output(form, inputs, slot) for slot in range(form.output_count)]

    def _output(self, form: Form, inputs: tuple[Term | None, ...], slot: int) -> Term:
        """The source's duplicates become one term. The quantized model's stay apart, so that each can be named."""
        term = Term(form, inputs, slot, self.node, next(self._views.indices), self._in_source)
        if self._in_source:
            first = self._view.by_key.setdefault(key_of(form, inputs, slot), term)
            if first is not term:
                return first
        self._view.terms.append(term)
        return term

    # What follows is the `Writer`.

    def input(self, index: int) -> Operand:
        if index < len(self._operands):
            return self._operands[index]
        return None

    def term(self, op: str, *inputs: Operand, **attributes: Any) -> Term:
        return self._apply(self._views.forms.get(op, "", _EXPANSION_OPSET, attributes), inputs)[0]

    def as_written(self, op: str, *inputs: Operand) -> Term:
        return self.term(op, *inputs, **known_attributes(op, _EXPANSION_OPSET, self.attributes))

    def contrib(self, op: str, inputs: Sequence[Operand], attributes: Mapping[str, Any], count: int) -> list[Term]:
        return self._apply(self._views.forms.get(op, MICROSOFT, 1, attributes, count), inputs)

    def constant(self, value: Any) -> Term:
        if isinstance(value, Tensor):
            if not value.readable or value.size > limits.MAX_NODES:
                return self._leaf(terms.UNDEFINED, value.name)
            value = value.array().astype(bool) if value.dtype is dtypes.BOOL else value.array()
        array = np.asarray(value)
        if array.dtype.kind not in "fiub":
            return self._leaf(terms.UNDEFINED, self.node.label)
        return self._views.literals.of_array(array, f"a constant of {self.node.label}", in_source=self._in_source)

    def matched_weight(self, part: int = 0) -> Term | None:
        weight = self._side.weights.get(Use(self.node, part))
        if weight is None:
            return None
        return self._views.literals.of_weight(weight, in_source=self._in_source)

    def is_bare(self, part: int = 0) -> bool:
        return Use(self.node, part) in self._side.bare


def _is_numeric(constant: Constant | None) -> bool:
    return constant is not None and constant.tensor.dtype.kind != "other"


def _widened(dtype: dtypes.DType) -> dtypes.DType:
    """Return the type that stands for another in a view. A cast to a narrow integer wraps, so it is kept."""
    if dtype.is_float:
        return dtypes.FLOAT
    if dtype.is_integer and dtype.bits >= 32:
        return dtypes.INT64
    return dtype


def _needed(view: View) -> list[Term]:
    needed: set[Term | None] = set(view.outputs.values())
    for term in reversed(view.terms):
        if term in needed:
            needed.update(term.inputs)
    return [term for term in view.terms if term in needed]
