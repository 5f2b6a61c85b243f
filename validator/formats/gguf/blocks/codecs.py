"""Decoding and encoding in Python. Blocks are uint8 [blocks, bytes of a block], values float32 [blocks, weights]."""

from __future__ import annotations

from functools import cache, partial

import numpy as np

from validator.formats.gguf.blocks.encoders import ENCODERS
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.file.types import BF16, GgmlType
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array, Lazy
from validator.tensors.tensor import DecodedBlocks


def decode(ggml_type: GgmlType, blocks: Array) -> Array:
    if ggml_type == BF16:
        widened: Array = np.left_shift(blocks.view("<u2"), 16, dtype=np.uint32)
        return widened.view(np.float32)
    if not ggml_type.is_quantized:
        return as_float32(blocks.view(ggml_type.dtype.numpy))
    layout = LAYOUTS.get(ggml_type.name)
    if layout and layout.unpack:
        return layout.unpack(blocks).decode()
    from gguf import GGMLQuantizationType, dequantize

    # As one row, since the package would otherwise work through sixteen at a time.
    values: Array = dequantize(blocks.reshape(1, -1), GGMLQuantizationType(ggml_type.code))
    return values.reshape(-1, ggml_type.block_values)


def values_of(tensor: TensorInfo) -> Lazy:
    """View the values of a readable tensor whose type can be decoded."""
    if tensor.type.is_quantized:
        return DecodedBlocks(tensor.data, partial(decode, tensor.type))
    return tensor.data


def encode(ggml_type: GgmlType, values: Array, as_read: Array | None = None) -> Array:
    """Encode as llama.cpp does without an importance matrix. Raises NotImplementedError for the K and IQ types.

    `as_read` may give the same values in float16, to save time.
    """
    if ggml_type.name in ENCODERS:
        values = values.reshape(-1, ggml_type.block_values)
        return ENCODERS[ggml_type.name](values, values if as_read is None else as_read)
    if not ggml_type.is_quantized and ggml_type != BF16:
        stored = np.ascontiguousarray(values, ggml_type.dtype.numpy).reshape(-1)
    else:
        from gguf import GGMLQuantizationType, quantize

        stored = quantize(values.reshape(1, -1), GGMLQuantizationType(ggml_type.code))
    return stored.view(np.uint8).reshape(-1, ggml_type.block_bytes)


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
