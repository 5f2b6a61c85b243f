"""What a tensor should hold: how much of the source it stands for, and what follows it into another layout."""

import numpy as np
import pytest

from tests.support.weight_pairs import lazy
from validator.tensors.computed import Computed, Margin
from validator.tensors.dtypes import FLOAT16
from validator.tensors.encoded import Encoded
from validator.tensors.tensor import Tensor
from validator.weights.derived import Derived
from validator.weights.pair import Hypothesis

SOURCE = Tensor("w", FLOAT16, (2, 4), np.ones(8, np.float16).tobytes())
COPY = Derived("w", SOURCE, (SOURCE,))


@pytest.mark.parametrize(
    ("size", "how", "nbytes"), [(8, "", 16), (2, "split", 4), (2, "cut", 16), (2, "folded", 16), (12, "padded", 16)]
)
def test_only_the_parts_of_a_tensor_share_its_bytes(size, how, nbytes):
    assert Derived("w", lazy(1, (size,)), (SOURCE,), how).nbytes == nbytes


def test_an_empty_tensor_has_none():
    empty = Tensor("w", FLOAT16, (0,), b"")
    assert Derived("w", empty, (empty,)).nbytes == 0


def test_all_that_has_the_shape_of_the_values_is_reshaped_with_them():
    derived = Derived("w", SOURCE, (SOURCE,), magnitude=SOURCE, mistakes=lambda: [Hypothesis(expected=SOURCE)])
    flat = derived.reshaped((8,))
    (mistake,) = flat.mistakes()
    assert (flat.shape, flat.magnitude.shape, mistake.expected.shape, flat.gain) == ((8,), (8,), (8,), None)


def test_only_smoothing_is_a_gain():
    factors = lazy(3, SOURCE.shape)
    assert [COPY.times(factors, how).gain for how in ("smoothed", "folded")] == [factors, None]


def test_a_source_that_was_computed_is_uncertain_by_its_margin():
    decoded = Computed("w", lazy(4, SOURCE.shape), lambda: Margin(relative=0.25))
    assert Derived("w", decoded, (decoded,)).beside(Encoded.plain(SOURCE)).uncertainty.array().max() == 1
    assert COPY.beside(Encoded.plain(SOURCE)).uncertainty is None


def test_a_route_may_know_a_field_of_the_pair_better():
    pair = COPY.beside(Encoded.plain(SOURCE), name="other")
    assert (pair.name, pair.source_bytes) == ("other", 16)
