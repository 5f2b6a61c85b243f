"""Comparing rows of a chunk with what libggml makes of their source. Its searches are slow and vary by build."""

from __future__ import annotations

import numpy as np

from validator.formats.gguf.blocks.groups import sum_of_squares
from validator.formats.gguf.evidence.chunk import Chunk
from validator.formats.gguf.evidence.flaws import Flaw
from validator.formats.gguf.reference.libggml import Libggml
from validator.tensors.lazy import Array

# A block's L2 error in units of the reference block's. Fused multiply-add sends a search down another path, to 1.25.
REFERENCE_ERROR_RATIO = 1.5
# A reference block counts as having at least this share of plain rounding's squared error: where it happens to be
# nearly exact, a ratio to it says nothing.
LEAST_REFERENCE_SHARE = 1 / 4
# libggml is also asked about this many rows of a chunk that look wrong; if it clears them, about all.
SECOND_OPINIONS = 4


def compare_with_libggml(chunk: Chunk, library: Libggml) -> None:
    """Encode the sampled rows of an inspected chunk, and those that look wrong. Raises LibraryError."""
    plan = chunk.plan
    sampled = np.arange(-chunk.rows.start % plan.row_stride, len(chunk.rows), plan.row_stride)
    doubtful = np.setdiff1d(np.flatnonzero(chunk.flaws) // plan.blocks_per_row, sampled)
    _compare_rows(chunk, library, sampled)
    chunk.count_sample(is_reproduced=~chunk.is_differing)

    first_few = doubtful[:SECOND_OPINIONS]
    _compare_rows(chunk, library, first_few)
    if not chunk.flaws.reshape(len(chunk.rows), -1)[first_few].any():
        _compare_rows(chunk, library, doubtful[SECOND_OPINIONS:])


def _compare_rows(chunk: Chunk, library: Libggml, rows: Array) -> None:
    """Clear the blocks that libggml reproduces, whatever they look like, and flag those that are far worse than its."""
    if not len(rows):
        return
    plan = chunk.plan
    importance = None
    if plan.imatrix:
        matrix = chunk.rows.start // plan.rows_per_matrix
        importance = plan.imatrix.importance(plan.tensor.name, plan.row_length, matrix)
    indexes = (rows[:, None] * plan.blocks_per_row + np.arange(plan.blocks_per_row)).reshape(-1)
    source = chunk.blocks[indexes].widen_source().reshape(len(rows), -1)
    chunk.reference[indexes] = library.encode(plan.tensor.type, source, importance)
    differing = chunk.compare(indexes)
    chunk.tally.rows_compared += len(rows)

    same = indexes[~chunk.is_differing[indexes]]
    chunk.flaws[same] = 0
    chunk.sound_error[same] = np.fmax(chunk.sound_error[same], chunk.error[same])
    if len(differing):
        chunk.flaws[differing[_is_far_worse(chunk, differing, importance)]] |= Flaw.OFF_REFERENCE.value


def _is_far_worse(chunk: Chunk, indexes: Array, importance: Array | None) -> Array:
    blocks = chunk.blocks[indexes]
    least_error = LEAST_REFERENCE_SHARE * chunk.sound_error[indexes]
    reference = chunk.measure_reference(indexes)
    reference_error = np.fmax(chunk.baseline_error[indexes], least_error)
    # The encoders minimize an error that favours large or important weights, so that must be worse too.
    if importance is None:
        emphasis = np.abs(blocks.widen_source())
    else:
        per_row = chunk.plan.blocks_per_row
        emphasis = np.sqrt(importance.reshape(per_row, -1)[indexes % per_row])
    weighted = sum_of_squares(blocks.residual() * emphasis)
    reference_weighted = sum_of_squares(reference.residual() * emphasis)
    limit = REFERENCE_ERROR_RATIO**2
    return np.asarray(~(chunk.error[indexes] <= limit * reference_error) & ~(weighted <= limit * reference_weighted))
