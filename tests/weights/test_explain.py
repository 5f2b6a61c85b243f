"""Each number that an excuse or a range depends on, from either side. test_conformance.py has the excuses on files."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, lazy, moved, weight
from validator.tensors.dtypes import FLOAT8E4M3FN, FLOAT16, INT4, INT8, INT16, INT32
from validator.weights.correspond import Counterpart, Use
from validator.weights.decide import decide
from validator.weights.explain import mask
from validator.weights.scales import coarse_below
from validator.weights.scaling import decibels_lost


class TestRange:
    @pytest.mark.parametrize(("clipped", "is_sound"), [(128, True), (129, False)])
    def test_an_eighth_of_the_values_may_be_clipped(self, clipped, is_sound):
        source = weight()
        source.flat[:clipped] = 500
        assert decide(coded(source)).sound is is_sound

    @pytest.mark.parametrize(
        ("grid", "ends", "is_sound"),
        [
            ({"dtype": INT4}, (-7, 7), False),
            ({"dtype": INT16}, (-32768, 32767), False),
            ({"dtype": INT4}, (-4, 3), True),
            ({"dtype": INT4._replace(bits=3)}, (-4, 3), True),
            ({"dtype": INT32}, (-128, 127), True),
            ({"dtype": INT4, "levels": (-8.0, 0.0, 7.0)}, (-8, 7), True),
        ],
    )
    def test_that_holds_for_ranges_of_4_to_16_bits(self, grid, ends, is_sound):
        codes = np.resize([*ends, 0, 0, 0, 0], (16, 12))
        assert decide(coded(9.13 * codes, codes, **grid)).sound is is_sound

    @pytest.mark.parametrize(("clipped", "is_sound"), [(31, True), (32, False)])
    def test_and_from_32_values(self, clipped, is_sound):
        assert decide(coded(moved(np.zeros((8, 16)), clipped, 500))).sound is is_sound

    def test_a_range_is_looked_at_under_three_decibels_a_bit(self):
        bounds = [coarse_below(coded([1], dtype=dtype).stored) for dtype in (INT8, FLOAT8E4M3FN)]
        assert bounds == pytest.approx([24.08, 15.05])

    def test_more_may_be_if_that_costs_little(self):
        source = weight()
        source.flat[:400] = 130
        assert decide(coded(source)).sound

    @pytest.mark.parametrize(("codes", "is_remarked"), [(32, True), (33, False)])
    def test_over_an_eighth_of_the_codes_are_used(self, codes, is_remarked):
        source = weight(spread=2.0)
        source[0, :2] = -16.2, codes - 17.2
        remark = decide(coded(source, source.round(), scale=1.001)).remark
        assert remark.partition(",")[0] == ("it uses 32 of 256 codes" if is_remarked else "")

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
        (-1e38 * 0.99, -1e4, Use(), False),
        (-1e37, -1e4, Use(masks_scores=True), True),
        (-1e37, -105, Use(masks_scores=True), True),
        (-1e37, -104, Use(masks_scores=True), False),
        (-104, -1e4, Use(masks_scores=True), True),
        (-103, -1e4, Use(masks_scores=True), False),
        (1e37, 1e4, Use(is_bound=True), True),
        (1e37, 1e3, Use(is_bound=True), False),
    ],
)
def test_masks(before, after, use, is_mask):
    with np.errstate(all="ignore"):
        assert bool(mask.explain(Counterpart.of(cast([0, before], [0, after], FLOAT16)), use)) is is_mask


@pytest.mark.parametrize(
    "pair",
    [
        cast([1, -3e38], [2, -1e4], FLOAT16),
        cast([1, 1], [1, 1 + 2**-10], FLOAT16),
        cast([0, -3e38], [0, -1e4]),
        coded([0, -3e38], [0, -110]),
    ],
    ids=["another value changed too", "no mask changed", "kept its type", "codes"],
)
@pytest.mark.parametrize("use", [Use(), Use(masks_scores=True), Use(is_bound=True)])
def test_what_is_no_mask_wherever_it_is_used(pair, use):
    with np.errstate(all="ignore"):
        assert mask.explain(Counterpart.of(pair), use) is None
