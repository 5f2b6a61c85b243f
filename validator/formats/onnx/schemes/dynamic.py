"""Dynamic quantization: integer weights, and activations quantized as the model runs."""

from __future__ import annotations

from math import prod

from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.schemes import linear
from validator.formats.onnx.schemes.qlinear import MS, reads
from validator.formats.onnx.schemes.site import Family, LayoutError, Operator, Site, Undecodable
from validator.tensors.encoded import Encoded


def rescaling(node: Node) -> tuple[Node, Value] | None:
    """The Mul that turns the sums of MatMulInteger or ConvInteger into floats, and its factor."""
    value, cast = node.output, False
    for _ in range(4):  # a Cast, perhaps an integer bias and a second Cast, then the Mul
        if value is None or len(value.consumers) != 1:
            return None
        reader = value.consumers[0]
        if reader.op == "Mul" and cast and len(reader.inputs) == 2:
            factor = reader.inputs[reader.inputs[0] is value]
            return (reader, factor) if factor else None
        if reader.op not in ("Cast", "Add"):
            return None
        value, cast = reader.output, cast or reader.op == "Cast"
    return None


def _uncast(value: Value | None) -> Value | None:
    for _ in range(4):
        if value is None or value.producer is None or value.producer.op not in ("Cast", "Identity"):
            break
        value = value.producer.input(0)
    return value


def _integer(node: Node) -> list[Site]:
    """These operators take no scales: a later Mul applies the product of the two."""
    found = rescaling(node)
    product = _uncast(found[1]) if found else None
    factors = product.producer.inputs if product and product.producer and product.producer.op == "Mul" else []
    scales: list[Value | None] = []
    for data in (node.input(0), node.input(1)):
        maker = data.producer if data else None
        if maker and maker.op == "DynamicQuantizeLinear" and len(maker.outputs) > 1:
            scales.append(maker.outputs[1])
        else:
            scales.append(maker.input(1) if maker and maker.op in linear.QUANTIZERS else None)
    rest = [factor for factor in factors if _uncast(factor) not in map(_uncast, scales)]
    # Quantizers write the two factors in the order of the operands; a computed one belongs to the activation.
    if len(rest) == 2 and (first := _uncast(rest[0])) and first.tensor and (second := _uncast(rest[1])):
        stored = node.input(0)
        rest = rest if second.tensor or (stored and stored.tensor) else rest[::-1]
    if len(rest) == scales.count(None):
        scales = [scale or rest.pop(0) for scale in scales]
    axes = (None, 0) if node.op == "ConvInteger" else (-2, -1)
    return [
        Site(node, data, scales[slot], node.input(slot + 2), linear.decode, axes[slot], slot=slot)
        for slot in (0, 1)
        if (data := node.input(slot))
    ]


def _decode_recurrent(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    """The codes are [directions, K, 4H], and the parameters [directions] or [directions, 4H]."""
    if scale is None:
        raise Undecodable(f"{site.node.label} has no scale")
    if len(data.shape) != 3:
        raise LayoutError("data", f"the weight has the shape {list(data.shape)}, but must have rank 3")
    directions, _, gates = data.shape

    def fitted(parameter: Encoded, part: str) -> Encoded:
        if prod(parameter.shape) == 1:
            return parameter
        if parameter.shape not in ((directions,), (directions, gates)):
            message = f"has the shape {list(parameter.shape)}, but must be [{directions}] or [{directions}, {gates}]"
            raise LayoutError(part, f"the {part.replace('_', ' ')} {message}")
        return parameter.reshaped((directions, 1, prod(parameter.shape[1:])))

    flat = Site(site.node, site.data, site.scale, site.zero_point, linear.decode, axis=-1)
    return linear.decode(flat, data, fitted(scale, "scale"), zero and fitted(zero, "zero_point")).transposed((0, 2, 1))


def _recurrent(node: Node) -> list[Site]:
    sites = [*reads(node, 1, 8, 9, -1), *reads(node, 2, 10, 11, -1)]
    for site in sites:
        site.decoder = _decode_recurrent
    return sites


def _embeddings(node: Node) -> list[Site]:
    return [site for data in range(2, 7) for site in reads(node, data, data + 6, data + 11)]


def _activation(node: Node) -> list[Site]:
    data, scale, zero = (*node.outputs, None, None, None)[:3]
    return [Site(node, data, scale, zero, linear.decode, writes=True)] if data else []


OPERATORS = {
    ("", "DynamicQuantizeLinear"): Operator(Family.DYNAMIC, _activation),
    ("", "MatMulInteger"): Operator(Family.DYNAMIC, _integer, "MatMul", (0, 1)),
    ("", "ConvInteger"): Operator(Family.DYNAMIC, _integer, "Conv", (0, 1)),
    (MS, "DynamicQuantizeMatMul"): Operator(Family.DYNAMIC, lambda node: reads(node, 1, 2, 3, -1), "MatMul", (0, 1, 4)),
    (MS, "MatMulIntegerToFloat"): Operator(
        Family.DYNAMIC, lambda node: [*reads(node, 0, 2, 4, -2), *reads(node, 1, 3, 5, -1)], "MatMul", (0, 1, 6)
    ),
    (MS, "DynamicQuantizeLSTM"): Operator(Family.DYNAMIC, _recurrent, "LSTM", tuple(range(8))),
    (MS, "QAttention"): Operator(
        Family.DYNAMIC, lambda node: [*reads(node, 0, 3, 6), *reads(node, 1, 4, 7, -1)], "Attention", (0, 1, 2, 5, 8)
    ),
    (MS, "QEmbedLayerNormalization"): Operator(Family.DYNAMIC, _embeddings, "EmbedLayerNormalization", tuple(range(8))),
}
