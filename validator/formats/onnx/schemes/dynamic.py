"""Dynamic quantization: integer weights, and activations quantized as the model runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.schemes import linear
from validator.formats.onnx.schemes.linear import input_site
from validator.formats.onnx.schemes.site import MICROSOFT, Family, LayoutError, Operator, Part, Site, Undecodable
from validator.tensors.dtypes import FLOAT
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import InMemory

INTEGER_OPS = frozenset({"MatMulInteger", "ConvInteger"})
"""They take no scales: a later Mul applies the product of the two."""

# The longest way from the integer sums to their Mul: a Cast, an integer bias, a second Cast, the Mul.
_MAX_STEPS = 4
# Behind one of these, a scale may yet be applied.
_MOVES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


class Rescaling(NamedTuple):
    mul: Node
    factor: Value


def rescaling(node: Node) -> Rescaling | None:
    """Find the Mul that turns the sums of MatMulInteger or ConvInteger into floats."""
    value = node.output
    is_cast = False
    for _ in range(_MAX_STEPS):
        if value is None or len(value.consumers) != 1:
            return None
        reader = value.consumers[0]
        if reader.op == "Mul" and is_cast:
            return _as_rescaling(reader, value)
        if reader.op not in ("Cast", "Add"):
            return None
        is_cast |= reader.op == "Cast"
        value = reader.output
    return None


def _as_rescaling(mul: Node, sums: Value) -> Rescaling | None:
    match [value for value in mul.inputs if value is not sums]:
        case [Value() as factor]:
            return Rescaling(mul, factor)
    return None


def _before_casts(value: Value | None) -> Value | None:
    for _ in range(_MAX_STEPS):
        match value:
            case Value(producer=Node(op="Cast" | "Identity") as cast):
                value = cast.input(0)
            case _:
                break
    return value


def _scale_factors(node: Node) -> Sequence[Value | None]:
    """Return the factors of the product by which the sums are rescaled."""
    found = rescaling(node)
    if found is None:
        return []
    match _before_casts(found.factor):
        case Value(producer=Node(op="Mul") as product):
            return product.inputs
    return []


def _scale_of_quantizer(codes: Value | None) -> Value | None:
    """Return the scale with which the graph itself makes these codes, if it does."""
    match codes:
        case Value(producer=Node(op="DynamicQuantizeLinear", outputs=[_, scale, *_])):
            return scale
        case Value(producer=Node() as quantizer) if quantizer.op in linear.QUANTIZERS:
            return quantizer.input(1)
    return None


def _is_stored(value: Value | None) -> bool:
    return value is not None and value.tensor is not None


def _in_operand_order(node: Node, first: Value | None, second: Value | None) -> list[Value | None]:
    """Quantizers write the two factors in the order of the operands, but a computed one belongs to the activation."""
    is_stored = (_is_stored(_before_casts(first)), _is_stored(_before_casts(second)))
    if is_stored == (True, False) and not _is_stored(node.input(0)):
        return [second, first]
    return [first, second]


def _operand_scales(node: Node) -> list[Value | None]:
    scales = [_scale_of_quantizer(node.input(0)), _scale_of_quantizer(node.input(1))]
    known = [_before_casts(scale) for scale in scales]
    others = [factor for factor in _scale_factors(node) if _before_casts(factor) not in known]
    if len(others) != scales.count(None):
        return scales
    if len(others) == 2:
        return _in_operand_order(node, *others)
    return [scale or others[0] for scale in scales]


def _is_used_as_it_is(value: Value | None) -> bool:
    """Tell whether a value, at most moved or cast, goes into something other than a further factor."""
    for _ in range(_MAX_STEPS):
        if value is None:
            break
        if value.is_output:
            return True
        readers = [node for node in value.consumers if node.op != "Shape"]
        moves = [node for node in readers if node.op in _MOVES]
        if any(node.op not in ("Mul", "Div") and node not in moves for node in readers):
            return True
        value = moves[0].output if moves else None
    return False


def _has_only_one_scale(node: Node, scales: Sequence[Value | None]) -> bool:
    """Tell whether the sums get the scale of the operand that the graph quantizes, and none for the other."""
    found = rescaling(node)
    known = [_before_casts(scale) for scale in scales if scale]
    return found is not None and known == [_before_casts(found.factor)] and _is_used_as_it_is(found.mul.output)


def _decode_unscaled(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    """Codes that nothing scales count as they are."""
    return linear.decode(site, data, scale or Encoded(InMemory(np.ones((), np.float32)), Grid(FLOAT)), zero)


def _integer_sites(node: Node, axes: tuple[int | None, int | None]) -> list[Site]:
    scales = _operand_scales(node)
    decoder = _decode_unscaled if _has_only_one_scale(node, scales) else linear.decode
    return [
        Site(node, codes, scales[slot], node.input(slot + 2), decoder, axes[slot], slot=slot)
        for slot in (0, 1)
        if (codes := node.input(slot))
    ]


def _decode_lstm(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    """The codes are [directions, K, 4H], and the parameters [directions] or [directions, 4H]."""
    if scale is None:
        raise Undecodable(f"{site.node.label} has no scale")
    if len(data.shape) != 3:
        raise LayoutError(Part.CODES, f"the weight has the shape {list(data.shape)}, but must have rank 3")
    directions, _, gates = data.shape

    def broadcastable(parameter: Encoded, part: Part) -> Encoded:
        if prod(parameter.shape) == 1:
            return parameter
        if parameter.shape not in ((directions,), (directions, gates)):
            allowed = f"[{directions}] or [{directions}, {gates}]"
            raise LayoutError(part, f"the {part} has the shape {list(parameter.shape)}, but must be {allowed}")
        return parameter.reshaped((directions, 1, prod(parameter.shape[1:])))

    scale = broadcastable(scale, Part.SCALE)
    if zero is not None:
        zero = broadcastable(zero, Part.ZERO_POINT)
    return linear.decode(site, data, scale, zero).transposed((0, 2, 1))


def _lstm_sites(node: Node) -> list[Site]:
    weights = input_site(node, data=1, scale=8, zero=9, axis=-1)
    recurrence = input_site(node, data=2, scale=10, zero=11, axis=-1)
    return [replace(site, decoder=_decode_lstm) for site in (*weights, *recurrence)]


def _embedding_sites(node: Node) -> list[Site]:
    return [site for slot in range(2, 7) for site in input_site(node, data=slot, scale=slot + 6, zero=slot + 11)]


def _activation_site(node: Node) -> list[Site]:
    codes, scale, zero, *_ = [*node.outputs, None, None, None]
    if codes is None:
        return []
    return [Site(node, codes, scale, zero, linear.decode, writes=True)]


def _weight_site(node: Node) -> list[Site]:
    return input_site(node, data=1, scale=2, zero=3, axis=-1)


def _to_float_sites(node: Node) -> list[Site]:
    return [*input_site(node, data=0, scale=2, zero=4, axis=-2), *input_site(node, data=1, scale=3, zero=5, axis=-1)]


def _attention_sites(node: Node) -> list[Site]:
    return [*input_site(node, data=0, scale=3, zero=6), *input_site(node, data=1, scale=4, zero=7, axis=-1)]


_operator = partial(Operator, Family.DYNAMIC)
OPERATORS = {
    ("", "DynamicQuantizeLinear"): _operator(_activation_site),
    ("", "MatMulInteger"): _operator(partial(_integer_sites, axes=(-2, -1)), "MatMul", (0, 1)),
    ("", "ConvInteger"): _operator(partial(_integer_sites, axes=(None, 0)), "Conv", (0, 1)),
    (MICROSOFT, "DynamicQuantizeMatMul"): _operator(_weight_site, "MatMul", (0, 1, 4)),
    (MICROSOFT, "MatMulIntegerToFloat"): _operator(_to_float_sites, "MatMul", (0, 1, 6)),
    (MICROSOFT, "DynamicQuantizeLSTM"): _operator(_lstm_sites, "LSTM", tuple(range(8)), repacks=True),
    (MICROSOFT, "QAttention"): _operator(_attention_sites, "Attention", (0, 1, 2, 5, 8)),
    (MICROSOFT, "QEmbedLayerNormalization"): _operator(_embedding_sites, "EmbedLayerNormalization", tuple(range(8))),
}
