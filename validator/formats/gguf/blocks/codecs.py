"""Decoding and encoding in Python, by the gguf package. Values are float32 [blocks, weights of a block]."""

from __future__ import annotations

from functools import cache

import numpy as np

from validator.formats.gguf.file.types import BF16, F16, F32, F64, TensorType
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array


def decode(kind: TensorType, blocks: Array) -> Array:
    if kind == F32:
        return blocks.view("<f4")
    if kind == F16:
        return as_float32(blocks.view("<f2"))
    if kind == BF16:
        return (blocks.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if kind == F64:
        return blocks.view("<f8").astype(np.float32)
    from gguf import GGMLQuantizationType, dequantize

    # As one row, since the package would otherwise work through sixteen at a time.
    values: Array = dequantize(blocks.reshape(1, -1), GGMLQuantizationType(kind.code))
    return values.reshape(-1, kind.block)


def encode(kind: TensorType, values: Array) -> Array:
    """[blocks, bytes of a block]"""
    from gguf import GGMLQuantizationType, quantize

    stored: Array = quantize(values.reshape(1, -1), GGMLQuantizationType(kind.code))
    return stored.view(np.uint8).reshape(-1, kind.size)


@cache
def can_decode(kind: TensorType) -> bool:
    try:
        decode(kind, np.zeros((1, kind.size), np.uint8))
    except (NotImplementedError, ImportError):
        return False
    return True


@cache
def can_encode(kind: TensorType) -> bool:
    try:
        encode(kind, np.ones((1, kind.block), np.float32))
    except (NotImplementedError, ImportError):
        return False
    return True
