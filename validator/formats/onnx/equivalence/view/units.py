"""Follows quantized activations through plain operators.

A view holds codes as the real values that they stand for. That is right for an operator that only moves or picks them.
Any other computes on the integers themselves, and so must its term.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from validator.formats.onnx.equivalence import terms
from validator.formats.onnx.equivalence.view.fusions import Operand, Writer
from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.ranges import carried_inputs, stated_range
from validator.formats.onnx.schemes.site import Site
from validator.tensors import dtypes


class Units:
    def __init__(self, model: OnnxModel, writer: Writer, leaf: Callable[[str, str], Operand]) -> None:
        self._model = model
        self._writer = writer
        self._leaf = leaf
        self._codes: dict[Value | None, Site] = {}
        """The site that wrote each value which holds codes."""
        self.computed: set[Value | None] = set()
        """Values that were computed from codes as integers. Their terms hold just what they do."""

    def note(self, sites: Sequence[Site]) -> None:
        """Take in the sites of a quantized operator."""
        if sites and sites[-1].writes:
            self._codes[sites[-1].data] = sites[-1]

    def holds_codes(self, value: Value | None) -> bool:
        return value in self._codes

    def operands(self, node: Node, given: Sequence[Operand]) -> Sequence[Operand]:
        """Return what a plain operator reads, and note what it gives."""
        if self._codes.keys().isdisjoint(node.inputs):
            if self.computed and not self.computed.isdisjoint(filter(None, node.inputs)):
                self.computed.update(node.outputs)
            return given
        sites = [self._codes.get(value) for value in node.inputs]
        site = next(filter(None, sites))
        if node.subgraphs or node.op in traits.SHAPE_ONLY | {"ArgMax", "ArgMin"}:
            return given
        if self._keeps_codes(node, site):
            self._codes.update(
                dict.fromkeys(filter(None, node.outputs if node.op == "Split" else node.outputs[:1]), site)
            )
            return given
        self.computed.update(node.outputs)
        return [self._in_steps(operand, each) if each else operand for operand, each in zip(given, sites, strict=True)]

    def _keeps_codes(self, node: Node, site: Site) -> bool:
        carried = carried_inputs(node)
        if not any(map(self.holds_codes, carried)) or not self.computed.isdisjoint(filter(None, carried)):
            return False
        fixed = stated_range(site, self._model)
        if node.op in traits.CASTS:
            codes = fixed.grid.dtype if fixed else dtypes.UINT8
            to = self._model.derived(Inference).type_of(node.output).dtype
            return to is codes or bool(to and to.is_integer and to.bits >= 32) or codes.is_wide_float
        fills_with_zero = (
            node.op == "Pad" and not node.input(2) and node.attributes.get("mode", "constant") == "constant"
        )
        if node.op == "Relu" or fills_with_zero:  # these take the code 0 for the value 0
            return fixed is not None and not fixed.zero_point.any()
        return True

    def _in_steps(self, operand: Operand, site: Site) -> Operand:
        scale, zero = self._parameters(site)
        return self._writer.term("Add", self._writer.term("Div", operand, scale), zero)

    def decoded(self, operand: Operand, site: Site) -> Operand:
        """Return the real values of integers that were computed from codes."""
        scale, zero = self._parameters(site)
        return self._writer.term("Mul", self._writer.term("Sub", operand, zero), scale)

    def _parameters(self, site: Site) -> tuple[Operand, Operand]:
        fixed = stated_range(site, self._model)
        if fixed is None or fixed.scale.size > 1 or fixed.zero_point.size > 1:
            unknown = self._leaf(terms.UNDEFINED, f"the step of {site.data.name}")
            return unknown, unknown
        return self._writer.constant(fixed.scale.reshape(())), self._writer.constant(fixed.zero_point.reshape(()))
