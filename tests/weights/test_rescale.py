"""Fitting a factor to each channel."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, deviation, in_blocks, moved, weight
from validator.tensors.dtypes import INT4, INT8, INT16, UINT8
from validator.tensors.lazy import CHUNK, Mapped
from validator.weights.channel_fit import _gains_little, _leaves_few_off, fit_channels, may_be_rescaled, with_factors
from validator.weights.factors import Factor, Fit, fit, fit_without_outliers
from validator.weights.measure import GridComparison
from validator.weights.pair import Channels, Rounding
from validator.weights.verdict import State

SOURCE = weight((32, 32), spread=15)
INPUTS = np.linspace(0.7, 1.4, 32)[None, :]
OUTPUTS = np.linspace(1.4, 0.7, 32)[:, None]
RESCALED = np.rint(SOURCE * INPUTS * OUTPUTS)
ONE_FACTOR = Channels((1, 1), (1, 1))


def factor(value, bound):
    return Factor(np.array(value, float, ndmin=1), np.array(bound, float, ndmin=1))


def test_factors_agree_within_the_sum_of_their_bounds():
    assert factor(2, 0.25).agrees(factor(2.25, 0.25))
    assert factor(2, 0.25).agrees(factor(2.5, 0.25))
    assert not factor(2, 0.25).agrees(factor(2.51, 0.25))


def test_a_mean_follows_the_better_known_values():
    assert factor([2, 5], [10, 20]).mean((0,)).value == pytest.approx(2.6)
    with np.errstate(all="ignore"):
        assert factor([2, 5], [np.inf, np.inf]).mean((0,)).value == 1


@pytest.mark.parametrize(("bound", "uncertainty"), [(0.099, 9.9), (0.101, 10), (np.inf, 10)])
def test_the_doubt_about_a_factor_stops_at_a_tenth(bound, uncertainty):
    pair = with_factors(coded([100]), outputs=factor(1, bound))
    assert pair.uncertainty.array() == pytest.approx(uncertainty)


def test_a_second_fit_leaves_out_what_the_first_missed_by_over_three_sigmas():
    def refitted(miss):
        comparison = GridComparison(cast([[10] * 4], [[10, 10, 10, 10 + miss]]))
        ones = Factor(np.ones((1, 1)), np.zeros((1, 1)))
        return fit_without_outliers(comparison, Fit(ones, ones), noise=4).outputs.value.item()

    assert refitted(3) == pytest.approx(1.075)
    assert refitted(3.01) == 1


@pytest.mark.parametrize(
    ("dtype", "found"), [(INT8, 1), (INT4._replace(bits=5), 1), (INT4, 0.5), (INT4._replace(bits=3), 0.5)]
)
@pytest.mark.parametrize("end", [0, 1])
def test_saturated_codes_count_only_at_four_bits_and_fewer(dtype, found, end):
    code = dtype.range[end]
    comparison = GridComparison(coded([2 * code, 1], [code, 1], dtype))
    assert fit(comparison, ONE_FACTOR).outputs.value == pytest.approx(found, abs=0.04)


def test_nor_do_codes_beyond_the_ends_at_which_awq_may_clip():
    pair = coded([-250, 250, 1], [0, 255, 129], UINT8, zero=128, rounding=Rounding.TUNED)
    assert fit(GridComparison(pair), ONE_FACTOR).outputs.value == pytest.approx(0.945, abs=0.001)


def test_with_one_input_the_output_factor_says_it_all():
    found = fit(GridComparison(coded([[10, 20]], [[20, 40]])), ONE_FACTOR)
    assert (found.inputs.value, found.inputs.bound, found.outputs.value) == (1, 0, 2)


@pytest.mark.parametrize("limit", ["MAX_KEPT_SUMS", "MAX_KEPT_TENSOR"])
@pytest.mark.parametrize(("values", "is_reread"), [(1025, False), (1024, False), (1023, True)])
def test_a_weight_is_read_once_if_its_sums_fit_in_memory(monkeypatch, limit, values, is_reread):
    monkeypatch.setattr(f"validator.weights.factors.{limit}", values)
    reads = []
    pair = coded(SOURCE, RESCALED)
    counted = Mapped(lambda chunk: reads.append(chunk) or chunk, pair.expected)
    found = fit(GridComparison(replace(pair, expected=counted)), pair.channels)
    np.testing.assert_allclose(found.inputs.value * found.outputs.value, INPUTS * OUTPUTS, rtol=0.03)
    assert (len(reads) > 1) is is_reread
    assert len(reads) < 1 + 2 * 8  # it settles before its rounds are used up


def test_a_flat_factor_is_laid_along_its_channels():
    pair = with_factors(coded(np.ones((2, 2))), inputs=factor(10, 0), outputs=factor([2, 3], 0))
    assert pair.expected.array().tolist() == [[20, 20], [30, 30]]
    spread = Factor(np.array([[1, 2], [3, 4]]), np.zeros(1))
    assert with_factors(coded(np.ones((2, 2))), outputs=spread).expected.array().tolist() == [[1, 2], [3, 4]]


def test_more_channels_than_a_chunk_are_not_fitted():
    assert may_be_rescaled(coded([1], channels=Channels((1, CHUNK), (1, 1))))
    assert not may_be_rescaled(coded([1], channels=Channels((1, CHUNK + 1), (1, 1))))


def test_a_channel_of_zeros_has_no_known_factor():
    with np.errstate(all="ignore"):
        outputs = fit(GridComparison(coded([[0, 0], [0.25, 0.25]], 1)), Channels((1, 1), (2, 1))).outputs
    assert outputs.value.ravel().tolist() == [1, 4]
    assert outputs.bound[0] == np.inf


def test_a_quarter_of_the_signs_may_be_opposed():
    def signs(opposed):
        return coded([1] * (400 + opposed), [1] * 300 + [0] * 100 + [-1] * opposed)

    assert may_be_rescaled(signs(100))
    assert not may_be_rescaled(signs(101))


def test_only_codes_with_channels_are_fitted():
    assert fit_channels(coded(SOURCE, RESCALED, channels=None)) is None
    assert fit_channels(in_blocks(coded(SOURCE, RESCALED), has_codes=False)) is None


def test_a_rescale_leaves_up_to_three_quarters_of_the_error():
    assert not _gains_little(deviation(noise=1000), deviation(noise=750))
    assert _gains_little(deviation(noise=1000), deviation(noise=751))
    assert not _gains_little(deviation(), None)


def test_a_rescale_with_damage_leaves_under_a_quarter_of_the_codes_off():
    assert _leaves_few_off(deviation(off=1000), deviation(off=249))
    assert not _leaves_few_off(deviation(off=1000), deviation(off=250))
    assert not _leaves_few_off(deviation(off=1000), deviation(off=251))
    assert not _leaves_few_off(None, deviation())


def test_both_factors_are_found():
    found = fit_channels(coded(SOURCE, RESCALED))
    assert found.verdict.sound
    np.testing.assert_allclose(found.inputs.value * found.outputs.value, INPUTS * OUTPUTS, rtol=0.03)


@pytest.mark.parametrize("build", [coded, cast])
def test_damage_in_a_rescaled_weight_stands_out(build):
    found = fit_channels(build(SOURCE, moved(RESCALED if build is coded else SOURCE * INPUTS, 1, 60)))
    assert (found.verdict.state, found.verdict.local, found.pair.fitted) == (State.WRONG, True, True)


@pytest.mark.parametrize(("chunk", "is_found"), [(1025, True), (1024, True), (1023, False)])
def test_damage_that_outweighs_a_rescale_is_trimmed_away_in_a_weight_of_one_chunk(monkeypatch, chunk, is_found):
    monkeypatch.setattr("validator.weights.channel_fit.CHUNK", chunk)
    codes = np.rint(SOURCE * (1 + INPUTS / 8))
    codes[[0, 1, 2], [0, 5, 10]] += 100
    found = fit_channels(coded(SOURCE, codes, INT16))
    assert (found is not None and found.verdict.local) is is_found


def test_damage_alone_is_reported_without_factors():
    found = fit_channels(coded(SOURCE, moved(np.rint(SOURCE), 1, 60)))
    assert (found.verdict.state, found.verdict.local, found.pair.fitted) == (State.WRONG, True, False)


def test_noise_is_no_rescale():
    assert fit_channels(coded(SOURCE, np.rint(SOURCE + weight((32, 32), spread=3, seed=1)))) is None


def test_a_negative_factor_is_no_rescale():
    assert fit_channels(coded(SOURCE, RESCALED * moved(np.ones(32), 1, -2))) is None
    assert fit_channels(coded(SOURCE, RESCALED * moved(np.ones(32), 1, -1))).verdict.sound


class TestDeadInputs:
    """As GPTQ leaves them: the first input is rounded plainly, the last is zero, and the others are tuned."""

    def fitted(self, factors):
        noise = weight((32, 32), spread=0.5, seed=1)
        noise[:, 0] = 0
        codes = np.rint(SOURCE * factors + noise)
        codes[:, -1] = 0
        return fit_channels(coded(SOURCE, codes))

    def test_they_are_no_rescale(self):
        assert self.fitted(1) is None

    def test_a_rescale_beside_them_is_found(self):
        assert self.fitted(INPUTS / 0.7).inputs.significant
