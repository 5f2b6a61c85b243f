"""The one pass over every weight. It leaves a number or two for each block, and a list of suspect weights.

All that needs a float for each weight happens here, a tile at a time and in place, so that it stays in a core's cache.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from validator.formats.gguf.blocks.encoders import Encoding, start_encoding
from validator.formats.gguf.blocks.groups import peaks, sum_of_squares
from validator.formats.gguf.evidence.blocks import Blocks
from validator.formats.gguf.evidence.rounding import with_nearer_level
from validator.tensors.lazy import Array
from validator.weights.measure import power

# Weights. Each float32 array takes 1 MiB. Smaller tiles lose more to calls, and to threads queueing between calls.
TILE_VALUES = 2**18


@dataclass
class Scan:
    """Sums of squares, and what else was asked for."""

    error: Array
    """For each block."""
    signal: float = 0.0
    decoded_power: float = 0.0
    """Only for a type whose scales may be refitted."""
    reference: Array = field(default_factory=lambda: np.empty(0))
    """The blocks that the Python encoder makes of the source."""
    peaks: Array = field(default_factory=lambda: np.empty(0))
    """The largest magnitude in each group of the source: [blocks, groups]."""
    suspects: list[Array] = field(default_factory=list)
    """For each tile, the flat indexes of the weights whose code is not the nearest."""


def scan(blocks: Blocks, *, encode: bool = False, screen: bool = False) -> Scan:
    """Measure the blocks' error. With `encode`, also make their reference; with `screen`, peaks and suspects."""
    result = Scan(np.empty(len(blocks), np.float32))
    encoding = start_encoding(blocks.type, blocks.source) if encode else None
    if screen and blocks.layout:
        result.peaks = np.empty((len(blocks), blocks.type.block_values // blocks.layout.group_size), np.float32)
    step = TILE_VALUES // blocks.type.block_values
    for start in range(0, len(blocks), step):
        _scan_tile(result, blocks, slice(start, start + step), encoding, screen=screen)
    if encoding:
        result.reference = encoding.blocks()
    return result


def _scan_tile(result: Scan, blocks: Blocks, where: slice, encoding: Encoding | None, *, screen: bool) -> None:
    tile = blocks[where]
    layout = tile.layout
    if screen and layout:
        result.peaks[where] = peaks(tile.source, layout.group_size)
    source = tile.widen_source()
    result.signal += power(source)
    if encoding:
        encoding.round(where, source)

    codes = tile.codes
    weight_scales = codes.per_weight(codes.scales) if codes else None
    values = codes.decode(weight_scales) if codes else tile.decode()
    if layout and layout.refits_scale:
        result.decoded_power += power(values)
    residual = np.subtract(source, values, out=values)
    del source  # the next array takes its place in the cache
    result.error[where] = sum_of_squares(residual)
    if screen and layout and codes:
        first_weight = where.start * tile.type.block_values
        residual /= weight_scales
        result.suspects.append(first_weight + with_nearer_level(layout, codes, residual))
