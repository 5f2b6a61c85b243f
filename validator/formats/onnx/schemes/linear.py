"""Affine quantization: QuantizeLinear and DequantizeLinear, and the layout that fused operators share with them."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes.site import Family, LayoutError, Operator, Site, Undecodable
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import InMemory, Lazy, Shape, Spread

QUANTIZERS = frozenset({"QuantizeLinear", "ExtendedQuantizeLinear", "VitisQuantizeLinear"})
DEQUANTIZERS = frozenset({"DequantizeLinear", "ExtendedDequantizeLinear", "VitisDequantizeLinear"})
QUARK_DOMAINS = ("com.amd.quark", "com.vai.quantize")


def group_shape(site: Site, shape: Shape, parameter: Shape, part: str) -> Shape:
    """How many elements along each axis share one value of a scale or zero point of the shape `parameter`."""
    count, rank, what = prod(parameter), len(shape), part.replace("_", " ")
    stated = site.node.op in QUANTIZERS or site.node.op in DEQUANTIZERS
    if site.block < 0:
        raise LayoutError("block_size", f"block_size is {site.block}, but must not be negative")
    if count == 1 and not (site.block and len(parameter) == rank):
        return shape
    if site.axis is None:
        raise LayoutError(part, f"the {what} has the shape {list(parameter)}, but must be a scalar")
    if not -rank <= site.axis < rank:
        raise LayoutError("axis", f"axis is {site.axis}, but the tensor {list(shape)} has rank {rank}")
    axis = site.axis % rank
    if site.block:
        needed = (*shape[:axis], -(-shape[axis] // site.block), *shape[axis + 1 :])
        if parameter == needed:
            return tuple(site.block if index == axis else 1 for index in range(rank))
        message = f"the {what} has the shape {list(parameter)}, but {list(shape)} in blocks of {site.block}"
        raise LayoutError(part, f"{message} along axis {site.axis} needs {list(needed)}")
    if count == shape[axis] and (len(parameter) == 1 or not stated):
        return (*shape[:axis], 1, *shape[axis + 1 :])
    if not stated and len(parameter) == rank and all(p in (1, n) for p, n in zip(parameter, shape, strict=True)):
        return tuple(n if p == 1 else 1 for p, n in zip(parameter, shape, strict=True))
    message = f"the {what} has the shape {list(parameter)}, but axis {site.axis} of {list(shape)} needs [{shape[axis]}]"
    if len(parameter) == 1 and count in shape:
        raise LayoutError("axis", f"{message}; it would fit axis {shape.index(count)}")
    raise LayoutError(part, message)


def spread(parameter: Lazy, shape: Shape, group: Shape) -> Lazy:
    """Lay a scale or zero point out over the tensor."""
    counts, broadcasts = _counts(shape, group)
    if broadcasts:
        return InMemory(parameter.array().reshape(counts), shape)
    return Spread(parameter.reshaped(counts), shape, group)


@lru_cache(maxsize=256)
def _counts(shape: Shape, group: Shape) -> tuple[Shape, bool]:
    """How many parameters there are along each axis, and whether that is one for a channel or for all."""
    counts = tuple(-(-size // share) if share else 0 for size, share in zip(shape, group, strict=True))
    whole_axes = all(share in (1, size) for share, size in zip(group, shape, strict=True))
    return counts, whole_axes and prod(counts) <= max(shape, default=1)


def decode(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    if scale is None:
        raise Undecodable(f"the scale that belongs to {site.node.label} was not found")
    shape, zeros = data.shape, None
    group = group_shape(site, shape, scale.shape, "scale")
    if zero is not None:
        shared = group if zero.shape == scale.shape else group_shape(site, shape, zero.shape, "zero_point")
        zeros = spread(zero.values(), shape, shared)
    return Encoded(data.codes, data.grid, spread(scale.values(), shape, group), zeros, scale.grid.dtype, group)


def _sites(node: Node) -> list[Site]:
    writes = node.op in QUANTIZERS
    data = node.output if writes else node.input(0)
    if data is None:
        return []
    axis, block = (node.integer("axis", 1), node.integer("block_size", 0)) if node.attributes else (1, 0)
    return [Site(node, data, node.input(1), node.input(2), decode, axis, block, writes, None if writes else 0)]


_QDQ = Operator(Family.QDQ, _sites)
OPERATORS = {
    **{(domain, op): _QDQ for domain in ("", "com.microsoft", "trt") for op in ("QuantizeLinear", "DequantizeLinear")},
    **{(domain, op): _QDQ for domain in QUARK_DOMAINS for op in QUANTIZERS | DEQUANTIZERS},
}
