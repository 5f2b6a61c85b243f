"""Many tiny weights of one form are checked as one array, since for each alone the calls cost more than the work."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from validator.formats.onnx.checks.weights.assessment import Assessment
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.match.operands import Operand, Role
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import CHUNK, Array
from validator.tensors.tensor import Tensor
from validator.weights.decide import State, Verdict
from validator.weights.measure import sqnr

WORTHWHILE = 16


def _tensors(operand: Operand) -> list[Tensor] | None:
    """Source, codes, scale and any zero point, if all are in memory and a plain DequantizeLinear joins them."""
    source, found = operand.source, operand.found
    if operand.role is not Role.WEIGHT or operand.how or source.links or found is None or found.links != 1:
        return None
    site = found.site
    if site is None or site.node.op != "DequantizeLinear" or site.block or site.scale is None:
        return None
    values = (source.stored, found.stored, site.scale, site.zero_point)
    tensors = [value.tensor for value in values if value and value.tensor and isinstance(value.tensor.payload, bytes)]
    return tensors if len(tensors) == 3 + bool(site.zero_point) else None


def exactly_rounded(operands: Sequence[Operand]) -> dict[Operand, Assessment]:
    """The assessments of those that are exactly rounded, with nothing clipped. The others take the usual way."""
    groups: dict[Hashable, list[tuple[Operand, list[Tensor]]]] = {}
    for operand in operands:
        if (tensors := _tensors(operand)) and operand.found and operand.found.site:
            form = (operand.found.site.axis, *[(tensor.dtype.code, tensor.shape) for tensor in tensors])
            groups.setdefault(form, []).append((operand, tensors))
    large = (group for group in groups.values() if len(group) >= WORTHWHILE)
    return {result.operand: result for group in large for result in _assess(group)}


def _assess(group: list[tuple[Operand, list[Tensor]]]) -> Iterator[Assessment]:
    first, (source, codes, scale, *zero) = group[0]
    try:
        comparison = Assessment(first).compare()[1]
    except DECODE_ERRORS:
        return
    shares = comparison.found.group
    plain = source.dtype is scale.dtype is FLOAT and all(
        t.dtype.is_integer and 8 <= t.dtype.bits <= 16 for t in (codes, *zero)
    )
    if not (plain and shares and comparison.found.shape == source.shape == codes.shape) or (
        zero and zero[0].size != scale.size
    ):
        return
    counts = [size // share for size, share in zip(source.shape, shares, strict=True)]
    step = max(1, CHUNK // source.size)
    for batch in (group[start : start + step] for start in range(0, len(group), step)):
        expected, stored, scales, *zeros = (
            _stacked([tensors[index] for _, tensors in batch]).reshape(
                len(batch), *(counts if index > 1 else source.shape)
            )
            for index in range(3 + len(zero))
        )
        error = (stored - (zeros[0] if zeros else 0)) * scales - expected
        steps = np.abs(error / scales).reshape(len(batch), -1).max(1)
        signals, noises = (np.square(part).reshape(len(batch), -1).sum(1).tolist() for part in (expected, error))
        for (operand, _), most, signal, noise in zip(batch, steps.tolist(), signals, noises, strict=True):
            if most <= comparison.limit:
                yield Assessment(operand, Verdict(State.EXACT, sqnr(signal, noise), most))


def _stacked(tensors: list[Tensor]) -> Array:
    joined = b"".join([tensor.payload for tensor in tensors if isinstance(tensor.payload, bytes)])
    return np.frombuffer(joined, tensors[0].dtype.numpy).astype(np.float32)
