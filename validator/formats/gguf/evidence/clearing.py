"""Lets a compiled kernel clear the blocks in which inspecting would find nothing. Without one, all are inspected."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from validator.formats.gguf.blocks.compiled import kernels_for
from validator.formats.gguf.blocks.differences import Differences
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.evidence import damage
from validator.formats.gguf.evidence.chunk import Batch
from validator.formats.gguf.evidence.flaws import Uncertainty
from validator.formats.gguf.evidence.plan import Encoder, Plan
from validator.formats.gguf.evidence.rounding import ties_of
from validator.formats.gguf.evidence.tally import Tally
from validator.formats.gguf.file.types import F16, GgmlType
from validator.kernels.blocks import SOURCE_TYPES, Demands, Sums, Test
from validator.kernels.operands import Unwidened
from validator.tensors.dtypes import BFLOAT16, FLOAT, FLOAT16, DType, as_float32, widen_bfloat16
from validator.tensors.lazy import Array

# How each of the types that Python encodes finds its scale.
_ENCODED = {
    "Q8_0": Test.ENCODED_ABSMAX,
    "Q4_0": Test.ENCODED_PEAK,
    "Q5_0": Test.ENCODED_PEAK,
    "Q4_1": Test.ENCODED_RANGE,
    "Q5_1": Test.ENCODED_RANGE,
}
# A share of the blocks. With more left over, a chunk is inspected whole, as some tests ask what most of it shows.
_MOST = 1 / 2


def left_to_inspect(plan: Plan, chunks: Iterable[range], cleared: Tally) -> Iterator[Batch]:
    """Give the blocks of these rows that need inspecting, in their order, and add all others to `cleared`."""
    kernels = kernels_for(plan.tensor.type)
    demands = _demands(plan.tensor.type, plan.encoder, plan.uncertainty) if kernels else None
    if kernels is None or demands is None:
        yield from (Batch.of_rows(plan, rows) for rows in chunks)
        return
    source = Unwidened.of(plan.source)
    pooled: list[Batch] = []
    for rows in chunks:
        first = rows.start * plan.blocks_per_row
        count = len(rows) * plan.blocks_per_row
        stored = plan.tensor.data.blocks(first, count)
        values, dtype = _read_source(plan, source, rows)
        values = values.reshape(count, -1)
        sums, doubtful = kernels.clear(stored, values, dtype, demands)
        is_usable = len(doubtful) <= _MOST * count and math.isfinite(sums.signal + sums.error + sums.decoded_power)
        if pooled and (not is_usable or sum(len(batch.numbers) for batch in pooled) + len(doubtful) > count):
            yield _joined(pooled)
            pooled = []
        if not is_usable:
            yield Batch(np.arange(first, first + count), stored, _widened(values, dtype), count)
            continue
        cleared.add(_tally(plan, sums, count - len(doubtful)))
        if len(doubtful):
            numbers = doubtful.astype(np.int64) + first
            pooled.append(Batch(numbers, stored[doubtful], as_float32(_widened(values[doubtful], dtype)), count))
    if pooled:
        yield _joined(pooled)


def _read_source(plan: Plan, source: Unwidened, rows: range) -> tuple[Array, DType]:
    span = (rows.start * plan.row_length, rows.stop * plan.row_length)
    if source.dtype not in (None, BFLOAT16):
        return plan.source.flat(*span), FLOAT
    values, dtype = source.typed(source.array.flat(*span))
    return (values, dtype) if dtype in SOURCE_TYPES else (values.astype(np.float32), FLOAT)


def _widened(values: Array, dtype: DType) -> Array:
    if dtype is not BFLOAT16:
        return values
    return widen_bfloat16(np.ascontiguousarray(values).reshape(-1).view(np.uint8)).reshape(values.shape)


def _joined(batches: list[Batch]) -> Batch:
    numbers, stored, source, among = zip(*batches, strict=True)
    return Batch(np.concatenate(numbers), np.concatenate(stored), np.concatenate(source), sum(among))


def _tally(plan: Plan, sums: Sums, blocks: int) -> Tally:
    tally = Tally(blocks=blocks, signal=sums.signal, error=sums.error, sound_error=sums.sound_error)
    if plan.layout and plan.layout.refits_scale:
        tally.decoded_power = sums.decoded_power
    if plan.encoder is Encoder.PYTHON:
        tally.sound_error = sums.error
        tally.differences = Differences(blocks=blocks, bits=8 * blocks * plan.tensor.type.block_bytes)
        tally.sample_blocks = tally.reproduced_blocks = blocks - sums.zero_blocks
    return tally


@cache
def _demands(ggml_type: GgmlType, encoder: Encoder | None, uncertainty: Uncertainty) -> Demands | None:
    """Say what a block must meet for inspecting it to find nothing, or None if no kernel can tell."""
    if ggml_type == F16:
        return Demands()
    if encoder and (encoder is Encoder.LIBGGML or ggml_type.name not in _ENCODED):
        return None
    layout = LAYOUTS[ggml_type.name]
    demands = Demands(
        test=Test.SIGNS_KEPT,
        refits_scale=layout.refits_scale,
        sign_changes=damage.SIGN_RUN if layout.sign_changes is None else layout.sign_changes,
        opposed_share=damage.UNRELATED_SIGN_SHARE,
        error_per_peak=damage.error_per_peak(layout),
        least_error=ggml_type.block_values * layout.underflow_error**2,
        error_ratio=damage.BLOCK_ERROR_RATIO**2,
    )
    if not layout.levels:
        return demands
    ties = ties_of(layout, uncertainty)
    demands.lowest, demands.highest, demands.code_book = ties.lowest, ties.highest, ties.code_book
    # The least slack that a tie has, without its 1% for arithmetic, which covers that of the kernel.
    demands.tie_share = FLOAT16.roundoff
    demands.tie_slack = ties.absolute + ties.underflow_error
    if encoder:
        demands.test = _ENCODED[ggml_type.name]
    else:
        demands.test = Test.NEAREST if layout.is_uniform else Test.NEAREST_IN_BOOK
    return demands
