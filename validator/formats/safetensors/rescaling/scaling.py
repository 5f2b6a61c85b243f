"""A factor for each channel of a tensor, applied lazily."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from validator.tensors.lazy import Array, InMemory, Lazy, Mapped, Shape


@dataclass(frozen=True, slots=True)
class Scaling:
    """Layers that share a factor share these arrays, since a mixture of experts has tens of thousands of layers."""

    factor: Array
    tolerance: Array
    """Relative."""
    along_rows: bool = False
    divides: bool = False

    def spread(self, per_channel: Array, shape: Shape) -> Lazy:
        return InMemory(per_channel[:, None] if self.along_rows else per_channel, shape)


def scaled(values: Lazy, scalings: Sequence[Scaling]) -> Lazy:
    for scaling in scalings:
        operation = np.divide if scaling.divides else np.multiply
        values = Mapped(operation, values, scaling.spread(scaling.factor, values.shape))
    return values


def uncertainty(scaled_values: Lazy, scalings: Sequence[Scaling]) -> Lazy:
    """Give by how much each scaled value may be off."""
    tolerances = [scaling.spread(scaling.tolerance, scaled_values.shape) for scaling in scalings]
    return Mapped(_share_of, scaled_values, *tolerances)


def _share_of(values: Array, *shares: Array) -> Array:
    return np.asarray(np.abs(values) * sum(share.astype(np.float32) for share in shares))
