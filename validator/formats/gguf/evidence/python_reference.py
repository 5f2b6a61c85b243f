"""Comparing a chunk with the Python encoders' bytes. They search nothing, so builds differ only in ties."""

from __future__ import annotations

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import compare
from validator.formats.gguf.blocks.layouts import Layout
from validator.formats.gguf.evidence.chunk import Chunk
from validator.formats.gguf.evidence.flaws import Flaw
from validator.formats.gguf.file.types import F16, GgmlType
from validator.tensors.dtypes import FLOAT16
from validator.tensors.lazy import Array

# float32 arithmetic in another order moves a scale by a few units in the last place, before it is stored.
SCALE_WOBBLE = 2.0**-20
# Blocks. Encoding this few again costs nothing, whatever their share of the chunk.
FEW_BLOCKS = 8


def compare_with_python(chunk: Chunk) -> None:
    """Compare the whole chunk with its reference, and inspect only the blocks that differ."""
    plan = chunk.plan
    if plan.may_have_underflowed and plan.can_reproduce:
        _allow_underflow(chunk)
    differing = chunk.compare(slice(None))
    if len(differing):
        chunk.inspect(differing)
        chunk.measure_reference(differing)
        if plan.layout and plan.can_reproduce:
            chunk.flaws[_with_other_scales(chunk, plan.layout, differing)] |= Flaw.OFF_REFERENCE.value
    chunk.count_sample(is_reproduced=chunk.flaws == 0)


def _is_most_of(chunk: Chunk, indexes: Array) -> bool:
    """Where most blocks differ nothing is demanded exactly, and encoding them again would be wasted."""
    return len(indexes) > max(chunk.among // 2, FEW_BLOCKS)


def _allow_underflow(chunk: Chunk) -> None:
    """Take as a block's reference the encoding of its source by way of F16, if that is what the file holds."""
    stored = chunk.blocks.stored
    _, differing = compare(stored, chunk.reference)
    if not len(differing) or _is_most_of(chunk, differing):
        return
    by_way_of_f16 = codecs.encode(chunk.plan.tensor.type, codecs.round_to(F16, chunk.blocks[differing].widen_source()))
    matching = differing[(by_way_of_f16 == stored[differing]).all(axis=1)]
    chunk.reference[matching] = stored[matching]


def _with_other_scales(chunk: Chunk, layout: Layout, differing: Array) -> Array:
    """Pick the blocks whose scale or offset is not the reference's, not even for a source that is a hair off."""
    suspects = differing[chunk.error[differing] > 0]  # a block that is exact may be so with any scale
    if len(suspects):
        suspects = suspects[_scales_differ(chunk, layout, suspects, chunk.reference[suspects])]
    wobble = SCALE_WOBBLE
    if not layout.float16_fields:  # a power of two also jumps where rounding the source reached the next one
        wobble += chunk.plan.uncertainty.relative
    for factor in (1 - wobble, 1 + wobble):
        if len(suspects) and not _is_most_of(chunk, suspects):
            reference = codecs.encode(chunk.blocks.type, chunk.blocks[suspects].widen_source() * np.float32(factor))
            suspects = suspects[_scales_differ(chunk, layout, suspects, reference)]
    return np.asarray(suspects)


def _scales_differ(chunk: Chunk, layout: Layout, indexes: Array, reference: Array) -> Array:
    found = _scale_magnitudes(chunk.blocks.type, chunk.blocks.stored[indexes])
    expected = _scale_magnitudes(chunk.blocks.type, reference)
    allowed = np.zeros_like(expected)
    if chunk.plan.uncertainty.absolute >= FLOAT16.underflow:
        # A subnormal scale moves by a unit if the weight behind it was rounded to F16 on one side only.
        allowed[expected < 2.0**FLOAT16.min_exponent] = 2 * layout.scale_underflow
    return np.asarray(~(np.abs(found - expected) <= allowed).all(axis=1))


def _scale_magnitudes(ggml_type: GgmlType, stored: Array) -> Array:
    """Give each block's scales and offsets without their signs, which a tie between two peaks decides."""
    codes = codecs.unpack(ggml_type, stored)
    return np.asarray(np.abs(np.hstack([part for part in (codes.scales, codes.offsets) if part is not None])))
