"""Judging a GGUF model against values from elsewhere, as a bridge from a checkpoint does."""

from contextlib import closing

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support import gguf_models as g
from validator.formats.gguf.checks.weights.tensors import check_tensors
from validator.formats.gguf.expected import Expectation
from validator.job import Job
from validator.registry import data_paths_of, open_model
from validator.settings import Pair, Settings
from validator.tensors.dtypes import BFLOAT16, FLOAT, FLOAT16
from validator.tensors.lazy import InMemory
from validator.tensors.tensor import Tensor
from validator.weights.correspond import Correspondence
from validator.weights.pair import Hypothesis
from validator.weights.summary import FileSizes

NUMPY_TYPES = {FLOAT: np.float32, FLOAT16: np.float16, BFLOAT16: bfloat16}


def rounded(values, dtype):
    return values.astype(NUMPY_TYPES[dtype]).astype(np.float32)


def noise(shape=(64, 256), seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * 0.02).astype(np.float32)


def judge(path, values, dtype=FLOAT, **fields):
    """The step's result for the tensor `UP`, and the rules of its errors and warnings."""
    source = Tensor("up_proj.weight", dtype, values.shape, values.astype(NUMPY_TYPES[dtype]).tobytes())
    expectation = Expectation(source.name, InMemory(values), (source,), **fields)
    with closing(open_model(path)) as model, np.errstate(all="ignore"):
        job = Job(Pair(path, None, Settings()), model, None, data_paths_of)
        result = check_tensors(job, {g.UP: expectation}, Correspondence(sizes=FileSizes(1, 1)))
    return result, {finding.rule for finding in result.findings if finding.severity != "note"}


def stored(tmp_path, values, kind="Q8_0"):
    return g.write(tmp_path / "q.gguf", {g.UP: values}, kind)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "F16", "BF16"])
@pytest.mark.parametrize("route", NUMPY_TYPES, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("dtype", NUMPY_TYPES, ids=lambda dtype: dtype.name)
def test_any_route_is_reproduced_bit_for_bit_and_hides_no_flipped_bit(tmp_path, dtype, route, kind):
    if kind in ("F16", "BF16") and dtype.bits == 16:
        route = dtype  # a converter that keeps a half type has no use for the other
    checkpoint = rounded(noise(), dtype)
    path = stored(tmp_path, rounded(checkpoint, route), kind)
    result, rules = judge(path, checkpoint, dtype)
    exact = result.facts["exactly_rounded"] + result.facts["classes"]["identical"]["count"]
    assert (rules, result.facts["blocks"]["differing"], exact) == (set(), 0, 1)
    g.blocks(path, g.UP)[77, 0] ^= 1
    assert judge(path, checkpoint, dtype)[1] in ({"weight_mismatch"}, {"tensor_changed"})


def test_tiny_bfloat16_weights_far_from_the_probe_may_have_passed_through_float16(tmp_path):
    values = noise()
    values[:4] *= 1e-3
    checkpoint = rounded(values, BFLOAT16)
    path = stored(tmp_path, rounded(checkpoint, FLOAT16))
    assert path.read_bytes() != g.write(tmp_path / "direct.gguf", {g.UP: checkpoint}, "Q8_0").read_bytes()
    result, rules = judge(path, checkpoint, BFLOAT16)
    assert (rules, result.facts["blocks"]["differing"]) == (set(), 0)


def test_a_route_that_only_shows_far_from_the_probe_is_found(tmp_path):
    checkpoint = noise((128, 256))
    checkpoint[32:] = 0
    result, rules = judge(stored(tmp_path, rounded(checkpoint, BFLOAT16)), checkpoint)
    assert (rules, result.facts["exactly_rounded"]) == (set(), 1)


def test_a_widened_vector_must_be_exact_or_within_its_tolerance(tmp_path):
    gains = rounded(noise(256) + 1, BFLOAT16)
    result, rules = judge(stored(tmp_path, gains), gains.reshape(1, 256), BFLOAT16)
    assert (rules, result.facts["classes"]["identical"]["count"]) == (set(), 1)
    path = stored(tmp_path, gains * np.float32(1 + 2**-20))
    assert judge(path, gains, FLOAT)[1] == {"tensor_changed"}
    assert judge(path, gains, BFLOAT16)[1] == {"weight_mismatch"}
    assert judge(path, gains, FLOAT, tolerance=2**-21)[1] == {"tensor_changed"}
    assert judge(path, gains, FLOAT, tolerance=2**-19)[1] == set()


@pytest.mark.parametrize("shape", [256, (64, 256)])
def test_an_alternative_passes_if_it_is_sound_and_is_named_if_not(tmp_path, shape):
    other = InMemory(noise(shape, seed=1))
    path = stored(tmp_path, other.array())
    assert judge(path, noise(shape), alternatives=(other,))[1] == set()
    mistake = Hypothesis(expected=other, sentence="not permuted", hint="Permute it.")
    result, rules = judge(path, noise(shape), mistakes=lambda: [mistake])
    assert len(rules) == 1
    assert "up_proj.weight" in result.findings[0].message
    assert result.findings[0].message.endswith("Cause: not permuted")
    assert result.findings[0].hint == "Permute it."


def test_a_guess_that_does_not_fit_is_unverified(tmp_path):
    path = stored(tmp_path, noise(seed=1))
    assert judge(path, noise(), is_guessed=True)[1] == {"weight_unexplained", "weights_unverified"}
    assert judge(path, noise((128, 128)), is_guessed=True)[1] == {"weights_unverified"}
    assert judge(path, noise((128, 128)))[1] == {"weight_mismatch"}


def test_an_explanation_sets_the_class(tmp_path):
    result, rules = judge(stored(tmp_path, noise()), noise(), how="permuted")
    assert (rules, result.facts["explained"]) == (set(), {"permuted": 1})
