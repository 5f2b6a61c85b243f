"""The quantized operators that we know. To add one, give it an entry in its family's `OPERATORS`."""

from __future__ import annotations

import re

from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.schemes import dynamic, linear, qlinear, quark, weight_only
from validator.formats.onnx.schemes.site import Operator, Site

OPERATORS: dict[tuple[str, str], Operator] = {
    **linear.OPERATORS,
    **qlinear.OPERATORS,
    **dynamic.OPERATORS,
    **weight_only.OPERATORS,
    **quark.OPERATORS,
}
_SOUNDS_QUANTIZED = re.compile(r"^Q[A-Z]|[Qq]uant|Integer|NBits|Bnb4|FpQ4|Float8|FixNeuron")


def operator_of(node: Node) -> Operator | None:
    return OPERATORS.get((node.domain, node.op))


def is_quantized_op(node: Node) -> bool:
    """One that we know, or one of another domain whose name says so: that one can only be listed as unchecked."""
    return (node.domain, node.op) in OPERATORS or bool(node.domain and _SOUNDS_QUANTIZED.search(node.op))


def sites(model: OnnxModel) -> dict[Node, list[Site]]:
    """The sites of each known quantized operator, in the file's order. Use through `model.derived`."""
    return {node: operator.sites(node) for node in model.nodes if (operator := OPERATORS.get((node.domain, node.op)))}
