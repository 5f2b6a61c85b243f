"""Pairs and measurements for the weight judge, built in memory from the numbers that a test states."""

from dataclasses import dataclass

import numpy as np

from validator.tensors.dtypes import FLOAT, INT8
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import InMemory
from validator.weights.deviation import Blocks, Deviation, GridPowers
from validator.weights.pair import BlockEvidence, Channels, WeightPair
from validator.weights.tile import Codes


def lazy(values, shape=None, dtype=np.float32):
    return InMemory(np.asarray(values, dtype), shape)


def _channels(shape):
    return Channels((1, shape[1]), (shape[0], 1)) if len(shape) == 2 else None


def coded(source, codes=None, dtype=INT8, *, scale=1.0, zero=None, levels=(), group=None, scale_type=FLOAT, **fields):
    """A source beside its codes, by default the nearest. Each row has a scale, and a flat list is one row."""
    wide = np.float64 if dtype.bits > 16 else np.float32
    source = np.atleast_2d(np.asarray(source, wide))
    shape = source.shape
    grid = Grid(dtype, levels)
    if codes is None:
        codes = grid.nearest(source / scale + (zero or 0))
    code_type = np.float32 if levels else dtype.numpy
    stored = Encoded(
        lazy(np.broadcast_to(codes, shape), dtype=code_type),
        grid,
        lazy(scale, shape),
        None if zero is None else lazy(zero, shape, code_type),
        scale_type,
        (1, shape[1]) if group is None else group,
    )
    fields = {"name": "w", "source_dtype": FLOAT, "channels": _channels(shape), **fields}
    return WeightPair(expected=InMemory(source), stored=stored, **fields)


def cast(source, values, dtype=FLOAT, *, source_dtype=FLOAT, name="w", **fields):
    """A source beside plain floats."""
    expected = lazy(source, dtype=source_dtype.numpy)
    stored = Encoded(lazy(values, dtype=dtype.numpy), Grid(dtype))
    return WeightPair(name, expected, source_dtype, stored, _channels(expected.shape), **fields)


def weight(shape=(16, 64), spread=30.0, seed=0):
    """Normal values, in steps."""
    return np.random.default_rng(seed).normal(0, spread, shape).clip(-4 * spread, 4 * spread)


def moved(values, count, by):
    """Add to the first few values."""
    values = np.array(values, np.float64)
    values.flat[:count] += by
    return values


def deviation(
    *,
    total=10_000,
    off=4000,
    noise=2500,
    square_steps=2500,
    max_steps=2.0,
    far=100,
    far_noise=150,
    far_square_steps=150,
    blocks=1000,
    off_blocks=1000,
    far_blocks=100,
    lost_blocks=0,
    blank_blocks=0,
    worst_lost_block=0.0,
    correlation=1.0,
    grid_error=2500,
    rounding=800,
    best_scales=10**6,
    best_zero_points=10**6,
    inputs=None,
    worst=None,
):
    """By default a tuned tensor, 0.5 steps RMS from weights of 10 steps RMS, which no refit improves."""
    signal = 100 * total
    return Deviation(
        signal=signal,
        codes=Codes(total, noise, square_steps),
        off=off,
        far=Codes(far, far_noise, far_square_steps),
        max_steps=max_steps,
        blocks=Blocks(blocks, off_blocks, far_blocks, lost_blocks, blank_blocks),
        grid=GridPowers(signal, signal, correlation * signal, grid_error, rounding, best_scales, best_zero_points),
        worst_lost_block=worst_lost_block,
        worst=worst,
        inputs=inputs,
    )


@dataclass(frozen=True)
class SelfMeasured:
    """A block tensor that reports the given evidence."""

    codes: Encoded
    evidence: BlockEvidence
    has_codes: bool = True

    @property
    def shape(self):
        return self.codes.shape

    @property
    def dtype(self):
        return self.codes.dtype

    def values(self):
        return self.codes.values()

    def encoded(self):
        return self.codes if self.has_codes else None

    def measure(self, pair):
        return self.evidence


def in_blocks(pair, *, has_codes=True, **found):
    """The same pair as a format of 100 blocks would hand it over."""
    evidence = BlockEvidence(signal=100, noise=1, blocks=100, **found)
    stored = SelfMeasured(pair.stored, evidence, has_codes)
    return WeightPair(pair.name, pair.expected, FLOAT, stored, pair.channels, rounding=pair.rounding)
