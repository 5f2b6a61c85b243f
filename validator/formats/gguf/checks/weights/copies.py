"""Tensors that lost no precision, and must therefore equal their source bit for bit."""

from __future__ import annotations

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
from validator.weights.pair import BlockEvidence


def is_copy(tensor: TensorInfo, expectation: Expectation) -> bool:
    """Tell whether the tensor's type holds its source exactly: the same type, or a wider one than a checkpoint's."""
    stored = tensor.type.dtype
    source = expectation.dtype
    if stored == source or not tensor.size:
        return True
    return stored.is_float and stored.bits > source.bits and not expectation.is_conversion


def compare_copy(tensor: TensorInfo, expectation: Expectation) -> BlockEvidence:
    """A copy must equal its source or a sound alternative. If it does not, say how it differs from the nearest."""
    changes = []
    for values in expectation.sound_values:
        change = _change(tensor, values, expectation.margin)
        if change is None:
            return BlockEvidence(signal=0, noise=0, blocks=tensor.block_count, identical=True)
        changes.append(change)
    damaged, difference = min(changes)
    lead = "it is still {}" if tensor.type.dtype == expectation.dtype else "{} can hold its source exactly"
    description = f"{lead.format(tensor.type.name)}, but {difference}"
    return BlockEvidence(signal=0, noise=0, blocks=tensor.block_count, damaged=damaged, description=description)


def _change(tensor: TensorInfo, values: Lazy, margin: Margin) -> tuple[int, str] | None:
    """Count the blocks that differ, and describe them."""
    ggml_type = tensor.type
    total = Differences()
    first = ""
    for found in tensor.block_chunks():
        expected = _as_blocks(values, ggml_type, total.blocks, len(found))
        if any(margin):
            is_close = np.isclose(codecs.decode(ggml_type, found), codecs.decode(ggml_type, expected), *margin)
            expected = np.where(is_close, found, expected)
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
    return (total.differing_blocks, f"{blocks} {ggml_type.unit} differ, in {bits} bits; the first is {first}")


def _as_blocks(values: Lazy, ggml_type: GgmlType, first: int, count: int) -> Array:
    """Give the bytes that a run of blocks should have."""
    source = values.tensor if isinstance(values, DecodedBlocks) else values
    if isinstance(source, Tensor) and source.dtype == ggml_type.dtype:
        return source.blocks(first, count)
    return codecs.encode(ggml_type, values.flat(first, first + count))


def _show(ggml_type: GgmlType, block: Array) -> str:
    if ggml_type.is_float:
        return f"{codecs.decode(ggml_type, block[None])[0, 0]:.9g}"
    return block.tobytes()[:SHOWN_BYTES].hex()
