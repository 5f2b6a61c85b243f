"""Estimating a factor for each channel, and applying one."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, in_blocks, lazy, weight
from validator.tensors.dtypes import BFLOAT16, FLOAT, FLOAT16, INT4, INT16
from validator.weights.explain.estimate import Estimate, as_computed, both_sides, estimate_factors
from validator.weights.scaling import Scaling, decibels_lost, rescaled, scaled

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SOURCE = weight((32, 32), spread=15)
INPUTS = np.linspace(0.7, 1.4, 32)[None, :]
OUTPUTS = np.linspace(1.4, 0.7, 32)[:, None]
ROWS, COLUMNS = (32, 1), (1, 32)


def estimate(logs, errors=1.0):
    logs = np.array(logs, float, ndmin=1)
    return Estimate(logs, np.broadcast_to(np.array(errors, float), logs.shape).copy())


def scaling(factor, tolerance=0.0, divides=False):
    return Scaling(np.array(factor, np.float32, ndmin=1), np.array(tolerance, np.float16, ndmin=1), divides)


class TestFitting:
    @pytest.mark.parametrize(("factors", "shape"), [(INPUTS, COLUMNS), (OUTPUTS, ROWS)])
    def test_the_factors_lie_within_their_errors(self, factors, shape):
        logs, errors = estimate_factors(coded(SOURCE, np.rint(SOURCE * factors)), shape)
        assert (np.abs(logs - np.log(factors).ravel()) < 4 * errors).all()
        assert errors.max() < 0.01

    @pytest.mark.parametrize(("count", "share"), [(100, 0.02**0.5), (512, 0.10933), (2000, 0.10933)])
    def test_the_error_falls_with_the_weights_read_down_to_a_tenth_of_one_weights(self, count, share):
        logs, errors = estimate_factors(coded([[4.0] * count], 8, scale=0.25), (1, 1))
        assert logs == pytest.approx([np.log(0.5)])
        assert errors == pytest.approx([share / 12**0.5 / 8 + 2**-17], rel=1e-4)

    def test_noise_beyond_rounding_widens_it(self):
        _, errors = estimate_factors(coded([[10.0] * 100], [18, 22] * 50), (1, 1))
        assert errors == pytest.approx([0.1 * 0.02**0.5], rel=1e-3)

    def test_finely_rounded_rows_count_for_more(self):
        logs, _ = estimate_factors(coded([[10.0], [10.0]], [[20], [1]], scale=[[1.0], [10.0]]), (1, 1))
        assert np.exp(logs) == pytest.approx([201 / 101])

    def test_a_code_books_gaps_are_its_steps(self):
        _, errors = estimate_factors(coded([[8.0] * 100], 8, INT4, levels=(0, 4, 8, 12), scale=0.5), (1, 1))
        assert errors == pytest.approx([0.02**0.5 / 12**0.5 / 2], rel=1e-3)

    @pytest.mark.parametrize(("has_codes", "systematic"), [(True, 0.1), (False, 0.25)])
    def test_a_type_without_a_zero_may_enlarge_a_channel_by_half_its_errors_power(self, has_codes, systematic):
        pair = in_blocks(coded([[8.0] * 100], [[4, 12] * 50]), has_codes=has_codes)
        assert estimate_factors(pair, (1, 1)).error == pytest.approx([0.5 * np.hypot(0.1, systematic)], rel=0.02)

    def test_a_float_is_as_precise_as_its_type(self):
        _, errors = estimate_factors(cast([[1.0] * 100] * 2, [[3.0] * 100] * 2, FLOAT16), (2, 1))
        assert errors / 2**-11 == pytest.approx([0.5 + (0.02 / 3) ** 0.5] * 2, rel=1e-3)

    def test_a_channel_that_rounded_to_zeros_gives_a_bound(self):
        logs, errors = estimate_factors(coded([[10.0, 10.0], [0, 0], [5, 5]], [[0, 0], [0, 0], [-5, -5]]), (3, 1))
        assert (logs[:2].tolist(), errors.tolist()) == ([pytest.approx(np.log(0.1 / 12**0.5)), 60], [np.inf] * 3)

    def test_and_one_that_noise_hides(self):
        assert estimate_factors(coded([[10.0] * 3], [[50, -50, 1]]), (1, 1)).error == np.inf

    def test_so_does_a_float_that_vanished(self):
        logs, _ = estimate_factors(cast([[1.0, 1.0]] * 2, [[0, 0]] * 2, FLOAT16), (2, 1))
        assert np.exp(logs) == pytest.approx([FLOAT16.underflow / 3**0.5] * 2)

    def test_the_doubt_about_the_other_side_is_passed_on(self):
        pair = coded([[1e4] * 4], 20000, INT16)
        logs, errors = estimate_factors(pair, (1, 1), [scaling(4, np.expm1(0.6))])
        assert (np.exp(logs), errors) == (pytest.approx([0.5]), pytest.approx([0.1], rel=1e-3))

    @pytest.mark.parametrize(("error", "factor"), [(0.24, 2), (0.26, 1), (np.inf, 1)])
    def test_values_whose_other_factor_is_not_known_are_left_out(self, error, factor):
        logs, _ = estimate_factors(coded([[10, 10]], [[10, 30]]), (1, 1), [scaling(1, [0, np.expm1(6 * error)])])
        assert np.exp(logs) == pytest.approx([factor])

    def test_unless_there_are_no_others(self):
        found = estimate_factors(coded([[10, 10]], [[30, 30]]), (1, 1), [scaling(1, np.inf)])
        assert (np.exp(found.log), found.error) == (pytest.approx([3]), pytest.approx([1000]))

    def test_an_offset_is_added_to_both_sides(self):
        logs, _ = estimate_factors(cast([0.5, -0.5], [2, 0.5]), (2,), offset=1)
        assert np.exp(logs) == pytest.approx([2, 3])

    @pytest.mark.parametrize(
        ("values", "dtype"),
        [([1.5, 3], BFLOAT16), ([1.5, 1 + 2**-10], FLOAT16), ([1.5, 1.1], FLOAT), ([[1.5, 3], [1, 2]], FLOAT)],
    )
    def test_a_widened_vector_shows_the_type_that_it_was_computed_in(self, values, dtype):
        assert as_computed(cast(values, values)).dtype is dtype

    @pytest.mark.parametrize(("inputs", "outputs"), [(INPUTS, OUTPUTS), (INPUTS, 1), (1, OUTPUTS)])
    def test_both_sides_at_once(self, inputs, outputs):
        pair = cast(SOURCE, SOURCE * inputs * outputs)
        np.testing.assert_allclose(scaled(pair.expected, both_sides(pair)).array(), SOURCE * inputs * outputs, 1e-4)

    @pytest.mark.parametrize("factor", [1, 2])
    def test_rounding_and_a_common_factor_are_no_rescale(self, factor):
        assert both_sides(coded(SOURCE, np.rint(SOURCE * factor))) == []

    def test_one_rescaled_channel_is(self):
        assert both_sides(coded(SOURCE, np.rint(SOURCE * np.r_[1.5, np.ones(31)])))


class TestComparing:
    @pytest.mark.parametrize(
        ("logs", "errors", "is_rescaled"),
        [
            ([0.201] * 4, 0.1, True),
            ([0.199] * 4, 0.1, False),
            ([0.25] * 4, 0.125, False),
            ([9] * 4, [0.1, 0.1, 0.24, 1], True),
            ([9] * 4, [0.1, 0.1, 0.25, 1], False),
        ],
    )
    def test_most_channels_must_be_known_and_two_sigmas_from_one(self, logs, errors, is_rescaled):
        assert estimate(logs, errors).is_rescaled is is_rescaled

    @pytest.mark.parametrize(
        ("logs", "ratio"),
        [
            ([-0.021, 0, 0.021], np.exp(0.021)),
            ([-0.019, 0, 0.019], None),
            ([5, 5, 5], None),
            ([0, 0, 0, np.log(2) + 0.061, np.log(3)], 3),
            ([0, 0, 0, np.log(2) + 0.061], 2 * np.exp(0.061)),
            ([0, 0, 0, np.log(2) + 0.059], None),
        ],
    )
    def test_a_mismatch_is_typical_or_beyond_what_clipping_does(self, logs, ratio):
        assert estimate(logs, 0.01).mismatch() == pytest.approx(ratio)

    @pytest.mark.parametrize(("log", "growth", "found"), [(0.121, 1, True), (0.119, 1, False), (-0.121, 1, False)])
    @pytest.mark.parametrize("sign", [1, -1])
    def test_clipping_does_not_explain_a_channel_that_grew(self, log, growth, found, sign):
        assert (estimate([0, 0, 0, sign * log], 0.01).mismatch(sign * growth) is not None) is found

    def test_a_channel_that_clipping_spared_has_not_grown(self):
        assert estimate([-0.3, -0.3, -0.3, 0.01], 0.01).mismatch(growth=1) is None

    def test_channels_that_are_not_known_show_none(self):
        assert estimate([-9, 0, 9], [0.01, 1, 1]).mismatch() is None

    @pytest.mark.parametrize(
        ("coarse", "fine", "follows"),
        [
            ([6.1], [6.1], True),
            ([5.9], [5.9], False),
            ([100], [30], True),
            ([100], [29], False),
            ([0], [100], False),
            ([1.1] * 100, [0.2] * 100, True),
            ([1.3] * 100, [0.2] * 100, False),
        ],
    )
    def test_following_explains_half_of_the_distance_or_all_but_chance_and_six_sigmas(self, coarse, fine, follows):
        one, other = estimate(np.array(coarse) / 10, 0.1), estimate(np.array(fine) / 10, 0)
        assert (one.follows(other), other.follows(one)) == (follows, follows)

    def test_no_factors_are_followed_by_nothing(self):
        assert not estimate([0], 0.1).follows(estimate([0], 0), sigmas=0)

    def test_each_factor_comes_from_what_shows_it_best(self):
        best = estimate([1, 2], 0.1).improved(
            estimate([3, 4, 5], [0.2, 0.05, 0.01]), np.array([0, 1, 1]), divides=False
        )
        assert (best.log.tolist(), best.error.tolist()) == ([1, 5], [0.1, 0.01])

    @pytest.mark.parametrize(("divides", "logs"), [(False, [0, -1, 0, 0]), (True, [0, 0, 1, 0])])
    def test_a_bound_moves_only_a_factor_that_is_not_known(self, divides, logs):
        bounds = estimate([-1 + 2 * divides, -1, 1, -1 + 2 * divides], [np.inf, np.inf, np.inf, 9])
        assert estimate([0] * 4, [0.1, 1, 1, 1]).improved(bounds, np.arange(4), divides=divides).log.tolist() == logs

    def test_a_bias_may_take_any_factor_within_six_sigmas(self):
        near = estimate([1] * 4, [0.1, 0.1, 0.25, 0.1]).nearest_to(estimate([1.5, -9, 9]), np.arange(3))
        assert (near.log, near.error.any()) == (pytest.approx([1.5, 0.4, 9, 1]), False)


class TestApplying:
    def test_the_tolerance_is_six_sigmas(self):
        factor, tolerance, divides = estimate([np.log(2)], np.log(1.5) / 6).scaling()
        assert (factor, tolerance, divides) == (pytest.approx([2]), pytest.approx([0.5]), False)

    def test_factors_multiply_and_tolerances_add_up(self):
        pair = rescaled(coded([10, 20]), [scaling([2, 4], 0.125), scaling(8, 0.0625, divides=True)])
        assert (pair.expected.array().tolist(), pair.gain.array().tolist()) == ([[2.5, 10]], [[0.25, 0.5]])
        assert pair.uncertainty.array().ravel() == pytest.approx([2.5 * 0.1875, 1.875])

    @pytest.mark.parametrize(
        ("pair", "margin"),
        [(coded([100], scale=3.0), 53), (coded([100], 0, INT4, levels=(0, 1)), 50), (cast([100], [1]), 50)],
    )
    def test_an_unknown_factor_allows_half_of_a_value_and_a_step(self, pair, margin):
        assert rescaled(pair, [scaling(1, np.inf)]).uncertainty.array().item() == pytest.approx(margin)

    def test_a_value_of_zero_may_have_passed_through_float16(self):
        assert rescaled(cast([0], [0]), [scaling(1)]).uncertainty.array().item() == FLOAT16.underflow

    def test_what_was_known_of_the_values_is_scaled_too(self):
        known = replace(cast([1], [1]), uncertainty=lazy([3]), magnitude=lazy([5]), gain=lazy([7]))
        pair = rescaled(known, [scaling(2)])
        found = [each.array().item() for each in (pair.uncertainty, pair.magnitude, pair.gain)]
        assert found == pytest.approx([6, 10, 14])

    def test_a_norm_takes_its_factor_on_its_gain(self):
        pair = rescaled(cast([0.5], [2]), [scaling(2)], offset=1)
        assert (pair.expected.array().item(), pair.magnitude.array().item()) == (2, 4)

    @pytest.mark.parametrize(("source", "stored"), [([0, 0], [1, 1]), ([1, 1], [2, 4])])
    def test_without_a_signal_or_an_error_no_decibels_are_lost(self, source, stored):
        assert decibels_lost(rescaled(cast(source, stored), [scaling([2, 4])])) == 0
