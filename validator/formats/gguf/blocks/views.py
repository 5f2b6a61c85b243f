"""A quantized tensor as codes, scales and zero points: the form in which every format's tensors are judged."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from validator.formats.gguf.blocks.codecs import unpack
from validator.formats.gguf.blocks.layouts import LAYOUTS, Layout
from validator.formats.gguf.blocks.packing import Codes
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.tensors.dtypes import FLOAT, FLOAT16, INT8, DType, block_type
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Lazy, Spread
from validator.tensors.tensor import DecodedBlocks


def as_encoded(tensor: TensorInfo, *, swap_nibbles: bool = False) -> Encoded | None:
    """View a tensor as value = (code - zero) * scale; None if its type has no scalar codes.

    With `swap_nibbles`, the two codes of each byte of a 4-bit type change places.
    """
    layout = LAYOUTS.get(tensor.type.name)
    if layout is None or layout.unpack is None:
        return None
    ggml_type = tensor.type
    group = (1,) * (len(tensor.shape) - 1) + (layout.group_size,)
    groups = block_type(
        ggml_type.name, values=ggml_type.block_values // layout.group_size, nbytes=ggml_type.block_bytes
    )
    by_group = tensor.data.viewed(groups, (*tensor.shape[:-1], tensor.row_length // layout.group_size))

    def levels(blocks: Array) -> Array:
        return unpack(ggml_type, blocks << 4 | blocks >> 4 if swap_nibbles else blocks).levels

    def spread(part: Callable[[Codes], Array]) -> Lazy:
        values = DecodedBlocks(by_group, lambda blocks: part(unpack(ggml_type, blocks)))
        return Spread(values, tensor.shape, group, ahead=0)  # they lie among the codes

    zero = spread(_zero_points) if layout.has_offsets else None
    scale_type = FLOAT16 if layout.float16_fields else FLOAT
    return Encoded(DecodedBlocks(tensor.data, levels), _grid(layout), spread(_group_scales), zero, scale_type, group)


def _grid(layout: Layout) -> Grid:
    bits = int(layout.bits)
    if not layout.is_uniform or len(layout.levels) != 2**bits:
        return Grid(INT8, layout.levels)
    if layout.levels[0] < 0:
        return Grid(DType(0, f"INT{bits}", bits, "int", "i1"))
    return Grid(DType(0, f"UINT{bits}", bits, "uint", "i1"))


def _group_scales(codes: Codes) -> Array:
    """A group with an offset and no scale has no zero point. A scale too small to matter gives it one."""
    if codes.offsets is None:
        return codes.scales
    negligible = np.abs(codes.offsets) * np.float32(FLOAT.roundoff)
    return np.where(codes.scales == 0, negligible, codes.scales)


def _zero_points(codes: Codes) -> Array:
    assert codes.offsets is not None
    zero_points = np.zeros_like(codes.offsets)
    np.divide(-codes.offsets, _group_scales(codes), out=zero_points, where=codes.offsets != 0)
    return zero_points
