"""Each build of the kernels finds what numpy finds, on seeded tensors, and takes most of the work off it."""

from unittest import mock

import numpy as np
import pytest

from tests.support import seeded_tensors as cases
from tests.support.tools import LIBGGML, needs_llama
from validator.formats.gguf.evidence import measure
from validator.formats.gguf.reference.libggml import Libggml
from validator.kernels import blocks, build, library, operands
from validator.tensors import dtypes
from validator.tensors.lazy import InMemory, Spread
from validator.weights import screen, tile

pytestmark = pytest.mark.needs("a C compiler")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if library.load():
        return build.FOLDER
    return build.compile_kernels(tmp_path_factory.mktemp("kernels"))[0].parent


@pytest.fixture(params=["fastest", "portable"])
def kernels(request, folder):
    return library.load(request.param, folder)


def both_ways(kernels, compute, case):
    with cases.computing_with(None):
        expected = compute(case)
    with cases.computing_with(kernels):
        return cases.differences(compute(case), expected)


def plans(name, count, encode=None):
    with np.errstate(all="ignore"):
        return [cases.block_plan(np.random.default_rng(seed), name, encode) for seed in range(count)]


def share_inspected(kernels, planned):
    with cases.computing_with(kernels), mock.patch.object(measure, "Chunk", wraps=measure.Chunk) as chunk:
        total = cases.tally_of(planned).blocks
    return sum(len(call.args[1].numbers) for call in chunk.call_args_list) / total


@pytest.mark.parametrize("name", cases.ENCODED + cases.SEARCHED + cases.GRIDS)
def test_blocks_get_the_same_tally(kernels, name):
    planned = plans(name, 40 if name in cases.ENCODED else 12)
    assert [both_ways(kernels, cases.tally_of, each) for each in planned] == [[]] * len(planned)
    assert min(share_inspected(kernels, each) for each in planned) < 0.5


@needs_llama
def test_blocks_that_llama_cpp_made_with_an_imatrix_get_the_same_tally(kernels):
    with Libggml(LIBGGML) as libggml:
        for name in ("Q4_0", "Q5_1", *cases.SEARCHED, "IQ3_XXS"):
            planned = plans(name, 8, libggml.encode)
            assert [both_ways(kernels, cases.tally_of, each) for each in planned] == [[]] * len(planned), name
            assert min(share_inspected(kernels, each) for each in planned) < 0.5, name


def test_codes_on_any_grid_get_the_same_measures(kernels):
    with np.errstate(all="ignore"):
        pairs = [cases.grid_pair(np.random.default_rng(seed)) for seed in range(400)]
    found = {seed: both_ways(kernels, cases.measures_of, pair) for seed, pair in enumerate(pairs)}
    assert {seed: differences for seed, differences in found.items() if differences} == {}


@pytest.mark.parametrize("group", [(1, 32), (32, 1), (1, 1024), (64, 1024)])
def test_a_usual_matrix_needs_no_numpy_pass(kernels, group, monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 20, (64, 1024)).astype(np.float32)
    scale = Spread(InMemory(np.ones((64 // group[0], 1024 // group[1]), np.float32)), values.shape, group)
    stored = cases.Encoded(InMemory(np.rint(values).astype(np.int8)), cases.Grid(dtypes.INT8), scale, group=group)
    monkeypatch.delattr(screen, "_in_numpy")
    monkeypatch.delattr(tile, "_on_uniform_grid")
    with cases.computing_with(kernels):
        pair = cases.WeightPair("w", InMemory(values), dtypes.FLOAT, stored)
        rounded, deviation = cases.measures_of(pair, 2**16).values()
    assert rounded.noise == pytest.approx(np.sum((np.rint(values) - values) ** 2), rel=1e-5)
    assert (deviation.off, deviation.noise) == (0, pytest.approx(rounded.noise, rel=1e-5))


def test_lengths_are_checked_before_a_call(kernels):
    q8_0 = blocks.BlockKernels(kernels, 8)
    for stored, weights in (((2, 33), 64), ((2, 34), 63)):
        with pytest.raises(ValueError, match="do not go with"):
            q8_0.clear(np.zeros(stored, np.uint8), np.zeros(weights, np.float32), dtypes.FLOAT, blocks.Demands())
    with pytest.raises(ValueError, match="no kernel has the test"):
        demands = blocks.Demands(test=blocks.Test.SIGNS_KEPT)
        q8_0.clear(np.zeros((2, 34), np.uint8), np.zeros(64, np.float32), dtypes.FLOAT, demands)
    for without_its_grid_or_unknown in (16, 99):
        with pytest.raises(ValueError, match="no kernel knows"):
            blocks.BlockKernels(kernels, without_its_grid_or_unknown)
    whole = operands.Unwidened(InMemory(np.zeros((4, 64), np.float32)))
    too_few = operands.Unwidened(Spread(InMemory(np.ones((4, 3), np.float32)), (4, 64), (1, 16)))
    with pytest.raises(ValueError, match="do not cover"):
        operands.read_matrices((whole, whole, too_few, whole), ((0, 4), (0, 64)))
