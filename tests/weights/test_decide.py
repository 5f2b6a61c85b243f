"""Each bound of the decision, from both sides. The numbers are literal, so that moving a threshold fails a test."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, deviation, in_blocks, lazy, moved, weight
from validator.tensors.dtypes import FLOAT8E4M3FN, FLOAT16, UINT4
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import CHUNK
from validator.tensors.tensor import Tensor
from validator.weights.causes import Cause
from validator.weights.decide import MAY_BE_TUNED, NOT_AS_PROMISED, SHOWS_NO_TUNING, decide, decide_on_deviation
from validator.weights.deviation import InputChannels, WorstBlock
from validator.weights.measure import GridComparison
from validator.weights.pair import Rounding, WeightPair
from validator.weights.scales import has_shifted_channel
from validator.weights.verdict import State

# What the scales say: they span this source's extremes, or other values, or cannot tell.
OWN_SCALES = coded([-381, 100], scale=3.0)
FOREIGN_SCALES = coded([-370, 100], scale=3.0)
SILENT_SCALES = coded([-371, 100], scale=4.0)
CODE_BOOK = coded([-3, 1], dtype=UINT4, scale=3.0, levels=(-1, 0, 0.25, 1))
FOREIGN_CODE_BOOK = replace(CODE_BOOK, expected=coded([-2, 1]).expected)
FLOAT8 = coded([-3, 1], dtype=FLOAT8E4M3FN)
HALVES = cast([1], [1], FLOAT16)

ONES = lazy(1, (1, 2))
ONE_EXACT_INPUT = InputChannels(total=100, exact=1, dead=0)


def in_words(verdict):
    if verdict.state is State.DOUBTFUL:
        words = {MAY_BE_TUNED: "may be tuned", NOT_AS_PROMISED: "not as promised", SHOWS_NO_TUNING: "noisy"}[
            verdict.doubt
        ]
    elif verdict.diagnosis.is_known:
        assert verdict.state is State.WRONG
        words = verdict.diagnosis.cause.name.lower().replace("_", " ")
    elif verdict.local:
        assert verdict.state is State.WRONG
        words = "local"
    else:
        words = verdict.state.name.lower()
    return f"{words}, unanchored" if verdict.unanchored else words


def ruling(pair=OWN_SCALES, promise=Rounding.UNKNOWN, **measured):
    """Decide on a tensor that measures as `deviation` has it, but for the given figures."""
    comparison = GridComparison(replace(pair, rounding=promise))
    return in_words(decide_on_deviation(comparison, deviation(**measured)))


class TestNearestCodes:
    def test_an_empty_or_unchanged_tensor_is_identical(self):
        assert in_words(decide(cast([], []))) == "identical"
        assert in_words(decide(cast([1, math.nan], [1, math.nan]))) == "identical"

    def test_a_tensor_that_kept_its_type_may_not_differ_in_the_last_bit(self):
        assert in_words(decide(cast([1, 2, 3], [1, 2, 3 + 2**-22]))) == "local"

    def test_so_is_one_with_the_same_bytes(self):
        tensor = Tensor("w", FLOAT16, (2,), b"1234")
        assert in_words(decide(WeightPair("w", tensor, FLOAT16, Encoded.plain(tensor)))) == "identical"

    def test_every_chunk_of_it_counts(self):
        assert in_words(decide(cast(np.ones(CHUNK + 1), moved(np.ones(CHUNK + 1), 1, 1)))) == "local"

    def test_up_to_half_of_the_values_may_be_clipped(self):
        assert in_words(decide(coded([200] * 50 + [1] * 50))) == "exact"
        assert in_words(decide(coded([200] * 51 + [1] * 49))) == "scale too small"

    def test_of_two_values_both_may_be_clipped(self):
        assert in_words(decide(coded([200]))) == "exact"
        assert in_words(decide(coded([200, -200]))) == "exact"
        assert in_words(decide(coded([200, 200, 1]))) == "scale too small"

    def test_codes_may_stop_two_steps_short_of_what_the_scales_span(self):
        codes = [[63, 0], [63, 0], [63, 0]]
        assert in_words(decide(coded([[65, 0], [65, 0], [64, 0]], codes))) == "exact"
        assert in_words(decide(coded([[65, 0], [65, 0], [65.01, 0]], codes))) == "cut off"

    def test_scales_that_were_chosen_to_clip_may_cut_off_more(self):
        assert in_words(decide(coded([70.3, 0], [63, 0]))) == "exact"
        assert in_words(decide(coded([211, 0], [63, 0], scale=3.0))) == "exact"


class TestLocalDamage:
    def test_gross_errors_in_a_tensor_that_is_mostly_exact(self):
        gross = {"far": 3000, "far_noise": 25 * 3000}
        assert ruling(off=4999, **gross) == "local"
        assert ruling(off=5000, **gross) == "tuned"

    def test_an_error_is_gross_from_half_a_typical_weight(self):
        assert ruling(far=3000, far_noise=75_000) == "local"
        assert ruling(far=3000, far_noise=74_999) == "tuned"

    def test_most_codes_that_are_off_must_be_far(self):
        assert ruling(off=4000, far=2001, far_noise=10**6) == "local"
        assert ruling(off=4000, far=2000, far_noise=10**6) == "tuned"

    def test_most_inputs_are_exact(self):
        assert ruling(inputs=InputChannels(100, exact=51, dead=0)) == "local"
        assert ruling(inputs=InputChannels(100, exact=50, dead=0)) == "tuned"

    def test_a_tenth_of_the_blocks(self):
        assert ruling(off_blocks=99, far_blocks=99) == "local"
        assert ruling(off_blocks=100, far_blocks=100) == "local"
        assert ruling(off_blocks=101, far_blocks=101) == "tuned"

    def test_tuning_moves_more_blocks_by_one_than_far(self):
        assert ruling(off_blocks=100, far_blocks=50) == "local"
        assert ruling(off_blocks=100, far_blocks=49) == "tuned"

    def test_lost_blocks_beside_an_exact_one(self):
        assert ruling(off_blocks=999, far_blocks=600, lost_blocks=301) == "local"
        assert ruling(off_blocks=999, far_blocks=600, lost_blocks=300) == "tuned"
        assert ruling(off_blocks=1000, far_blocks=600, lost_blocks=301) == "tuned"

    def test_a_hundredth_of_the_codes(self):
        assert ruling(off=99, far=50, far_blocks=1000) == "local"
        assert ruling(off=100, far=50, far_blocks=1000) == "local"
        assert ruling(off=101, far=50, far_blocks=1000) == "tuned"

    def test_a_tenth_of_the_floats(self):
        assert ruling(HALVES, off=1000, far_blocks=1000) == "local"
        assert ruling(HALVES, off=1001, far_blocks=1000) == "wrong"

    def test_one_value_of_a_short_tensor(self):
        one_block = {"blocks": 1, "off_blocks": 1, "far_blocks": 1, "far": 1, "far_noise": 1}
        assert ruling(HALVES, total=3, off=1, **one_block) == "local"
        assert ruling(HALVES, total=2, off=1, **one_block) == "wrong"
        assert ruling(HALVES, total=9, off=2, **one_block) == "wrong"

    def test_codes_off_by_one_in_a_hundredth_of_the_blocks(self):
        stray = {"far": 0, "off": 11, "max_steps": 0.75}
        assert ruling(off_blocks=9, **stray) == "local"
        assert ruling(off_blocks=10, **stray) == "local"
        assert ruling(off_blocks=11, blocks=1099, **stray) == "tuned"
        assert ruling(blocks=4, off_blocks=1, **stray) == "local"
        assert ruling(blocks=4, off_blocks=2, **stray) == "tuned"

    def test_tuning_flips_the_codes_that_are_nearest_to_a_tie(self):
        stray = {"far": 0, "off_blocks": 5, "max_steps": 0.75}
        assert ruling(total=10_001, off=50, **stray) == "local"
        assert ruling(total=10_000, off=50, **stray) == "tuned"
        assert ruling(total=10_000, off=51, **stray) == "tuned"

    @pytest.mark.parametrize("promise", Rounding)
    def test_factors_that_were_estimated_may_leave_stray_codes(self, promise):
        stray = {"far": 0, "off": 2, "off_blocks": 2, "max_steps": 0.53}
        assert ruling(replace(FOREIGN_SCALES, gain=ONES, uncertainty=ONES), promise, **stray) == "tuned"
        assert ruling(replace(FOREIGN_SCALES, gain=ONES), promise, **stray) == "local"
        assert ruling(replace(FOREIGN_SCALES, uncertainty=ONES), promise, **stray) == "local"

    def test_but_no_far_ones_and_no_broken_promise(self):
        estimated = replace(OWN_SCALES, gain=ONES, uncertainty=ONES)
        assert ruling(estimated, off=2, far=2, off_blocks=2, far_blocks=2) == "local"
        assert ruling(estimated, Rounding.NEAREST, far=0) == "not as promised"


class TestScalesAndZeroPoints:
    def test_other_scales_must_cost_a_decibel(self):
        assert ruling(grid_error=1001, best_scales=800) == "other scales"
        assert ruling(grid_error=1000, best_scales=800) == "tuned"
        assert ruling(grid_error=999, best_scales=800) == "tuned"

    def test_in_a_few_blocks_they_need_not(self):
        assert ruling(grid_error=801, best_scales=800, off_blocks=100) == "other scales"

    def test_a_refit_must_leave_under_a_quarter_of_the_excess(self):
        assert ruling(grid_error=2400, best_scales=1199) == "other scales"
        assert ruling(grid_error=2400, best_scales=1200) == "tuned"

    def test_a_zero_point_may_be_off_by_half_a_step(self):
        assert ruling(grid_error=3301, best_zero_points=800) == "other zero points"
        assert ruling(grid_error=3300, best_zero_points=800) == "tuned"
        assert ruling(grid_error=3301) == "tuned"


RUINS = {
    "blank": {"blank_blocks": 1},
    "outlier": {"worst_lost_block": 4.01, "lost_blocks": 51},
    "leaps": {"far_noise": 2500, "far_square_steps": 6400},
}


class TestRuinedBlocks:
    def test_nothing_tunes_a_cast(self):
        assert ruling(HALVES) == "wrong"

    def test_codes_must_correlate_with_the_source(self):
        assert ruling(correlation=0.5) == "tuned"
        assert ruling(correlation=0.499) == "wrong"

    def test_a_lost_block_stands_out_at_four_times_the_rms_error(self):
        assert ruling(worst_lost_block=4.01, lost_blocks=51) == "wrong"
        assert ruling(worst_lost_block=4.0, lost_blocks=51) == "tuned"
        assert ruling(worst_lost_block=3.9, lost_blocks=51) == "tuned"
        assert ruling(worst_lost_block=4.01, lost_blocks=50) == "tuned"

    def test_and_never_within_a_step(self):
        assert ruling(square_steps=100, worst_lost_block=1.01, lost_blocks=51) == "wrong"
        assert ruling(square_steps=100, worst_lost_block=1.0, lost_blocks=51) == "tuned"

    def test_far_codes_leap_from_eight_steps(self):
        assert ruling(far_noise=2500, far_square_steps=6401) == "wrong"
        assert ruling(far_noise=2500, far_square_steps=6400) == "wrong"
        assert ruling(far_noise=2500, far_square_steps=6399) == "tuned"
        assert ruling(far_noise=2499, far_square_steps=6400) == "tuned"

    def test_at_most_a_tenth_of_the_codes_leap(self):
        assert ruling(far=1000, far_noise=10**6, far_square_steps=10**6) == "wrong"
        assert ruling(far=1001, far_noise=10**6, far_square_steps=10**6) == "tuned"

    @pytest.mark.parametrize("ruin", RUINS.values(), ids=RUINS)
    def test_the_dead_inputs_of_gptq_excuse_them(self, ruin):
        assert ruling(inputs=InputChannels(100, exact=1, dead=1), **ruin) == "tuned"
        assert ruling(inputs=InputChannels(100, exact=1, dead=0), **ruin) == "wrong"
        assert ruling(inputs=InputChannels(100, exact=0, dead=1), **ruin) == "wrong"

    @pytest.mark.parametrize(("value", "verdict"), [(math.nan, "wrong"), (math.inf, "wrong"), (1e30, "tuned")])
    def test_nothing_excuses_a_value_that_is_not_finite(self, value, verdict):
        worst = WorstBlock((0, 0), decoded=(1.0, value), expected=(1.0, 1.0), all_zero=False)
        assert ruling(inputs=InputChannels(100, exact=1, dead=1), worst=worst) == verdict


class TestPromises:
    @pytest.mark.parametrize(
        ("promise", "with_own_scales", "with_foreign_scales"),
        [
            (Rounding.NEAREST, "not as promised", "not as promised"),
            (Rounding.USUALLY_NEAREST, "tuned", "not as promised"),
            (Rounding.TUNED, "tuned", "tuned"),
            (Rounding.UNKNOWN, "tuned", "tuned"),
        ],
    )
    def test_every_code_is_a_neighbour(self, promise, with_own_scales, with_foreign_scales):
        assert ruling(OWN_SCALES, promise, far=0) == with_own_scales
        assert ruling(FOREIGN_SCALES, promise, far=0) == with_foreign_scales

    def test_the_promise_does_not_bind_a_cast(self):
        assert ruling(HALVES, Rounding.NEAREST, far=0) == "tuned"

    def test_drift_is_slight_up_to_half_the_power_of_rounding(self):
        assert ruling(FOREIGN_SCALES, Rounding.NEAREST, grid_error=1199) == "not as promised"
        assert ruling(FOREIGN_SCALES, Rounding.NEAREST, grid_error=1200) == "not as promised"
        assert ruling(FOREIGN_SCALES, Rounding.NEAREST, grid_error=1201) == "other checkpoint"

    def test_under_a_presumed_promise_up_to_all_of_it(self):
        assert ruling(FOREIGN_SCALES, Rounding.USUALLY_NEAREST, grid_error=1599) == "not as promised, unanchored"
        assert ruling(FOREIGN_SCALES, Rounding.USUALLY_NEAREST, grid_error=1600) == "not as promised, unanchored"
        assert ruling(FOREIGN_SCALES, Rounding.USUALLY_NEAREST, grid_error=1601) == "other checkpoint"

    def test_a_tensor_that_was_tuned_against_its_promise_is_a_warning(self):
        assert ruling(OWN_SCALES, Rounding.NEAREST) == "not as promised"
        assert ruling(FOREIGN_SCALES, Rounding.NEAREST, inputs=ONE_EXACT_INPUT) == "not as promised"
        assert ruling(SILENT_SCALES, Rounding.NEAREST) == "other checkpoint"
        assert ruling(OWN_SCALES, Rounding.NEAREST, square_steps=10**5, noise=10**5) == "wrong"

    def test_a_quantizer_that_tunes_may_choose_its_scales(self):
        assert ruling(FOREIGN_SCALES, Rounding.TUNED, square_steps=2500) == "tuned"
        assert ruling(FOREIGN_SCALES, Rounding.TUNED, square_steps=10_000) == "noisy"
        assert ruling(FOREIGN_SCALES, Rounding.TUNED, square_steps=10_001) == "other checkpoint"


class TestTuning:
    @pytest.mark.parametrize("promise", [Rounding.UNKNOWN, Rounding.TUNED])
    def test_beyond_half_a_step_rms_it_needs_an_exact_input(self, promise):
        assert ruling(promise=promise, square_steps=2500) == "tuned"
        assert ruling(promise=promise, square_steps=2501) == "noisy"
        assert ruling(promise=promise, square_steps=10_000, inputs=ONE_EXACT_INPUT) == "tuned"
        assert ruling(promise=promise, square_steps=10_001, inputs=ONE_EXACT_INPUT) == "may be tuned"

    def test_training_that_nothing_announces_keeps_twenty_decibels(self):
        assert ruling(square_steps=10_001, noise=9999) == "may be tuned"
        assert ruling(square_steps=10_001, noise=10_000) == "wrong"

    def test_a_float_grid_counts_in_the_even_steps_that_round_as_well(self):
        assert ruling(FLOAT8, square_steps=10**6, rounding=800, grid_error=2400) == "tuned"
        assert ruling(FLOAT8, square_steps=10**6, rounding=800, grid_error=9600) == "noisy"
        assert ruling(FLOAT8, square_steps=1, rounding=800, grid_error=9601) == "may be tuned"
        assert ruling(FLOAT8, square_steps=10_001, rounding=0) == "may be tuned"

    def test_fine_tuning_stays_under_a_tenth_of_the_power(self):
        assert ruling(promise=Rounding.TUNED, square_steps=10**5, noise=99_999) == "may be tuned"
        assert ruling(promise=Rounding.TUNED, square_steps=10**5, noise=100_000) == "wrong"
        assert ruling(square_steps=10**5, noise=100_001, inputs=ONE_EXACT_INPUT) == "may be tuned"

    def test_only_gptq_tunes_a_code_book(self):
        assert ruling(CODE_BOOK, inputs=ONE_EXACT_INPUT) == "tuned"
        assert ruling(CODE_BOOK) == "wrong"
        assert ruling(FOREIGN_CODE_BOOK) == "other checkpoint"

    def test_under_foreign_scales_half_a_step_is_rounding_twice(self):
        assert ruling(FOREIGN_SCALES, square_steps=2499) == "tuned, unanchored"
        assert ruling(FOREIGN_SCALES, square_steps=2500) == "tuned, unanchored"
        assert ruling(FOREIGN_SCALES, square_steps=2501) == "may be tuned, unanchored"
        assert ruling(FOREIGN_SCALES, square_steps=10_000) == "may be tuned, unanchored"
        assert ruling(FOREIGN_SCALES, square_steps=10_001) == "other checkpoint"

    def test_what_anchors_a_tensor_to_its_source(self):
        assert ruling(SILENT_SCALES) == "tuned"
        assert ruling(FOREIGN_SCALES, best_zero_points=800) == "tuned"
        assert ruling(FOREIGN_SCALES, inputs=ONE_EXACT_INPUT) == "tuned"

    def test_gptq_leaves_at_most_half_of_the_inputs_exact(self):
        assert ruling(FOREIGN_SCALES, inputs=InputChannels(100, exact=50, dead=0)) == "tuned"
        neighbours = {"pair": FOREIGN_SCALES, "promise": Rounding.USUALLY_NEAREST, "far": 0}
        assert ruling(inputs=InputChannels(100, exact=50, dead=0), **neighbours) == "tuned"
        assert ruling(inputs=InputChannels(100, exact=51, dead=0), **neighbours) == "not as promised"

    def test_chance_must_leave_an_input_exact_less_than_once_in_a_hundred_tensors(self):
        inputs = InputChannels(1000, exact=1, dead=0)  # ten values each, and 1000 * 0.31623**10 is 0.01
        assert ruling(FOREIGN_SCALES, inputs=inputs, off=6838) == "tuned"
        assert ruling(FOREIGN_SCALES, inputs=inputs, off=6837) == "tuned, unanchored"


class TestShiftedChannels:
    @staticmethod
    def is_found(shifts, *, transposed=False, rows=2):
        """Whether a last row is, whose source lies so many steps nearer to zero than its codes."""
        signs = np.resize([1, 1, -1, -1], (rows, len(shifts)))
        source = 9.0 * signs
        source[-1] -= shifts * signs[-1]
        pair = coded(source.T, 9 * signs.T) if transposed else coded(source, 9 * signs)
        return has_shifted_channel(GridComparison(pair))

    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize(("shift", "found"), [(0.51, True), (0.49, False), (-0.51, True), (-0.49, False)])
    def test_by_over_half_a_step(self, transposed, shift, found):
        assert self.is_found(np.full(32, shift), transposed=transposed) is found

    def test_and_six_standard_errors(self):
        assert self.is_found(np.resize([1.26 - 1, 1.26 + 1], 64))
        assert not self.is_found(np.resize([1.24 - 1, 1.24 + 1], 64))

    def test_a_source_value_of_zero_does_not_hide_it(self):
        assert self.is_found(np.r_[np.full(63, 2.0), 9.0])

    def test_a_short_channel_shows_nothing(self):
        assert not self.is_found(np.full(31, 2.0))

    def test_the_first_256_values_of_every_channel_count(self):
        assert self.is_found(np.r_[np.full(256, 2.0), np.full(256, -2.0)], rows=1025)
        assert not self.is_found(np.r_[np.full(128, 2.0), np.full(128, -2.0)])

    def test_a_channel_is_read_on_only_if_its_first_32_values_are_shifted(self):
        assert self.is_found(np.r_[np.full(32, 0.51), np.full(224, 2.0)])
        assert not self.is_found(np.r_[np.full(32, 0.49), np.full(224, 2.0)])

    def test_a_dead_channel_is_not_one(self):
        assert not has_shifted_channel(GridComparison(coded([[9.0] * 32, [5.0] * 32], [[9] * 32, [0] * 32])))


class TestTensorsThatMeasureThemselves:
    SOURCE = weight()
    NEAREST = coded(SOURCE)
    NEIGHBOURS = coded(SOURCE, np.rint(SOURCE + weight(spread=0.1, seed=1)))

    def test_without_flaws(self):
        assert in_words(decide(in_blocks(self.NEAREST))) == "exact"
        assert in_words(decide(in_blocks(self.NEAREST, identical=True))) == "identical"

    def test_wrong_as_a_whole(self):
        assert in_words(decide(in_blocks(self.NEAREST, cause=Cause.UNKNOWN))) == "wrong"

    def test_flaws_in_a_tenth_of_the_blocks_are_local(self):
        assert in_words(decide(in_blocks(self.NEIGHBOURS, not_nearest=1))) == "local"
        assert in_words(decide(in_blocks(self.NEIGHBOURS, not_nearest=9, damaged=1))) == "local"
        assert in_words(decide(in_blocks(self.NEIGHBOURS, not_nearest=11))) == "tuned"
        assert in_words(decide(in_blocks(self.NEIGHBOURS, not_nearest=1, damaged=10))) == "tuned"

    @pytest.mark.parametrize(
        "found", [{"damaged": 50}, {"not_nearest": 50, "reproduced": True}, {"not_nearest": 50, "doubt": "why"}]
    )
    def test_flaws_that_tuning_does_not_account_for(self, found):
        assert in_words(decide(in_blocks(self.NEIGHBOURS, **found))) == "wrong"

    def test_flaws_stand_if_the_grid_shows_none_or_another_source(self):
        assert in_words(decide(in_blocks(self.NEAREST, not_nearest=50))) == "wrong"
        drifted = coded(3 * self.SOURCE, np.rint(self.SOURCE + weight(spread=0.5, seed=1)), scale=3.0)
        assert decide(drifted).unanchored
        assert in_words(decide(in_blocks(drifted, not_nearest=50))) == "wrong"

    def test_damage_on_the_grid_is_found(self):
        damaged = coded(moved(self.SOURCE, 3, 90), np.rint(self.SOURCE))
        assert in_words(decide(in_blocks(damaged, not_nearest=50))) == "local"

    @pytest.mark.parametrize(
        ("found", "verdict"),
        [({}, "may be tuned"), ({"far": 1}, "wrong"), ({"damaged": 1}, "wrong"), ({"cause": Cause.UNKNOWN}, "wrong")],
    )
    def test_without_a_grid_only_neighbours_may_be_tuned(self, found, verdict):
        assert in_words(decide(in_blocks(self.NEAREST, has_codes=False, not_nearest=50, **found))) == verdict
