"""Affine quantization: QuantizeLinear and DequantizeLinear, and the layout that fused operators share with them."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes.site import (
    MICROSOFT,
    Family,
    LayoutError,
    Operator,
    Part,
    Site,
    Undecodable,
    block_count,
    has_axis,
)
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import InMemory, Lazy, Shape, Spread

QUANTIZERS = frozenset({"QuantizeLinear", "ExtendedQuantizeLinear", "VitisQuantizeLinear"})
DEQUANTIZERS = frozenset({"DequantizeLinear", "ExtendedDequantizeLinear", "VitisDequantizeLinear"})
QDQ_OPS = QUANTIZERS | DEQUANTIZERS
QUARK_DOMAINS = ("com.amd.quark", "com.vai.quantize")


def group_shape(site: Site, shape: Shape, parameter: Shape, part: Part) -> Shape:
    """Return how many neighbours along each axis share one value of a scale or zero point of the shape `parameter`."""
    if site.block < 0:
        raise LayoutError(Part.BLOCK_SIZE, f"block_size is {site.block}, but must not be negative")
    is_blocked = site.block > 0 and len(parameter) == len(shape)
    if prod(parameter) == 1 and not is_blocked:
        return shape
    if site.axis is None:
        raise LayoutError(part, f"the {part} has the shape {list(parameter)}, but must be a scalar")
    if not has_axis(len(shape), site.axis):
        raise LayoutError(Part.AXIS, f"axis is {site.axis}, but the tensor {list(shape)} has rank {len(shape)}")
    if site.block:
        return _block_group(site.axis, site.block, shape, parameter, part)
    return _channel_group(site.axis, shape, parameter, part, may_broadcast=site.node.op not in QDQ_OPS)


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _block_group(axis: int, block: int, shape: Shape, parameter: Shape, part: Part) -> Shape:
    needed = _with_size(shape, axis, block_count(shape[axis], block))
    if parameter != needed:
        message = (
            f"the {part} has the shape {list(parameter)}, "
            f"but {list(shape)} in blocks of {block} along axis {axis} needs {list(needed)}"
        )
        raise LayoutError(part, message)
    return _with_size((1,) * len(shape), axis, block)


def _channel_group(axis: int, shape: Shape, parameter: Shape, part: Part, *, may_broadcast: bool) -> Shape:
    """QuantizeLinear and DequantizeLinear take a vector. Fused operators also take whatever broadcasts."""
    count = prod(parameter)
    is_vector = len(parameter) == 1
    if count == shape[axis] and (is_vector or may_broadcast):
        return _with_size(shape, axis, 1)
    if may_broadcast and _broadcasts(parameter, shape):
        return tuple(size if own == 1 else 1 for own, size in zip(parameter, shape, strict=True))
    message = f"the {part} has the shape {list(parameter)}, but axis {axis} of {list(shape)} needs [{shape[axis]}]"
    if is_vector and count in shape:
        raise LayoutError(Part.AXIS, f"{message}; it would fit axis {shape.index(count)}")
    raise LayoutError(part, message)


def _broadcasts(parameter: Shape, shape: Shape) -> bool:
    if len(parameter) != len(shape):
        return False
    return all(own in (1, size) for own, size in zip(parameter, shape, strict=True))


def spread(parameter: Lazy, shape: Shape, group: Shape) -> Lazy:
    """Lay a scale or zero point out over the tensor."""
    counts, is_per_channel = _group_counts(shape, group)
    if is_per_channel:
        return InMemory(parameter.array().reshape(counts), shape)
    return Spread(parameter.reshaped(counts), shape, group)


@lru_cache(maxsize=256)
def _group_counts(shape: Shape, group: Shape) -> tuple[Shape, bool]:
    """Count the groups along each axis, and tell whether that is at most one for each channel."""
    counts = tuple(block_count(size, max(1, share)) for size, share in zip(shape, group, strict=True))
    return counts, _broadcasts(group, shape) and prod(counts) <= max(shape, default=1)


def decode(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    if scale is None:
        raise Undecodable(f"the scale that belongs to {site.node.label} was not found")
    shape = data.shape
    group = group_shape(site, shape, scale.shape, Part.SCALE)
    zeros = None
    if zero is not None:
        zero_group = group
        if zero.shape != scale.shape:
            zero_group = group_shape(site, shape, zero.shape, Part.ZERO_POINT)
        zeros = spread(zero.values(), shape, zero_group)
    return Encoded(data.codes, data.grid, spread(scale.values(), shape, group), zeros, scale.grid.dtype, group)


def input_site(node: Node, data: int, scale: int, zero: int, axis: int | None = None) -> list[Site]:
    """Return the site of a fused operator that has codes, scale and zero point at these inputs, if it has the codes."""
    codes = node.input(data)
    if codes is None:
        return []
    return [Site(node, codes, node.input(scale), node.input(zero), decode, axis, slot=data)]


def _quantizer_site(node: Node) -> list[Site]:
    codes = node.output
    if codes is None:
        return []
    axis = node.integer("axis", 1)
    return [Site(node, codes, node.input(1), node.input(2), decode, axis, node.integer("block_size", 0), writes=True)]


def _dequantizer_site(node: Node) -> list[Site]:
    codes = node.input(0)
    if codes is None:
        return []
    axis = node.integer("axis", 1)
    return [Site(node, codes, node.input(1), node.input(2), decode, axis, node.integer("block_size", 0), slot=0)]


_QUANTIZE = Operator(Family.QDQ, _quantizer_site)
_DEQUANTIZE = Operator(Family.QDQ, _dequantizer_site)
_STANDARD_DOMAINS = ("", MICROSOFT, "trt")
OPERATORS = {
    **{(domain, "QuantizeLinear"): _QUANTIZE for domain in _STANDARD_DOMAINS},
    **{(domain, "DequantizeLinear"): _DEQUANTIZE for domain in _STANDARD_DOMAINS},
    **{(domain, op): _QUANTIZE for domain in QUARK_DOMAINS for op in sorted(QUANTIZERS)},
    **{(domain, op): _DEQUANTIZE for domain in QUARK_DOMAINS for op in sorted(DEQUANTIZERS)},
}
