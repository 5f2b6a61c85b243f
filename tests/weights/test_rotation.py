"""What passes for a rotation, from either side. test_conformance.py has rotated models as files."""

import numpy as np
import pytest

from tests.support.weight_pairs import cast, weight
from tests.support.weights_step import correspondence
from validator.tensors.dtypes import FLOAT16
from validator.weights.correspond import Quantizer
from validator.weights.explain import rotation
from validator.weights.pair import WeightPair
from validator.weights.peers import Peers

SOURCE = weight((64, 64), spread=1.0) * np.random.default_rng(1).uniform(0.5, 2, (64, 1))
TURNED = SOURCE @ np.linalg.qr(np.random.default_rng(2).standard_normal((64, 64)))[0]


def excused(*stored, declared="", offset=0.0):
    """Each is a pair, or what the model holds for SOURCE."""
    pairs = [each if isinstance(each, WeightPair) else cast(SOURCE, each, FLOAT16) for each in stored]
    found = correspondence(*pairs, quantizer=Quantizer(rewrite=declared), gain_offsets=lambda name: (offset,))
    assert all(each.verdict for each in found.pairs)
    rotation.explain(found, found.pairs, Peers(found.pairs))
    return [each.excuse is not None for each in found.pairs]


class TestMatrices:
    def test_most_weights_must_show_it(self):
        assert excused(TURNED, TURNED, SOURCE) == [True, True, False]
        assert not any(excused(TURNED, TURNED, SOURCE, SOURCE))
        assert not any(excused(TURNED, TURNED, -SOURCE, -SOURCE))
        assert not any(excused(TURNED, TURNED, 2 * TURNED, 2 * TURNED))

    @pytest.mark.parametrize(("power", "is_kept"), [(0.89, False), (0.91, True), (1.09, True), (1.11, False)])
    def test_each_keeps_its_power_to_a_tenth(self, power, is_kept):
        assert excused(TURNED, TURNED, TURNED * power**0.5) == [True, True, is_kept]

    def test_one_keeps_the_lengths_of_its_rows(self):
        assert not any(excused(TURNED[::-1], TURNED[::-1]))
        assert all(excused(TURNED[::-1], TURNED))

    def test_a_recipe_covers_all_but_what_was_negated_or_shuffled(self):
        pruned = SOURCE * (np.abs(SOURCE) > 1)
        assert excused(pruned, 3 * TURNED, -SOURCE, SOURCE[::-1], declared="why") == [True, True, False, False]

    def test_but_no_tensor_that_is_sound(self):
        assert excused(SOURCE, declared="why") == [False]

    def test_one_weight_alone_shows_nothing(self):
        assert excused(TURNED) == [False]

    def test_a_negated_or_misshapen_matrix_beside_rotated_ones_is_not_covered(self):
        assert excused(TURNED, TURNED, TURNED, -SOURCE, TURNED[:, :32]) == [True] * 3 + [False] * 2

    @pytest.mark.parametrize(("evened", "is_kept"), [(0.32, True), (0.34, False)])
    def test_lengths_may_change_by_a_third_of_their_spread(self, evened, is_kept):
        squares = np.sum(SOURCE**2, 1, keepdims=True)
        stored = TURNED * np.sqrt(1 - evened + evened * squares.mean() / squares)
        assert excused(stored, stored) == [is_kept] * 2

    def test_a_kernel_of_one_tap_is_a_matrix(self):
        kernel = cast(SOURCE[..., None, None], TURNED[..., None, None], FLOAT16)
        assert all(excused(kernel, kernel))

    @pytest.mark.parametrize(("size", "is_told"), [(31, False), (32, True)])
    def test_shuffled_rows_are_told_from_32_values(self, size, is_told):
        source = SOURCE[:size, :size]
        assert excused(cast(source, source[::-1], FLOAT16), declared="why") == [not is_told]


class TestVectors:
    @pytest.mark.parametrize(
        ("source", "stored", "offset", "is_excused"),
        [
            ([3, 3], [1, 1], 0, True),
            ([3, 3], [0, 0], 1, True),
            ([3, 3], [1, 1], 1, False),
            ([3, 3], [1, 2], 0, False),
            ([3], [1], 0, False),
        ],
    )
    def test_a_gain_may_become_one(self, source, stored, offset, is_excused):
        assert excused(TURNED, TURNED, cast(source, stored), offset=offset) == [True, True, is_excused]

    @pytest.mark.parametrize("offset", [0, 1])
    @pytest.mark.parametrize(("power", "is_kept"), [(0.22, False), (0.23, True), (9.8, True), (10, False)])
    def test_a_matrix_may_then_have_taken_up_its_power(self, offset, power, is_kept):
        gain = cast(np.subtract([0.5, 3], offset), np.subtract([1, 1], offset))
        assert excused(TURNED, TURNED, TURNED * power**0.5, gain, offset=offset)[2] is is_kept

    @pytest.mark.parametrize(("power", "is_kept"), [(0.89, False), (0.91, True), (1.09, True), (1.11, False)])
    def test_a_bias_keeps_its_power_to_a_tenth(self, power, is_kept):
        assert excused(TURNED, TURNED, cast(SOURCE[0], TURNED[0] * power**0.5)) == [True, True, is_kept]
