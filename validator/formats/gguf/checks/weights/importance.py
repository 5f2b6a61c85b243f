"""What an importance matrix did to a GGUF model: whether it changed any block, and the error where it counts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.packing import float16_at
from validator.formats.gguf.blocks.searches import PLAIN_SCALES
from validator.formats.gguf.evidence.chunk import Batch
from validator.formats.gguf.evidence.plan import Plan
from validator.formats.gguf.file.imatrix import Imatrix
from validator.formats.gguf.file.reader import EMBEDDING, OUTPUT
from validator.report import Finding, plural
from validator.report.facts.weights import TensorRow
from validator.rules import gguf as rules
from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import boxes
from validator.weights.measure import sqnr

# Blocks of each tensor that are looked at.
SAMPLE_BLOCKS = 32
# Share of them. The plain encoder gives nearly all scales again, in any build. With a matrix, a float16 scale stays
# the same only by chance.
MOST = 1 / 2


def unused_matrix(plans: Iterable[Plan], subject: str) -> Iterator[Finding]:
    """Report a file that records an importance matrix, if no tensor that can tell shows a trace of one."""
    plain = 0
    for plan in plans:
        if plan.tensor.name in (EMBEDDING, OUTPUT) or not (plan.layout and plan.layout.uses_imatrix):
            continue
        share = _share_with_plain_scales(plan) if plan.source.shape == plan.tensor.shape else None
        if share is not None and share <= MOST:
            return
        plain += share is not None
    if plain:
        message = f"it names an importance matrix, but {plural(plain, 'tensor')} have the scales of plain rounding"
        yield rules.IMATRIX_UNUSED.at(subject, f"{message}, and none shows another")


def _share_with_plain_scales(plan: Plan) -> float | None:
    """Compare the scales of some blocks in the middle with the plain encoder's; None if those cannot be had."""
    ggml_type = plan.tensor.type
    assert plan.layout is not None
    if ggml_type.name not in PLAIN_SCALES and not codecs.can_encode(ggml_type):
        return None
    middle = len(plan.rows) // 2
    batch = Batch.of_rows(plan, plan.rows[middle : middle + -(-SAMPLE_BLOCKS // plan.blocks_per_row)])
    source = as_float32(batch.source)
    if ggml_type.name in PLAIN_SCALES:
        plain = PLAIN_SCALES[ggml_type.name](source).astype(np.float16)
    else:
        plain = float16_at(codecs.encode(ggml_type, source), 0)[:, 0]
    stored = float16_at(batch.stored, plan.layout.float16_fields[0])[:, 0]
    tells = np.isfinite(plain) & (plain != 0)
    return float(np.mean(np.abs(stored[tells]) == np.abs(plain[tells]))) if tells.any() else None


def with_weighted_sqnr(rows: Iterable[TensorRow], plans: Mapping[str, Plan], imatrix: Imatrix) -> Iterator[TensorRow]:
    """Add to the row of each sound tensor that the matrix covers its SQNR with every column weighted."""
    for row in rows:
        plan = plans.get(row.name)
        is_measured = plan and row.sqnr_db is not None and plan.source.shape == plan.tensor.shape
        if plan and is_measured and imatrix.covers(row.name, plan.tensor.row_length, plan.matrices):
            row = replace(row, weighted_sqnr_db=_weighted_sqnr(plan, imatrix))
        yield row


def _weighted_sqnr(plan: Plan, imatrix: Imatrix) -> float | None:
    tensor = plan.tensor
    shape = (plan.matrices, tensor.size // plan.matrices // tensor.row_length, tensor.row_length)
    source = plan.source.reshaped(shape)
    decoded = codecs.values_of(tensor).reshaped(shape)
    signal = noise = 0.0
    for box in boxes(shape):
        matrices, _, columns = box
        importance = [imatrix.importance(tensor.name, shape[2], each) for each in range(*matrices)]
        weights = np.array(importance, np.float64)[:, slice(*columns)]
        expected = as_float32(source.full(box))
        error = expected - decoded.full(box)
        signal += float(np.vdot(np.einsum("mrc,mrc->mc", expected, expected), weights))
        noise += float(np.vdot(np.einsum("mrc,mrc->mc", error, error), weights))
    found = sqnr(signal, noise)
    return round(found, 2) if found is not None and noise else None
