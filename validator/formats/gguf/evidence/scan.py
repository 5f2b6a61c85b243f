"""The one pass over every weight. It leaves a few numbers for each block.

All that needs a float for each weight happens here, a tile at a time and in place, so that it stays in a core's cache.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from validator.formats.gguf.blocks.compiled import kernels_for
from validator.formats.gguf.blocks.encoders import start_encoding
from validator.formats.gguf.blocks.groups import peaks, sum_of_squares
from validator.formats.gguf.evidence.blocks import Blocks
from validator.formats.gguf.evidence.flaws import Uncertainty
from validator.formats.gguf.evidence.rounding import rounding_flaws, ties_of
from validator.tensors.dtypes import FLOAT, FLOAT16
from validator.tensors.lazy import Array
from validator.weights.measure import power

# Weights. Each float32 array takes 1 MiB. Smaller tiles lose more to calls, and to threads queueing between calls.
TILE_VALUES = 2**18


@dataclass
class Scan:
    """The power of the source, and arrays with a row for each block."""

    signal: float
    error: Array
    decoded_power: Array
    """Both are sums of squares."""
    peaks: Array
    """If it was screened: the largest magnitude in each group of the source."""
    flaws: Array
    """If it was screened: those of its codes' rounding."""
    reference: Array = field(default_factory=lambda: np.empty(0))
    """If it was asked for: what the Python encoder makes of the source."""


def scan(blocks: Blocks, *, encode: bool = False, screen: Uncertainty | None = None) -> Scan:
    """Measure the blocks. `encode` makes their reference too; `screen` finds peaks and flaws, given that much doubt."""
    layout = blocks.layout
    kernels = kernels_for(blocks.type)
    if kernels and layout and layout.levels:
        source_type = FLOAT16 if blocks.source.itemsize == 2 else FLOAT
        ties = ties_of(layout, screen or Uncertainty())
        result = Scan(*kernels.scan(blocks.stored, blocks.source, source_type, ties, screen=screen is not None))
    else:
        result = _in_numpy(blocks, screen)
    if encode:
        encoding = start_encoding(blocks.type, blocks.source)
        for where in _tiles(blocks):
            encoding.round(where, blocks[where].widen_source())
        result.reference = encoding.blocks()
    return result


def _tiles(blocks: Blocks) -> list[slice]:
    step = TILE_VALUES // blocks.type.block_values
    return [slice(start, start + step) for start in range(0, len(blocks), step)]


def _in_numpy(blocks: Blocks, screen: Uncertainty | None) -> Scan:
    layout = blocks.layout
    count = len(blocks)
    groups = blocks.type.block_values // layout.group_size if layout else 1
    error, decoded_power = np.empty((2, count), np.float32)
    result = Scan(0.0, error, decoded_power, np.empty((count, groups), np.float32), np.zeros(count, np.uint8))
    for where in _tiles(blocks):
        tile = blocks[where]
        source = tile.widen_source()
        result.signal += power(source)
        codes = tile.codes
        weight_scales = codes.per_weight(codes.scales) if codes else None
        values = codes.decode(weight_scales) if codes else tile.decode()
        decoded_power[where] = sum_of_squares(values)
        residual = np.subtract(source, values, out=values)
        del source  # the next array takes its place in the cache
        error[where] = sum_of_squares(residual)
        if screen and layout:
            result.peaks[where] = peaks(tile.source, layout.group_size)
        if screen and layout and codes:
            residual /= weight_scales
            result.flaws[where] = rounding_flaws(layout, tile, residual, screen)
    return result
