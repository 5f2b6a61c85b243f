"""The quantized operators that we know. To add one, give it an entry in its family's `OPERATORS`."""

from __future__ import annotations

from collections.abc import Sequence

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.schemes import dynamic, linear, qlinear, quark, weight_only
from validator.formats.onnx.schemes.site import MICROSOFT, Operator, Site

OPERATORS: dict[tuple[str, str], Operator] = {
    **linear.OPERATORS,
    **qlinear.OPERATORS,
    **dynamic.OPERATORS,
    **weight_only.OPERATORS,
    **quark.OPERATORS,
}
"""By domain and name."""

QUANTIZER_DOMAINS = frozenset({*linear.QUARK_DOMAINS, MICROSOFT, "com.microsoft.experimental"})
"""The domains that quantizers add to a model, as Quark's own validator lists them."""


def operator_of(node: Node) -> Operator | None:
    return OPERATORS.get((node.domain, node.op))


def float_op(node: Node) -> str:
    """Return the float operator that a node is, or stands for. Quantizing and dequantizing stand for Identity."""
    operator = OPERATORS.get((node.domain, node.op))
    if operator is None:
        return node.op
    return operator.acts_as


def float_inputs(node: Node) -> Sequence[Value | None]:
    """Return a node's inputs as those of its `float_op`, without scales and zero points."""
    operator = OPERATORS.get((node.domain, node.op))
    if operator is None:
        return node.inputs
    if operator.operands is None:
        return [site.data for site in operator.sites(node) if not site.writes]
    return [node.input(slot) for slot in operator.operands]


def sites(model: OnnxModel) -> dict[Node, list[Site]]:
    """Return the sites of each known quantized operator, in the file's order. Use through `model.derived`."""
    return {node: operator.sites(node) for node in model.nodes if (operator := OPERATORS.get((node.domain, node.op)))}
