"""A few values of each tensor, by which a model can be told from others without reading it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, Box

# Two unrelated runs of this length correlate above 0.9 about twice in a million tries.
RUN_LENGTH = 16
# Several times the tensors of the largest dense models.
MAX_SAMPLES = 4000
# Folding and fusing round a float32 value a few times, so its last bits are not trusted.
TRUSTED_MANTISSA_BITS = 18


@dataclass(frozen=True)
class Run:
    """The start of a tensor's first row or first column.

    One of the two survives what converters do: transposing, permuting or joining rows, and scaling channels.
    """

    values: Array
    step: float
    """The distance between neighbouring values that the storage can hold there."""


@dataclass(frozen=True)
class Sample:
    runs: tuple[Run, ...]
    is_quantized: bool
    corner: Run | None = None
    """The start of a matrix's first rows, as a square. Factors on both its rows and its columns leave no run alone."""


@dataclass(frozen=True)
class Sketch:
    interface: Hashable
    """Equal for a model and a source of its own format, such as the names of its inputs and outputs."""
    structure: Hashable
    """Equal for one float model at two precisions."""
    samples: tuple[Sample, ...]
    is_quantized: bool


def float_run(values: Array, mantissa_bits: int) -> Run:
    step = float(np.abs(values).max()) * 2.0 ** -min(mantissa_bits, TRUSTED_MANTISSA_BITS)
    return Run(values.astype(np.float64), step)


def sample_of(tensor: Encoded) -> Sample:
    """Read the runs of a tensor. Axes after the first count as one."""
    if len(tensor.shape) > 2:
        tensor = tensor.reshaped((tensor.shape[0], prod(tensor.shape[1:])))
    runs = tuple(_run(tensor, box) for box in _boxes(tensor.shape))
    corner = _run(tensor, ((0, RUN_LENGTH),) * 2) if len(runs) == 2 else None
    return Sample(runs, is_quantized=not tensor.is_float, corner=corner)


def _boxes(shape: tuple[int, ...]) -> Iterator[Box]:
    for axis, length in enumerate(shape):
        if length >= RUN_LENGTH and 0 not in shape:
            box = [(0, 1)] * len(shape)
            box[axis] = (0, RUN_LENGTH)
            yield tuple(box)


def _run(tensor: Encoded, box: Box) -> Run:
    values = tensor.decode(box).ravel()
    if tensor.is_float:
        return float_run(values, tensor.grid.dtype.mantissa)
    steps = tensor.grid.gap(tensor.codes.full(box).astype(np.float64))
    if tensor.scale is not None:
        steps = steps * tensor.scale.full(box)
    return Run(values.astype(np.float64), root_mean_square(steps))


def root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
