"""Seeded tensors for holding the compiled kernels to numpy: sound ones, damaged ones, and every awkward float."""

import dataclasses
import math
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.evidence import measure, plan
from validator.formats.gguf.evidence.flaws import Uncertainty
from validator.formats.gguf.file.types import F16, block_types
from validator.kernels import library
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import InMemory, Spread, Taken, Unpacked
from validator.tensors.tensor import Tensor
from validator.weights.deviation import measure_deviation
from validator.weights.measure import GridComparison
from validator.weights.pair import Channels, WeightPair
from validator.weights.screen import screen

TYPES = {each.name: each for each in (F16, *block_types().values())}
ENCODED = ("F16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
SEARCHED = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
GRIDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_STORAGE = {dtypes.FLOAT: np.float32, dtypes.FLOAT16: np.float16, dtypes.BFLOAT16: ml_dtypes.bfloat16}
_AWKWARD = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, 6e-8, 65504, 1e30)
_BOOK = (-1.0, -0.7, -0.4, -0.1, 0.0, 0.2, 0.55, 1.0)


@contextmanager
def computing_with(kernels):
    """None stands for numpy."""
    with mock.patch.object(library, "in_use", lambda: kernels), np.errstate(all="ignore"):
        yield


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw_weights(rng, shape):
    """Heavy tails, sometimes so tiny that scales are subnormal, on a grid that is full of ties, or with zero rows."""
    values = rng.standard_t(6, shape) * pick(rng, 0.02, 0.02, 0.02, 3.0, 1e-4, 3e-7)
    if rng.random() < 0.25:
        values = rng.integers(-8, 9, shape) / 16
    if rng.random() < 0.2:
        values[rng.integers(shape[0])] = pick(rng, 0.0, -0.0)
    return values


def as_tensor(values, dtype):
    return Tensor("w", dtype, values.shape, values.astype(_STORAGE[dtype]).tobytes())


def spoil(rng, values):
    """Put awkward floats in a few places of some tensors."""
    values = np.array(values, np.float32)
    if rng.random() < 0.2:
        values.flat[rng.integers(values.size, size=2)] = pick(rng, *_AWKWARD)
    return values


def flip_bits(rng, octets):
    octets = np.array(octets)
    flat = octets.reshape(-1).view(np.uint8)
    flips = pick(rng, 0, 0, 1, 5, flat.size // 4)
    flat[rng.integers(flat.size, size=flips)] ^= 1 << rng.integers(8, size=flips).astype(np.uint8)
    return octets


def block_plan(rng, name, encode=None):
    """Plan the measuring of a GGUF tensor. Without an encoder for the type, its source is noise on random blocks."""
    kind = TYPES[name]
    shape = (int(rng.integers(1, 12)), kind.block_values * int(rng.integers(1, 5 if kind.is_quantized else 300)))
    dtype = pick(rng, *(dtype for dtype in _STORAGE if dtype is not kind.dtype))
    values = as_tensor(draw_weights(rng, shape), dtype).array().astype(np.float32)
    is_plain = name in ENCODED and not (encode and name not in ("F16", "Q8_0"))
    if is_plain:
        stored = codecs.encode(kind, values)
    elif encode:
        stored = encode(kind, values, rng.lognormal(size=shape[1]).astype(np.float32))
    else:
        stored = rng.integers(256, size=(values.size // kind.block_values, kind.block_bytes), dtype=np.uint8)
        stored[rng.random(len(stored)) < 0.9] |= pick(rng, 0, 0x11)  # most groups then have a scale
        for offset in LAYOUTS[name].float16_fields:  # scales of either sign under 2^-7
            stored[:, offset + 1] &= 0x9F
        decoded = np.nan_to_num(codecs.decode(kind, stored), posinf=0, neginf=0).clip(-6e4, 6e4)
        values = (decoded * rng.normal(1, pick(rng, 1e-4, 1e-3, 0.02), decoded.shape)).reshape(shape)
    data = Tensor("w", kind.dtype, shape, flip_bits(rng, stored).tobytes())
    tensor = SimpleNamespace(name="w", type=kind, shape=shape, size=values.size, row_length=shape[1], data=data)
    source = as_tensor(spoil(rng, values), dtype)
    uncertainty = Uncertainty(pick(rng, 0, dtype.roundoff), pick(rng, 0, dtypes.FLOAT16.underflow))
    encoder = plan.Encoder.PYTHON if is_plain else None
    return plan.Plan(tensor, source, dtype, uncertainty, encoder, with_imatrix=not is_plain and rng.random() < 0.5)


def tally_of(planned):
    """Measure in chunks of two rows, so that the blocks of several are pooled."""
    with mock.patch.object(plan, "CHUNK_VALUES", 2 * planned.tensor.row_length):
        return measure.measure(planned).tally


def _packed(codes, bits, axis):
    """Store codes as fields of 32-bit words, and view them as unpacked."""
    per_word = 32 // bits
    last = np.moveaxis(codes, axis, -1).astype(np.uint32)
    padded = np.pad(last, [(0, 0)] * (last.ndim - 1) + [(0, -last.shape[-1] % per_word)])
    fields = padded.reshape(*last.shape[:-1], -1, per_word) << bits * np.arange(per_word, dtype=np.uint32)
    words = np.ascontiguousarray(np.moveaxis(fields.sum(-1, dtype=np.uint32), -1, axis))
    return Unpacked(Tensor("q", dtypes.UINT32, words.shape, words.tobytes()), 32, bits, axis, codes.shape[axis])


def _stored_codes(rng, codes, grid):
    if grid.levels:
        return InMemory(spoil(rng, codes))
    if grid.dtype is dtypes.FLOAT8E4M3FN:
        return Tensor("q", grid.dtype, codes.shape, flip_bits(rng, codes.astype(ml_dtypes.float8_e4m3fn)).tobytes())
    if grid.dtype.kind == "uint" and rng.random() < 0.7:
        return _packed(codes, grid.dtype.bits, int(rng.integers(codes.ndim)))
    return InMemory(codes.astype(grid.dtype.numpy))


def grid_pair(rng):
    """Codes of any grid beside their source: nearest, clipped, tuned or damaged, in any shape and grouping."""
    shape = pick(rng, (3, 1000), (5, 1024), (70, 64), (33, 17), (1, 9), (45,), (4, 3, 5), (1, 6, 32), (2, 1, 600))
    group = tuple(min(size, pick(rng, 1, 1, 3, 32, 128, size)) for size in shape)
    dtype = pick(rng, *_STORAGE)
    values = as_tensor(draw_weights(rng, shape), dtype).array().astype(np.float32)
    kinds = (dtypes.INT8, dtypes.UINT8, dtypes.UINT4, dtypes.UINT4, dtypes.UINT2, dtypes.INT16, dtypes.FLOAT8E4M3FN)
    grid = pick(rng, *map(Grid, kinds), Grid(dtypes.UINT4, _BOOK), Grid(dtypes.FLOAT16))
    if grid.dtype is dtypes.FLOAT16:
        stored = Encoded(InMemory(flip_bits(rng, values.astype(np.float16))), grid)
        return WeightPair("w", as_tensor(spoil(rng, values), dtypes.FLOAT), dtypes.FLOAT, stored)
    counts = tuple(math.ceil(size / share) for size, share in zip(shape, group, strict=True))
    low, high = grid.range
    scale_type = pick(rng, dtypes.FLOAT, dtypes.FLOAT16)
    reach = np.abs(values).max() * rng.uniform(pick(rng, 0.3, 1), 1.2, counts) * pick(rng, 1, 1, -1)
    scales = as_tensor(2 * reach / (high - low), scale_type).array()
    scale = Spread(InMemory(scales), shape, group)
    zero = None
    if grid.dtype.kind == "uint" and not grid.levels:
        middle = (high + 1) // 2
        by_group = Spread(InMemory(rng.integers(middle - 1, middle + 1, counts, np.uint8)), shape, group)
        zero = pick(rng, by_group, InMemory(np.array(middle, np.uint8), shape))
    positions = np.nan_to_num(values / scale.array() + (zero.array() if zero else 0))
    positions += rng.normal(0, pick(rng, 0, 0, 0.4), shape) + (rng.random(shape) < pick(rng, 0, 0, 0.002))
    codes = _stored_codes(rng, grid.nearest(positions), grid)
    scale = Spread(InMemory(spoil(rng, scales)), shape, group)
    stored = Encoded(codes, grid, pick(rng, scale, scale, InMemory(scale.array())), zero, scale_type, group)
    source = as_tensor(spoil(rng, values), dtype)
    source = pick(rng, source, Taken(source, 0, np.arange(shape[0])), InMemory(np.asfortranarray(source.array())))
    channels = Channels((1, shape[1]), (shape[0], 1)) if len(shape) == 2 else None
    return WeightPair("w", source, dtype, stored, channels)


def measures_of(pair, box=2**9):
    """Both passes over a pair, in boxes that cut its rows and groups."""
    with mock.patch("validator.weights.screen.BOX", box), mock.patch("validator.weights.tile.UNIFORM_TILE", 4 * box):
        comparison = GridComparison(pair)
        deviation = measure_deviation(comparison)
        # Which of two equally bad blocks is the worst, and what a refit wins, hang on the last bit of a sum.
        grid = deviation.grid._replace(with_best_scales=0, with_best_zero_points=0, products=0, codes=0)
        return {"screen": screen(comparison), "deviation": dataclasses.replace(deviation, worst=None, grid=grid)}


def differences(ours, theirs, path=""):
    """List where two results differ: counts at all, and floats by more than another order of adding explains."""
    if dataclasses.is_dataclass(ours) and type(ours) is type(theirs):
        return differences(vars(ours), vars(theirs), path)
    if hasattr(ours, "_asdict") and type(ours) is type(theirs):
        return differences(ours._asdict(), theirs._asdict(), path)
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return [found for key in ours for found in differences(ours[key], theirs[key], f"{path}.{key}")]
    if isinstance(ours, float | np.ndarray) and theirs is not None:
        is_same = np.allclose(ours, theirs, rtol=2e-5, atol=1e-35, equal_nan=True)
    else:
        is_same = ours == theirs
    return [] if is_same else [f"{path}: {ours} != {theirs}"]
