"""Decoding and encoding in Python. Blocks are uint8 [blocks, bytes of a block], values float32 [blocks, weights]."""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from validator.formats.gguf.blocks.compiled import kernels_for
from validator.formats.gguf.blocks.encoders import start_encoding
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.blocks.packing import Codes, look_up
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.file.types import BF16, F64, GgmlType
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array, Lazy
from validator.tensors.tensor import DecodedBlocks


def unpack(ggml_type: GgmlType, blocks: Array) -> Codes:
    """Give the codes and scales of a type that has scalar codes, or that a kernel knows."""
    layout = LAYOUTS[ggml_type.name]
    kernels = kernels_for(ggml_type)
    if kernels is None:
        assert layout.unpack is not None
        return layout.unpack(blocks)
    levels, scales, offsets = kernels.unpack(blocks)
    if layout.levels and not layout.is_uniform:
        levels = look_up(levels, layout.levels)
    return Codes(levels, scales, offsets if layout.has_offsets else None)


def decode(ggml_type: GgmlType, blocks: Array) -> Array:
    if ggml_type == BF16:
        widened: Array = np.left_shift(blocks.view("<u2"), 16, dtype=np.uint32)
        return widened.view(np.float32)
    if not ggml_type.is_quantized:
        return as_float32(blocks.view(ggml_type.dtype.numpy))
    layout = LAYOUTS.get(ggml_type.name)
    if layout and (layout.unpack or kernels_for(ggml_type)):
        return unpack(ggml_type, blocks).decode()
    from gguf import GGMLQuantizationType, dequantize

    # As one row, since the package would otherwise work through sixteen at a time.
    values: Array = dequantize(blocks.reshape(1, -1), GGMLQuantizationType(ggml_type.code))
    return values.reshape(-1, ggml_type.block_values)


def values_of(tensor: TensorInfo) -> Lazy:
    """View the values of a readable tensor whose type can be decoded."""
    if tensor.type.is_quantized:
        return DecodedBlocks(tensor.data, partial(decode, tensor.type))
    return tensor.data


def encode(ggml_type: GgmlType, values: Array) -> Array:
    """Encode as llama.cpp does without an importance matrix. Raises NotImplementedError for the K and IQ types."""
    if ggml_type.dtype.is_integer or ggml_type == F64:  # float32 cannot hold all their values
        return np.ascontiguousarray(values, ggml_type.dtype.numpy).reshape(-1, 1).view(np.uint8)
    source = np.ascontiguousarray(as_float32(values)).reshape(-1, ggml_type.block_values)
    encoding = start_encoding(ggml_type, source)
    encoding.round(slice(None), source)
    return encoding.blocks()


def round_to(float_type: GgmlType, values: Array) -> Array:
    """Give what is left of values that were stored as a narrower float type."""
    return decode(float_type, encode(float_type, values)).reshape(values.shape)


@cache
def can_decode(ggml_type: GgmlType) -> bool:
    try:
        decode(ggml_type, np.zeros((1, ggml_type.block_bytes), np.uint8))
    except (NotImplementedError, ImportError):
        return False
    return True


@cache
def can_encode(ggml_type: GgmlType) -> bool:
    try:
        encode(ggml_type, np.ones((1, ggml_type.block_values), np.float32))
    except (NotImplementedError, ImportError):
        return False
    return True
