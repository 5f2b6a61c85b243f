"""onnxruntime's blockwise weight-only operators: MatMulNBits, GatherBlockQuantized, MatMulBnb4 and the Packed ones."""

from __future__ import annotations

from functools import partial
from math import prod

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes.site import (
    MICROSOFT,
    Decoder,
    Family,
    LayoutError,
    Operator,
    Part,
    Site,
    Undecodable,
    block_count,
    has_axis,
)
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, InMemory, Lazy, Mapped, Shape, Spread, Unpacked, Window
from validator.tensors.tensor import Tensor

PACKED_OPS = frozenset({"MatMulPacked", "GatherPacked"})
"""They hold whole blocks, scales included, in one of several formats that `packed_type` names."""

# By `bits`. The schema of MatMulNBits admits 2 to 8, but onnxruntime loads no others than these.
_CODE_TYPES = {2: dtypes.UINT2, 4: dtypes.UINT4, 8: dtypes.UINT8}
_MIN_BLOCK = 16
_BLOCK_INDEX_SLOT = 4

_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# The code books of bitsandbytes, by `quant_type`. NF4's levels are quantiles of a normal distribution.
_BNB4_LEVELS = {
    0: (*_FP4, *(-level for level in _FP4)),
    1: (
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
}


def _check_block_size(block: int) -> None:
    if block < _MIN_BLOCK or block.bit_count() != 1:
        raise LayoutError(Part.BLOCK_SIZE, f"block_size is {block}, but must be a power of 2, and {_MIN_BLOCK} or more")


def _check_is_bytes(data: Encoded) -> None:
    if data.grid.dtype is not dtypes.UINT8 or data.scale is not None:
        raise LayoutError(Part.CODES, f"the packed weight is {data.grid.dtype.name}, but must be UINT8")


def _stated_bits(node: Node) -> int:
    bits = node.integer("bits", 4)
    if bits not in _CODE_TYPES:
        raise LayoutError(Part.CODES, f"bits is {bits}, but must be 2, 4 or 8")
    return bits


def _stated_shape(node: Node) -> tuple[int, int]:
    """Return K and N: the numbers of input and of output channels."""
    k = node.integer("K", 0)
    n = node.integer("N", 0)
    if min(k, n) <= 0:
        raise LayoutError(Part.CODES, f"K is {k} and N is {n}, but both must be positive")
    return k, n


def _with_shape(part: Part, found: Encoded | None, needed: Shape, why: str, *, any_rank: bool) -> Encoded:
    """Check a tensor's shape. With `any_rank` the operator also takes as many elements in another rank."""
    if found is None:
        raise LayoutError(part, f"the {part} is missing")
    if found.shape == needed:
        return found
    is_reshaped = len(found.shape) != len(needed) and prod(found.shape) == prod(needed)
    if any_rank and is_reshaped:
        return found.reshaped(needed)
    raise LayoutError(part, f"the {part} has the shape {list(found.shape)}, but {why} needs {list(needed)}")


def _unpack_last_axis(octets: Lazy, bits: int, length: int) -> Lazy:
    *outer, width = octets.shape
    if isinstance(octets, Tensor) and width % 4 == 0:  # whole words are four times faster to transpose than bytes
        return Unpacked(octets.viewed(dtypes.UINT32, (*outer, width // 4)), 32, bits, len(outer), length)
    return Unpacked(octets, 8, bits, len(outer), length)


def _packed_length(count: int, bits: int) -> int:
    return block_count(count * bits, 8)


def _middle_code(bits: int, shape: Shape) -> Lazy:
    """Return the zero point of packed codes that state none."""
    return InMemory(np.array(2 ** (bits - 1), np.uint8), shape)


class _IndexedRows(Lazy):
    """Rows of a matrix, picked by an index."""

    __slots__ = ("index", "matrix")

    def __init__(self, matrix: Lazy, index: Array) -> None:
        self.matrix = matrix
        self.index = index
        self.shape = (len(index), matrix.shape[1])

    def read(self, box: Box) -> Array:
        rows, columns = box
        all_rows = (0, self.matrix.shape[0])
        picked: Array = self.matrix.full((all_rows, columns))[self.index[slice(*rows)]]
        return picked


def _block_index(site: Site, k: int, blocks: int) -> Array | None:
    """Read MatMulNBits' optional `g_idx`, which gives the block of each input channel."""
    value = site.node.input(_BLOCK_INDEX_SLOT)
    if value is None:
        return None
    tensor = value.tensor
    if tensor is None or not tensor.readable or not tensor.dtype.is_integer:
        raise Undecodable(f"the g_idx of {site.node.label} is not a stored integer tensor")
    if not k <= tensor.size <= blocks * site.block:
        raise LayoutError(Part.CODES, f"g_idx has {tensor.size} entries, but K is {k}")
    index = tensor.flat(0, k)
    if index.min() < 0 or index.max() >= blocks:
        raise LayoutError(Part.CODES, f"g_idx spans {index.min()} to {index.max()}, but there are {blocks} blocks")
    return index


def _nbits_zero_points(zero: Encoded, n: int, blocks: int, bits: int, why: str) -> Lazy:
    """Return them as [N, blocks]. They are packed as the codes are, or are floats, as HQQ writes them."""
    if zero.grid.dtype.is_float:
        return _with_shape(Part.ZERO_POINT, zero, (n, blocks), why, any_rank=True).values()
    if zero.grid.dtype is not dtypes.UINT8:
        raise LayoutError(Part.ZERO_POINT, f"the zero point is {zero.grid.dtype.name}, but must be UINT8 or a float")
    needed = (n, _packed_length(blocks, bits))
    packed = _with_shape(Part.ZERO_POINT, zero, needed, f"{why}, {8 // bits} to a byte,", any_rank=True)
    return Unpacked(packed.codes, 8, bits, 1, blocks)


def _decode_nbits(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    """The codes are stored as [N, blocks, bytes of a block], and decoded as MatMul's [K, N]."""
    node = site.node
    _check_block_size(site.block)
    bits = _stated_bits(node)
    if node.integer("weight_prepacked", 0):
        raise Undecodable(f"{node.label} is prepacked, in a layout that only its runtime knows")
    _check_is_bytes(data)
    k, n = _stated_shape(node)
    blocks = block_count(k, site.block)
    block_bytes = _packed_length(site.block, bits)
    why = f"K={k}, N={n}, bits={bits}, block_size={site.block}"
    data = _with_shape(Part.CODES, data, (n, blocks, block_bytes), why, any_rank=True)
    scale = _with_shape(Part.SCALE, scale, (n, blocks), why, any_rank=True)
    index = _block_index(site, k, blocks)
    group: Shape = (site.block, 1) if index is None else ()

    def spread(parameter: Lazy) -> Lazy:
        by_block = parameter.transposed((1, 0))
        if index is None:
            return Spread(by_block, (k, n), group)
        return _IndexedRows(by_block, index)

    zeros = _middle_code(bits, (k, n))
    if zero is not None:
        zeros = spread(_nbits_zero_points(zero, n, blocks, bits, why))
    codes = _unpack_last_axis(data.codes.reshaped((n, blocks * block_bytes)), bits, k).transposed((1, 0))
    return Encoded(codes, Grid(_CODE_TYPES[bits]), spread(scale.values()), zeros, scale.grid.dtype, group)


def _gather_group(site: Site, table: Encoded, scale: Encoded | None) -> Shape:
    """Return how many neighbours along each axis share a scale. Float codes may have fewer scales, which broadcast."""
    shape = table.shape
    has_float_codes = table.grid.dtype.is_float
    if site.block or not has_float_codes:
        _check_block_size(site.block)
    group = [1] * len(shape)
    if has_float_codes and scale is not None and len(scale.shape) == len(shape):
        group = [size if count == 1 else 1 for size, count in zip(shape, scale.shape, strict=True)]
    axis = site.node.integer("quantize_axis", 1)
    group[axis] = site.block or shape[axis]
    return tuple(group)


def _decode_gather(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    """A UINT8 table holds `bits`-wide codes packed along its last axis. Any other holds one code an element."""
    node = site.node
    rank = len(data.shape)
    for name, default in (("quantize_axis", 1), ("gather_axis", 0)):
        axis = node.integer(name, default)
        if not has_axis(rank, axis):
            raise LayoutError(Part.AXIS, f"{name} is {axis}, but the tensor {list(data.shape)} has rank {rank}")
    is_packed = data.grid.dtype is dtypes.UINT8
    zeros = None
    if is_packed:
        bits = _stated_bits(node)
        data = Encoded(_unpack_last_axis(data.codes, bits, data.shape[-1] * 8 // bits), Grid(_CODE_TYPES[bits]))
        zeros = _middle_code(bits, data.shape)
    shape = data.shape
    group = _gather_group(site, data, scale)
    counts = tuple(block_count(size, max(1, share)) for size, share in zip(shape, group, strict=True))
    why = f"{list(shape)} in blocks of {site.block} along axis {node.integer('quantize_axis', 1) % rank}"
    scale = _with_shape(Part.SCALE, scale, counts, why, any_rank=False)
    if zero is not None:
        if is_packed:
            zero_codes = _unpack_zero_points(zero, counts, data.grid.dtype.bits, why)
        else:
            zero_codes = _with_shape(Part.ZERO_POINT, zero, counts, why, any_rank=False).codes
        zeros = Spread(zero_codes, shape, group)
    return Encoded(data.codes, data.grid, Spread(scale.values(), shape, group), zeros, scale.grid.dtype, group)


def _unpack_zero_points(zero: Encoded, counts: Shape, bits: int, why: str) -> Lazy:
    *outer, length = counts
    packed = _with_shape(Part.ZERO_POINT, zero, (*outer, _packed_length(length, bits)), why, any_rank=False)
    _check_is_bytes(packed)
    return Unpacked(packed.codes, 8, bits, len(outer), length)


def _swap_nibbles(octets: Array) -> Array:
    return octets >> 4 | octets << 4


def _decode_bnb4(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    """The codes are [N, K] flattened, the first of two in the high nibble. Blocks run on across rows."""
    node = site.node
    _check_block_size(site.block)
    _check_is_bytes(data)
    quant_type = node.integer("quant_type", -1)
    if quant_type not in _BNB4_LEVELS:
        raise LayoutError(Part.CODES, f"quant_type is {quant_type}, but must be 0 (FP4) or 1 (NF4)")
    k, n = _stated_shape(node)
    size = k * n
    why = f"K={k}, N={n}, block_size={site.block}"
    octets = _with_shape(Part.CODES, data, (_packed_length(size, 4),), why, any_rank=True).codes
    scale = _with_shape(Part.SCALE, scale, (block_count(size, site.block),), why, any_rank=True)
    levels = np.array(_BNB4_LEVELS[quant_type], np.float32)
    nibbles = Unpacked(Mapped(_swap_nibbles, octets), 8, 4, 0, 2 * octets.shape[0])
    codes = Mapped(levels.take, Window(nibbles, ((0, size),))).reshaped((n, k))
    scales = Spread(scale.values(), (size,), (site.block,)).reshaped((n, k))
    grid = Grid(dtypes.UINT4, tuple(np.unique(levels).tolist()))
    group: Shape = (1, site.block) if k % site.block == 0 else ()
    stored = Encoded(codes, grid, scales, None, scale.grid.dtype, group)
    if node.integer("transB", 1):
        return stored.transposed((1, 0))
    return stored


def _blockwise_site(node: Node, decoder: Decoder, slot: int, default_block: int = 0) -> list[Site]:
    codes = node.input(slot)
    if codes is None:
        return []
    axis = node.integer("quantize_axis", 1)
    block = node.integer("block_size", default_block)
    return [Site(node, codes, node.input(2), node.input(3), decoder, axis, block, slot=slot)]


def _decode_packed(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    packed_type = site.node.integer("packed_type", 0)
    raise Undecodable(f"{site.node.label} holds blocks of packed_type {packed_type}, which quantvet does not decode")


def _packed_site(node: Node, slot: int) -> list[Site]:
    blocks = node.input(slot)
    if blocks is None:
        return []
    return [Site(node, blocks, None, None, _decode_packed, slot=slot)]


_operator = partial(Operator, Family.WEIGHT_ONLY, repacks=True)
OPERATORS = {
    (MICROSOFT, "MatMulNBits"): _operator(partial(_blockwise_site, decoder=_decode_nbits, slot=1), "MatMul", (0, 1, 5)),
    (MICROSOFT, "MatMulBnb4"): _operator(partial(_blockwise_site, decoder=_decode_bnb4, slot=1), "MatMul", (0, 1)),
    (MICROSOFT, "GatherBlockQuantized"): _operator(
        partial(_blockwise_site, decoder=_decode_gather, slot=0, default_block=128), "Gather", (0, 1)
    ),
    (MICROSOFT, "MatMulPacked"): _operator(partial(_packed_site, slot=1), "MatMul", (0, 1)),
    (MICROSOFT, "GatherPacked"): _operator(partial(_packed_site, slot=0), "Gather", (0, 1)),
}
