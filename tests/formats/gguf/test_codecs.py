"""Our decoders and encoders beside the gguf package's."""

import gguf
import numpy as np
import pytest

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.encoders import start_encoding
from validator.formats.gguf.blocks.groups import peaks, signed_peaks
from validator.formats.gguf.blocks.layouts import LAYOUTS, has_non_finite_scale
from validator.formats.gguf.file.types import BF16, F16, block_types

TYPES = {each.name: each for each in block_types().values()}
LEGACY = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
# The package cannot decode Q1_0; test_llama.py compares that with libggml.
DECODED = [name for name in LAYOUTS if name in TYPES and name != "Q1_0"]


@pytest.mark.parametrize("name", DECODED)
def test_random_blocks_decode_as_in_the_package(name):
    ggml_type = TYPES[name]
    blocks = np.random.default_rng(0).integers(0, 256, (601, ggml_type.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
        np.testing.assert_array_equal(codecs.decode(ggml_type, blocks), theirs)
    if not name.endswith("FP4"):  # the package, like ggml, decodes their NaN as a number
        np.testing.assert_array_equal(has_non_finite_scale(name, blocks), ~np.isfinite(theirs).all(axis=1))


@pytest.mark.parametrize("name", [name for name in DECODED if LAYOUTS[name].unpack and name != "TQ2_0"])
def test_a_layout_lists_the_levels_that_its_codes_take(name):
    """TQ2_0 has a fourth code, which no encoder writes."""
    layout = LAYOUTS[name]
    blocks = np.random.default_rng(0).integers(0, 256, (600, TYPES[name].block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        codes = layout.unpack(blocks)
    assert tuple(np.unique(codes.levels)) == layout.levels
    assert codes.scales.shape[1] * layout.group_size == TYPES[name].block_values


def hard_weights():
    """Full float32, values with few digits (which tie), tiny ones, zeros, and peaks of both signs in one block."""
    rng = np.random.default_rng(0)
    precise = (rng.standard_t(4, (3000, 32)) * np.logspace(-7, 3, 3000)[:, None]).astype(np.float32)
    whole = rng.integers(-8, 9, (500, 32)).astype(np.float32)
    halves = np.clip(rng.integers(-300, 301, (500, 32)) / 2, -127, 127).astype(np.float32)
    near_ties = np.where(np.abs(halves) == 127, halves, np.nextafter(halves, np.float32(0)))
    constant = np.repeat(np.float32([[0], [1], [-1]]), 32, axis=1)
    rounded = [codecs.round_to(float_type, precise) + np.float32(0) for float_type in (F16, BF16)]
    return np.vstack([precise, *rounded, whole, halves, near_ties, constant])


@pytest.mark.parametrize("name", LEGACY)
def test_the_encoders_give_the_bytes_of_the_package(name):
    weights = hard_weights()
    theirs = gguf.quantize(weights, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(codecs.encode(TYPES[name], weights), theirs)


@pytest.mark.parametrize("name", LEGACY)
def test_the_encoders_give_the_same_bytes_from_float16_and_in_parts(name):
    halves = hard_weights().clip(-6e4, 6e4).astype(np.float16) + np.float16(0)
    weights = halves.astype(np.float32)
    theirs = gguf.quantize(weights, gguf.GGMLQuantizationType[name])
    encoding = start_encoding(TYPES[name], halves)
    for part in (slice(0, 1000), slice(1000, None)):
        encoding.round(part, weights[part])
    np.testing.assert_array_equal(encoding.blocks(), theirs)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("blocks", "group_size"), [(3, 16), (301, 16), (301, 32), (301, 256)])
def test_peaks_are_those_that_numpy_finds(dtype, blocks, group_size):
    values = np.random.default_rng(0).integers(-40, 41, (blocks, 256)).astype(dtype)
    values[0] = -np.abs(values[0])
    values[1] = np.abs(values[1])
    groups = values.reshape(-1, group_size)
    np.testing.assert_array_equal(peaks(values, group_size).ravel(), np.abs(groups).max(axis=1))
    first_peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)
    np.testing.assert_array_equal(signed_peaks(groups), first_peaks)


def test_every_finite_half_widens_as_numpy_does():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    assert codecs.decode(F16, halves.view(np.uint8).reshape(-1, 2)).tobytes() == halves.astype(np.float32).tobytes()
