"""Says in words and as a coarse map where a tensor differs from its source."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from validator.report.facts.weights import ErrorMap
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Shape, boxes
from validator.weights.measure import finite, power
from validator.weights.pair import Label, WeightPair
from validator.weights.verdict import Verdict

# Cells along each side of an error map.
MAP_CELLS = 32


def locate(name: str, label: Label) -> str:
    """Begin a message with the layer and the counterpart's name, where the subject does not tell them."""
    parts = []
    if label.place:
        parts.append(f"in {label.place}")
    if label.stored_name not in ("", name):
        parts.append(f"stored as {label.stored_name}")
    return ", ".join(parts) + ": " if parts else ""


def describe(pair: WeightPair, verdict: Verdict) -> str:
    """Say how much of a tensor is wrong, and show the worst place."""
    if verdict.evidence and verdict.evidence.description:
        return verdict.evidence.description
    error = verdict.deviation
    if error is None or error.worst is None:
        return "it is not a faithful quantization"
    position = list(_translate(error.worst.position, pair.stored.shape, pair.label.source_shape))
    values = f"found {_numbers(error.worst.decoded)}, expected {_numbers(error.worst.expected)}"
    if isinstance(pair.stored, Encoded) and pair.stored.scale is None:
        bits = f", in {_differing_bits(pair):,} of their bits" if pair.must_be_identical else ""
        return f"{error.off:,} of {error.codes.total:,} values differ{bits}; at {position}: {values}"
    bad = error.blocks.far or error.blocks.off
    quality = "" if verdict.sqnr_db is None or math.isinf(verdict.sqnr_db) else f", SQNR {verdict.sqnr_db:.1f} dB"
    return (
        f"{bad:,} of {error.blocks.total:,} blocks ({bad / error.blocks.total:.1%}) are bad, "
        f"up to {error.max_steps:.3g} steps off where rounding allows 0.5{quality}; "
        f"the worst is at {position}: {values}"
    )


def _translate(position: Shape, shape: Shape, other: Shape | None) -> Shape:
    """Give the same element's position under another shape of the same size."""
    if other is None or math.prod(other) != math.prod(shape) or not position:
        return position
    return tuple(map(int, np.unravel_index(np.ravel_multi_index(position, shape), other)))


def _numbers(values: Sequence[float]) -> str:
    digits = 8 if len(values) == 1 else 4
    return "[" + ", ".join(f"{value:.{digits}g}" for value in values) + "]"


def _differing_bits(pair: WeightPair) -> int:
    total = 0
    for stored, expected in zip(pair.stored.values().chunks(), pair.expected.chunks(), strict=True):
        ours, theirs = (np.frombuffer(each.astype(stored.dtype).tobytes(), np.uint8) for each in (stored, expected))
        total += int(np.bitwise_count(ours ^ theirs).sum())
    return total


def error_map(pair: WeightPair, verdict: Verdict) -> ErrorMap:
    """Cut the tensor, as a matrix, into a grid. Each cell gets its RMS error over the RMS of the whole source."""
    shape = pair.stored.shape
    columns = shape[-1] if shape else 1
    matrix = (pair.size // columns, columns)
    decoded = pair.stored.values().reshaped(matrix)
    expected = pair.expected.reshaped(matrix)
    grid = tuple(min(MAP_CELLS, size) for size in matrix)
    noise = np.zeros(grid)
    counts = np.zeros(grid)
    signal = 0.0
    for box in boxes(matrix):
        source = expected.full(box).astype(np.float64)
        found = decoded.full(box)
        signal += power(finite(source))
        squares = np.where(found == source, 0, np.square(found - source))
        cells = []
        sizes = []
        for axis, span in enumerate(box):
            cell_of = np.arange(*span) * grid[axis] // matrix[axis]
            numbers, starts, size = np.unique(cell_of, return_index=True, return_counts=True)
            squares = np.add.reduceat(squares, starts, axis)
            cells.append(numbers)
            sizes.append(size)
        noise[np.ix_(*cells)] += squares
        counts[np.ix_(*cells)] += np.outer(*sizes)
    ratios = np.sqrt(noise / counts / np.float64(signal / pair.size))
    worst = _worst_value(verdict, shape)
    return ErrorMap(
        shape=shape,
        cells=tuple(tuple(map(_three_digits, row)) for row in ratios.tolist()),
        worst=None if worst is None else divmod(worst, columns),
        is_local=verdict.local,
    )


def _worst_value(verdict: Verdict, shape: Shape) -> int | None:
    """Give the flat index of the value that `describe` names."""
    if verdict.evidence and verdict.evidence.description:
        return verdict.evidence.worst_value
    if verdict.deviation and verdict.deviation.worst and len(verdict.deviation.worst.position) == len(shape) > 0:
        return int(np.ravel_multi_index(verdict.deviation.worst.position, shape))
    return None


def _three_digits(value: float) -> float | None:
    return float(f"{value:.3g}") if math.isfinite(value) else None
