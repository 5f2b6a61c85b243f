"""Rounding an activation as a quantized model's runtime does."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from validator.runners.metrics import RangeUsage
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Array


@dataclass(frozen=True)
class StaticRange:
    """What calibration fixed for an activation."""

    name: str
    """Of the tensor that holds the scale."""
    scale: Array
    zero: float = 0.0


@dataclass(frozen=True)
class Rounding:
    """Divide by the static scale, then by the scale of each group, then round to the grid. Either scale may lack."""

    grid: Grid
    static: StaticRange | None = None
    group: int | None = None
    """So many neighbours share a scale that fits their largest. A whole row does, if this does not divide it."""
    group_scales: Grid | None = None
    """What those scales are rounded to."""

    def new_usage(self) -> RangeUsage:
        """Start the statistics of the static range."""
        low, high = self.grid.range
        finest = _finest_step(self.grid)
        if self.group_scales:
            largest = self.group_scales.range[1]
            return RangeUsage(low * largest, high * largest, finest * _finest_step(self.group_scales))
        zero = self.static.zero if self.static else 0.0
        return RangeUsage(low - zero, high - zero, finest)

    def apply(self, values: Array, usage: RangeUsage | None = None) -> Array:
        scale, zero = (self.static.scale, self.static.zero) if self.static else (np.ones((), np.float32), 0.0)
        steps = values / scale
        if usage is not None:
            usage.add(steps)
        rounded = self.grid.nearest(steps + zero) - zero if self.group is None else self._in_groups(steps, self.group)
        result: Array = (rounded * scale).astype(np.float32)
        return result

    def _in_groups(self, steps: Array, size: int) -> Array:
        row = steps.shape[-1]
        groups = steps.reshape(-1, size if size > 0 and row % size == 0 else row)
        scales = np.abs(groups).max(-1, keepdims=True) / self.grid.range[1]
        if self.group_scales:
            scales = self.group_scales.nearest(scales)
        codes = self.grid.nearest(groups / np.where(scales == 0, 1, scales))
        rounded: Array = (codes * scales).reshape(steps.shape)
        return rounded


def _finest_step(grid: Grid) -> float:
    return float(grid.gap(np.zeros(1))[0])
