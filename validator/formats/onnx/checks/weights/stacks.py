"""Many tiny weights of one form are checked as one array, since for each alone the calls cost more than the work."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.weights.assessment import Measured, pair_of
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.match.operands import Operand, Role
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import CHUNK, Array, Shape
from validator.tensors.tensor import Tensor
from validator.weights.blocks import block_counts
from validator.weights.measure import GridComparison, sqnr
from validator.weights.screen import nearest_limit
from validator.weights.verdict import State, Verdict

# Weights. Fewer of one form are quicker one by one.
WORTHWHILE = 16


class _Plain(NamedTuple):
    """A weight behind a plain DequantizeLinear, with all of its tensors in memory."""

    operand: Operand
    source: Tensor
    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    axis: int | None


def exactly_rounded(operands: Sequence[Operand]) -> dict[Operand, Measured]:
    """Measure the weights that are exactly rounded, with nothing clipped. The others must take the usual way."""
    groups: dict[Hashable, list[_Plain]] = {}
    for operand in operands:
        if plain := _as_plain(operand):
            tensors = filter(None, (plain.source, plain.codes, plain.scale, plain.zero))
            form = (plain.axis, *[(tensor.dtype.code, tensor.shape) for tensor in tensors])
            groups.setdefault(form, []).append(plain)
    large = (group for group in groups.values() if len(group) >= WORTHWHILE and _has_usual_types(group[0]))
    return {result.operand: result for group in large for result in _measure(group)}


def _as_plain(operand: Operand) -> _Plain | None:
    found = operand.found
    if operand.role is not Role.WEIGHT or operand.how or operand.source.links:
        return None
    if found is None or found.links != 1 or found.site is None:
        return None
    site = found.site
    if site.node.op != "DequantizeLinear" or site.block or site.scale is None:
        return None
    tensors = []
    for value in filter(None, (operand.source.stored, found.stored, site.scale, site.zero_point)):
        if value.tensor is None or not isinstance(value.tensor.payload, bytes):
            return None
        tensors.append(value.tensor)
    source, codes, scale, *zero = tensors
    return _Plain(operand, source, codes, scale, zero[0] if zero else None, site.axis)


def _has_usual_types(plain: _Plain) -> bool:
    if plain.source.dtype is not FLOAT or plain.scale.dtype is not FLOAT:
        return False
    if plain.zero is not None and plain.zero.size != plain.scale.size:
        return False
    integers = filter(None, (plain.codes, plain.zero))
    return all(tensor.dtype.is_integer and tensor.dtype.bits in (8, 16) for tensor in integers)


def _measure(group: list[_Plain]) -> Iterator[Measured]:
    first = group[0]
    try:
        comparison = GridComparison(pair_of(first.operand))
    except DECODE_ERRORS:
        return
    shape = first.source.shape
    if not comparison.stored.group or not comparison.shape == shape == first.codes.shape:
        return
    scale_shape = block_counts(shape, comparison.stored.group)
    limit = nearest_limit(comparison)
    batch_size = max(1, CHUNK // first.source.size)
    for start in range(0, len(group), batch_size):
        yield from _measure_batch(group[start : start + batch_size], scale_shape, limit)


def _measure_batch(batch: list[_Plain], scale_shape: Shape, limit: float) -> Iterator[Measured]:
    shape = batch[0].source.shape
    expected = _stacked([plain.source for plain in batch], shape)
    codes = _stacked([plain.codes for plain in batch], shape)
    scales = _stacked([plain.scale for plain in batch], scale_shape)
    if zeros := [plain.zero for plain in batch if plain.zero]:
        codes -= _stacked(zeros, scale_shape)
    error = codes * scales - expected
    max_steps = np.abs(error / scales).reshape(len(batch), -1).max(1).tolist()
    signals, noises = (np.square(part).reshape(len(batch), -1).sum(1).tolist() for part in (expected, error))
    for plain, steps, signal, noise in zip(batch, max_steps, signals, noises, strict=True):
        if steps <= limit:
            yield Measured(plain.operand, Verdict(State.EXACT, sqnr(signal, noise), steps))


def _stacked(tensors: list[Tensor], shape: Shape) -> Array:
    joined = b"".join([tensor.payload for tensor in tensors if isinstance(tensor.payload, bytes)])
    return np.frombuffer(joined, tensors[0].dtype.numpy).astype(np.float32).reshape(len(tensors), *shape)
