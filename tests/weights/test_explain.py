"""Each number that an excuse or a range depends on, from either side. test_conformance.py has the excuses on files."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, lazy, weight
from validator.tensors.dtypes import FLOAT16, INT4, INT8
from validator.weights.correspond import Correspondence, Counterpart, Quantizer, Use
from validator.weights.decide import decide
from validator.weights.explain import bias, mask, rotation
from validator.weights.peers import Peers
from validator.weights.scaling import decibels_lost
from validator.weights.summary import FileSizes


class TestRange:
    @pytest.mark.parametrize(("clipped", "is_sound"), [(128, True), (129, False)])
    def test_an_eighth_of_the_values_may_be_clipped(self, clipped, is_sound):
        source = weight()
        source.flat[:clipped] = 500
        assert decide(coded(source)).sound is is_sound

    def test_more_may_be_if_that_costs_little(self):
        source = weight()
        source.flat[:400] = 130
        assert decide(coded(source)).sound

    @pytest.mark.parametrize(("codes", "is_remarked"), [(32, True), (33, False)])
    def test_over_an_eighth_of_the_codes_are_used(self, codes, is_remarked):
        source = weight(spread=2.0)
        source[0, :2] = -16.2, codes - 17.2
        assert bool(decide(coded(source, source.round(), scale=1.001)).remark) is is_remarked

    def test_four_bits_may_be_kept_in_eight(self):
        source = weight()
        scale = np.abs(source).max(1, keepdims=True) / 7
        assert [decide(coded(source, dtype=dtype, scale=scale)).remark for dtype in (INT4, INT8)] == ["", ""]


def test_a_factor_on_one_channel_hides_the_error_of_the_others():
    pair = coded([[100.0, 0.4], [100.0, 0.4]])
    assert decibels_lost(replace(pair, gain=lazy([250, 1], (2, 2)))) == pytest.approx(44.95, abs=0.01)
    assert decibels_lost(replace(pair, gain=lazy([250, 250], (2, 2)))) == pytest.approx(0)


@pytest.mark.parametrize(
    ("before", "after", "use", "is_mask"),
    [
        (-1e38 * 1.01, -1e4, Use(), True),
        (-1e37, -1e4, Use(), False),
        (-1e37, -1e4, Use(masks_scores=True), True),
        (-1e37, -105, Use(masks_scores=True), True),
        (-1e37, -104, Use(masks_scores=True), False),
        (-103, -1e4, Use(masks_scores=True), False),
        (1e37, 1e4, Use(is_bound=True), True),
        (1e37, 1e3, Use(is_bound=True), False),
    ],
)
def test_masks(before, after, use, is_mask):
    with np.errstate(all="ignore"):
        assert bool(mask.explain(Counterpart.of(cast([0, before], [0, after], FLOAT16)), use)) is is_mask


def test_a_bias_that_is_one_multiple_of_its_source():
    values = np.arange(1.0, 7.0)
    assert bias.multiple_of_source(cast(values, 3 * values)) == pytest.approx(3)
    assert bias.multiple_of_source(cast(values, values[::-1])) is None
    assert bias.multiple_of_source(cast(values[:5], 3 * values[:5])) is None


SOURCE = weight((64, 64), spread=1.0) * np.random.default_rng(1).uniform(0.5, 2, (64, 1))
TURNED = SOURCE @ np.linalg.qr(np.random.default_rng(2).standard_normal((64, 64)))[0]


def excused(*stored, declared=""):
    pairs = [Counterpart.of(cast(SOURCE, values, FLOAT16, name=str(number))) for number, values in enumerate(stored)]
    assert all(each.verdict for each in pairs)
    found = Correspondence(pairs=pairs, sizes=FileSizes(0, 0), quantizer=Quantizer(rewrite=declared))
    rotation.explain(found, pairs, Peers(pairs))
    return [each.excuse is not None for each in pairs]


class TestRotation:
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
