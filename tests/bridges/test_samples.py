"""Finding a tensor by a few of its values."""

from contextlib import closing

import numpy as np
import pytest

from tests.support.conversions import tensor
from tests.support.gguf_models import write
from validator.bridges.gguf import by_value
from validator.bridges.samples import SampleIndex, corner, squeezed
from validator.registry import open_model

A, B, NOISE = np.random.default_rng(0).normal(size=(3, 32, 32)).astype(np.float32)


def matches(folder, stored, sources):
    with closing(open_model(write(folder / "model.gguf", stored, "F32"))) as model:
        found = by_value.match_by_value(model.tensors.values(), [tensor(*each) for each in sources.items()])
        return {name: source.name for name, source in found}


@pytest.mark.parametrize(("shape", "right"), [((4, 1, 3), (4, 3)), ((1, 1), (1,)), ((), (1,))])
def test_axes_of_length_one_do_not_count(shape, right):
    assert squeezed(shape) == right


@pytest.mark.parametrize(
    ("shape", "box"), [((5000,), ((0, 1024),)), ((99, 8), ((0, 32), (0, 8))), ((99, 99, 7), ((0, 32), (0, 32), (0, 3)))]
)
def test_a_sample_has_about_a_thousand_values_whatever_the_shape(shape, box):
    assert corner(shape) == box


@pytest.mark.parametrize(("error", "found"), [(0.35, {"x": "a"}), (0.7, {})], ids=["two bits", "worse"])
def test_a_match_may_be_as_coarse_as_two_bit_rounding(tmp_path, error, found):
    assert matches(tmp_path, {"x": A + np.float32(error**0.5) * NOISE}, {"b": B, "a": A}) == found


@pytest.mark.parametrize(("size", "found"), [(7, {}), (8, {"x": "a"})])
def test_a_few_values_match_nothing(tmp_path, size, found):
    assert matches(tmp_path, {"x": A[0, :size]}, {"a": A[0, :size]}) == found


def test_a_constant_gain_is_measured_by_the_rounding_of_half_precision():
    index = SampleIndex([tensor("gain", np.full(8, 4))])
    assert index.distances(np.full(8, 4 + 2**-6)).tolist() == [1]


def test_the_search_ends_when_its_comparisons_are_spent(tmp_path, monkeypatch):
    monkeypatch.setattr(by_value, "MAX_COMPARISONS", 4)
    assert matches(tmp_path, {"x": A, "y": B, "z": A}, {"a": A, "b": B}) == {"x": "a", "y": "b"}


def test_a_tensor_that_is_cut_off_matches_nothing(tmp_path):
    path = write(tmp_path / "model.gguf", {"x": A}, "F32")
    path.write_bytes(path.read_bytes()[:-4])
    with closing(open_model(path)) as model:
        assert not list(by_value.match_by_value(model.tensors.values(), [tensor("a", A)]))


@pytest.mark.parametrize(("last", "is_filled"), [(0, True), (1, False)])
def test_a_tensor_is_filled_only_to_its_last_value(last, is_filled):
    assert tensor("bias", np.append(np.zeros(2**18 + 1), last)).is_all(0) == is_filled
