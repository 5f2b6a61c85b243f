"""onnxruntime's blockwise weight-only operators: MatMulNBits, GatherBlockQuantized and MatMulBnb4."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes.qlinear import MS
from validator.formats.onnx.schemes.site import Decoder, Family, LayoutError, Operator, Site, Undecodable
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, InMemory, Lazy, Mapped, Shape, Spread, Unpacked, Window
from validator.tensors.tensor import Tensor

_UNSIGNED = {2: dtypes.UINT2, 4: dtypes.UINT4, 8: dtypes.UINT8}
_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# The code books of bitsandbytes, by `quant_type`. NF4's levels are quantiles of a normal distribution.
_BNB4 = {
    0: (*_FP4, *(-level for level in _FP4)),
    1: (
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
}


def _check_block(block: int) -> None:
    if block < 16 or block & block - 1:
        raise LayoutError("block_size", f"block_size is {block}, but must be a power of 2, and 16 or more")


def _check_size(part: str, found: Encoded | None, needed: Shape, why: str, flat: bool = True) -> Encoded:
    """Check the shape, or if the operator also takes it `flat`, the number of elements."""
    what = "weight" if part == "data" else part.replace("_", " ")
    if found is None:
        raise LayoutError(part, f"the {what} is missing")
    if found.shape != needed and not (flat and len(found.shape) != len(needed) and prod(found.shape) == prod(needed)):
        raise LayoutError(part, f"the {what} has the shape {list(found.shape)}, but {why} needs {list(needed)}")
    return found.reshaped(needed)


def _check_bytes(data: Encoded) -> None:
    if data.grid.dtype is not dtypes.UINT8 or data.scale is not None:
        raise LayoutError("data", f"the packed weight is {data.grid.dtype.name}, but must be UINT8")


def _sizes(node: Node) -> tuple[int, int]:
    k, n = node.integer("K", 0), node.integer("N", 0)
    if k <= 0 or n <= 0:
        raise LayoutError("data", f"K is {k} and N is {n}, but both must be positive")
    return k, n


def _unpacked(octets: Lazy, bits: int, length: int) -> Lazy:
    """Unpack the last axis. Whole words are four times faster to transpose than bytes."""
    *outer, width = octets.shape
    if isinstance(octets, Tensor) and width % 4 == 0:
        return Unpacked(octets.viewed(dtypes.UINT32, (*outer, width // 4)), 32, bits, len(outer), length)
    return Unpacked(octets, 8, bits, len(outer), length)


class _Indexed(Lazy):
    """Rows of `inner`, picked by an index: MatMulNBits' `g_idx` gives each input channel's block."""

    __slots__ = ("index", "inner")

    def __init__(self, inner: Lazy, index: Array) -> None:
        self.inner, self.index, self.shape = inner, index, (len(index), inner.shape[1])

    def read(self, box: Box) -> Array:
        rows = self.index[slice(*box[0])]
        picked: Array = self.inner.full(((0, self.inner.shape[0]), box[1]))[rows]
        return picked


def _block_index(node: Node, k: int, blocks: int) -> Array | None:
    value = node.input(4)
    if value is None:
        return None
    if value.tensor is None or not value.tensor.readable or not value.tensor.dtype.is_integer:
        raise Undecodable(f"the g_idx of {node.label} is not a stored integer tensor")
    if not k <= value.tensor.size <= blocks * node.integer("block_size", 0):
        raise LayoutError("data", f"g_idx has {value.tensor.size} entries, but K is {k}")
    index = value.tensor.flat(0, k)
    if index.min() < 0 or index.max() >= blocks:
        raise LayoutError("data", f"g_idx spans {index.min()} to {index.max()}, but there are {blocks} blocks")
    return index


def _decode_nbits(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    """Stored as [N, blocks, bytes of a block]; decoded as MatMul's [K, N]."""
    node, block, bits = site.node, site.block, site.node.integer("bits", 4)
    _check_block(block)
    if not 2 <= bits <= 8:
        raise LayoutError("data", f"bits is {bits}, but must be between 2 and 8")
    if bits not in _UNSIGNED or node.integer("weight_prepacked", 0):
        raise Undecodable(f"{node.label} has a layout that only its runtime knows ({bits} bits, or prepacked)")
    _check_bytes(data)
    k, n = _sizes(node)
    blocks, why = -(-k // block), f"K={k}, N={n}, bits={bits}, block_size={block}"
    data = _check_size("data", data, (n, blocks, block * bits // 8), why)
    scale = _check_size("scale", scale, (n, blocks), why)
    index = _block_index(node, k, blocks)

    def spread(parameter: Lazy) -> Lazy:
        by_block = parameter.transposed((1, 0))
        return Spread(by_block, (k, n), (block, 1)) if index is None else _Indexed(by_block, index)

    if zero is None:
        zeros: Lazy = InMemory(np.array(2 ** (bits - 1), np.uint8), (k, n))
    elif zero.grid.dtype.is_float:
        zeros = spread(_check_size("zero_point", zero, (n, blocks), why).values())
    elif zero.grid.dtype is dtypes.UINT8:
        packed = _check_size("zero_point", zero, (n, -(-blocks * bits // 8)), f"{why}, {8 // bits} to a byte,")
        zeros = spread(Unpacked(packed.codes, 8, bits, 1, blocks))
    else:
        raise LayoutError("zero_point", f"the zero point is {zero.grid.dtype.name}, but must be UINT8 or a float")
    codes = _unpacked(data.codes.reshaped((n, prod(data.shape[1:]))), bits, k).transposed((1, 0))
    group = (block, 1) if index is None else ()
    return Encoded(codes, Grid(_UNSIGNED[bits]), spread(scale.values()), zeros, scale.grid.dtype, group)


def _decode_gather(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    codes, grid, rank, block = data.codes, data.grid, len(data.shape), site.block
    bits = site.node.integer("bits", 4)
    for name, stated in (("quantize_axis", site.axis or 0), ("gather_axis", site.node.integer("gather_axis", 0))):
        if not -rank <= stated < rank:
            raise LayoutError("axis", f"{name} is {stated}, but the tensor {list(data.shape)} has rank {rank}")
    axis, packed = (site.axis or 0) % rank, grid.dtype is dtypes.UINT8
    if packed:
        if bits not in _UNSIGNED:
            raise LayoutError("data", f"bits is {bits}, but must be 2, 4 or 8")
        codes, grid = _unpacked(codes, bits, data.shape[-1] * 8 // bits), Grid(_UNSIGNED[bits])
    shape = codes.shape
    if block or not grid.dtype.is_float:
        _check_block(block)
    group = [1] * rank
    if grid.dtype.is_float and scale is not None and len(scale.shape) == rank:  # these scales may broadcast
        group = [size if count == 1 else 1 for size, count in zip(shape, scale.shape, strict=True)]
    group[axis] = block or shape[axis]
    counts = tuple(-(-size // max(1, share)) for size, share in zip(shape, group, strict=True))
    why = f"{list(shape)} in blocks of {block} along axis {axis}"
    scale = _check_size("scale", scale, counts, why, flat=False)
    zeros: Lazy | None = None
    if zero is not None and packed:
        stored = _check_size("zero_point", zero, (*counts[:-1], -(-counts[-1] * bits // 8)), why, flat=False)
        _check_bytes(stored)
        zeros = Spread(Unpacked(stored.codes, 8, bits, rank - 1, counts[-1]), shape, tuple(group))
    elif zero is not None:
        zeros = Spread(_check_size("zero_point", zero, counts, why, flat=False).codes, shape, tuple(group))
    elif packed:
        zeros = InMemory(np.array(2 ** (bits - 1), np.uint8), shape)
    return Encoded(codes, grid, Spread(scale.values(), shape, tuple(group)), zeros, scale.grid.dtype, tuple(group))


def _decode_bnb4(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    """[N, K] flattened, with blocks that run on across rows, and the first of two values in the high nibble."""
    node, block, kind = site.node, site.block, site.node.integer("quant_type", -1)
    _check_block(block)
    _check_bytes(data)
    if kind not in _BNB4:
        raise LayoutError("data", f"quant_type is {kind}, but must be 0 (FP4) or 1 (NF4)")
    k, n = _sizes(node)
    size, why = k * n, f"K={k}, N={n}, block_size={block}"
    octets = _check_size("data", data, ((size + 1) // 2,), why).codes
    scale = _check_size("scale", scale, (-(-size // block),), why)
    book = np.array(_BNB4[kind], np.float32)
    fields = Unpacked(Mapped(lambda byte: byte >> 4 | byte << 4, octets), 8, 4, 0, 2 * octets.shape[0])
    codes = Mapped(book.take, Window(fields, ((0, size),))).reshaped((n, k))
    scales = Spread(scale.values(), (size,), (block,)).reshaped((n, k))
    grid = Grid(dtypes.UINT4, tuple(np.unique(book).tolist()))
    stored = Encoded(codes, grid, scales, None, scale.grid.dtype, () if k % block else (1, block))
    return stored.transposed((1, 0)) if node.integer("transB", 1) else stored


def _sites(decoder: Decoder, slot: int, default_block: int = 0) -> Callable[[Node], list[Site]]:
    def sites(node: Node) -> list[Site]:
        data, block = node.input(slot), node.integer("block_size", default_block)
        axis = node.integer("quantize_axis", 1)
        return [Site(node, data, node.input(2), node.input(3), decoder, axis, block, slot=slot)] if data else []

    return sites


OPERATORS = {
    (MS, "MatMulNBits"): Operator(Family.WEIGHT_ONLY, _sites(_decode_nbits, 1), "MatMul", (0, 1, 5)),
    (MS, "MatMulBnb4"): Operator(Family.WEIGHT_ONLY, _sites(_decode_bnb4, 1), "MatMul", (0, 1)),
    (MS, "GatherBlockQuantized"): Operator(Family.WEIGHT_ONLY, _sites(_decode_gather, 0, 128), "Gather", (0, 1)),
}
