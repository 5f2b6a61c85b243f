"""Tensors that lost no precision, and must therefore equal their source bit for bit."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import Differences, compare, share
from validator.formats.gguf.checks.weights.wording import SHOWN_BYTES
from validator.formats.gguf.expected import Expectation
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.formats.gguf.file.types import GgmlType
from validator.tensors.computed import Margin
from validator.tensors.lazy import Array, Lazy
from validator.tensors.tensor import DecodedBlocks, Tensor


class Change(NamedTuple):
    blocks: int
    description: str


def is_copy(tensor: TensorInfo, expectation: Expectation) -> bool:
    """Tell whether the tensor's type holds its source exactly: the same type, or a wider one than a checkpoint's."""
    stored = tensor.type.dtype
    source = expectation.dtype
    if stored == source or not tensor.size:
        return True
    return stored.is_float and stored.bits > source.bits and not expectation.is_conversion


def describe_change(tensor: TensorInfo, expectation: Expectation) -> Change | None:
    """Say how a copy differs from its source; None if it equals that or a sound alternative."""
    changes = []
    for values in expectation.sound_values:
        change = _change(tensor, values, expectation.margin)
        if change is None:
            return None
        changes.append(change)
    least = min(changes)
    if tensor.type.dtype == expectation.dtype:
        return Change(least.blocks, f"it is still {tensor.type.name}, but {least.description}")
    return Change(least.blocks, f"{tensor.type.name} can hold its source exactly, but {least.description}")


def _change(tensor: TensorInfo, values: Lazy, margin: Margin) -> Change | None:
    ggml_type = tensor.type
    total = Differences()
    first = ""
    for found in tensor.block_chunks():
        expected = _as_blocks(values, ggml_type, total.blocks, len(found))
        if any(margin):
            expected = _accept_close(ggml_type, found, expected, margin)
        differences, differing = compare(found, expected)
        if len(differing) and not first:
            at = int(differing[0])
            shown = f"{_show(ggml_type, found[at])} for {_show(ggml_type, expected[at])} in the source"
            first = f"{tensor.locate(total.blocks + at)}, which is {shown}"
        total += differences
    if not first:
        return None
    blocks = share(total.differing_blocks, total.blocks)
    bits = share(total.differing_bits, total.bits)
    return Change(total.differing_blocks, f"{blocks} {ggml_type.unit} differ, in {bits} bits; the first is {first}")


def _as_blocks(values: Lazy, ggml_type: GgmlType, first: int, count: int) -> Array:
    """Give the bytes that a run of blocks should have."""
    source = values.tensor if isinstance(values, DecodedBlocks) else values
    if isinstance(source, Tensor) and source.dtype == ggml_type.dtype:
        return source.blocks(first, count)
    return codecs.encode(ggml_type, values.flat(first, first + count))


def _accept_close(ggml_type: GgmlType, found: Array, expected: Array, margin: Margin) -> Array:
    is_close = np.isclose(codecs.decode(ggml_type, found), codecs.decode(ggml_type, expected), *margin)
    return np.where(is_close, found, expected)


def _show(ggml_type: GgmlType, block: Array) -> str:
    if ggml_type.is_float:
        return f"{codecs.decode(ggml_type, block[None])[0, 0]:.9g}"
    return block.tobytes()[:SHOWN_BYTES].hex()
