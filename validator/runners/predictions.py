"""Compares what two language models made of the same passages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from validator.runners.divergence import NO_TOKEN, Divergence
from validator.runners.logits import Logits
from validator.runners.metrics import Difference, Tolerance
from validator.tensors.dtypes import BFLOAT16
from validator.tensors.lazy import Array

# A power ratio of two bits. Rounding adds about as much error in each block, where a fault adds its own in one.
DEPARTURE = 16
# A share of the state's power, at which nothing is left of it.
UNRELATED = 1.0


def divergence(reference: Sequence[Logits], other: Sequence[Logits]) -> Divergence:
    result = Divergence()
    for expected, found, following in _aligned(reference, other):
        result.add(expected, found, following)
    return result


def difference(reference: Sequence[Logits], other: Sequence[Logits], tolerance: Tolerance | None) -> Difference:
    result = Difference(tolerance)
    for expected, found, _ in _aligned(reference, other):
        result.add(expected, found)
    result.shape = (1, len(reference[0].tokens), reference[0].width)
    return result


def cost_of_scaling(logits: Sequence[Logits], error: float) -> Divergence:
    """Give the divergence that a relative error in all logits causes."""
    result = Divergence()
    for passage in logits:
        for rows in passage.rows(passage.rows_in_chunk):
            result.add(rows, (rows - rows.max(-1, keepdims=True)) * np.float32(1 + error))
    return result


def _aligned(reference: Sequence[Logits], other: Sequence[Logits]) -> Iterator[tuple[Array, Array, Array]]:
    """Yield a few rows of each at a time, with the tokens that follow them.

    A converter may cut off the rows with which a vocabulary is padded, and llama.cpp masks the tokens that a model must
    never give. Neither kind is compared.
    """
    for first, second in zip(reference, other, strict=True):
        width = min(first.width, second.width)
        count = first.rows_in_chunk
        following = np.array([*first.tokens[1:], NO_TOKEN])
        for index, (expected, found) in enumerate(zip(first.rows(count), second.rows(count), strict=True)):
            expected, found = expected[:, :width], found[:, :width]
            if found.min() == -np.inf and np.isfinite(found.max()):
                expected = np.where((found == -np.inf).all(0), -np.inf, expected)
            yield expected, found, following[index * count : (index + 1) * count]


def has_nan(logits: Sequence[Logits]) -> bool:
    return any(np.isnan(rows).any() for passage in logits for rows in passage.rows(passage.rows_in_chunk))


def first_not_finite(states: Mapping[str, Path]) -> str | None:
    return next((name for name, path in states.items() if not np.isfinite(np.load(path)).all()), None)


def first_departure(reference: Mapping[str, Path], other: Mapping[str, Path]) -> str | None:
    """Name the first block that adds far more error to its state than the others do, if one does."""
    names = [name for name in reference if name in other]
    errors = np.array([_relative_error(np.load(reference[name]), np.load(other[name])) for name in names])
    added = np.diff(errors, prepend=0)
    for index, name in enumerate(names):
        others = np.abs(np.delete(added, index))
        usual = np.median(others) if others.size else np.inf
        is_large_part = added[index] > max(errors.max() / DEPARTURE, BFLOAT16.roundoff**2)
        if errors[index] >= UNRELATED or (is_large_part and added[index] > DEPARTURE * usual):
            return name
    return None


def _relative_error(reference: Array, other: Array) -> float:
    """Each position counts alike, though the first often has a state a thousand times as large."""
    if reference.shape != other.shape:
        return UNRELATED
    signal = np.square(reference, dtype=np.float64).sum(-1)
    error = np.square(other - reference, dtype=np.float64).sum(-1)
    return float(np.mean(np.fmin(UNRELATED, error / np.maximum(signal, np.finfo(np.float32).tiny))))
