"""What a bias may have moved by, from either side of each bound. test_sweep.py has the output of real tools."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, lazy
from validator.tensors.dtypes import INT8, INT32
from validator.tensors.lazy import CHUNK
from validator.weights.correspond import Counterpart, InputGrid, Quantizer, Use
from validator.weights.explain import bias
from validator.weights.outcomes import outcome_of
from validator.weights.pair import Certainty
from validator.weights.peers import Peers

# Each weight is 30.25 steps and loses a quarter of one. Inputs that are each a step of this grid off then move an
# output by 2.59 RMS, chance allowed for, and by 3.76 if their means also differ by as much as the peak.
WEIGHT = 30.25 * np.random.default_rng(0).choice([-1, 1], (64, 64))
RESPONSE = (WEIGHT.round() - WEIGHT).sum(1)
GRID = InputGrid(peak=1.28, step=0.01)
PADDED = GRID._replace(is_padded=True)
CALIBRATED = Quantizer(is_calibrated=lambda: True)
ONNXRUNTIME = replace(CALIBRATED, corrects_biases=False)
TUNED = coded(WEIGHT, np.where(np.random.default_rng(1).random(WEIGHT.shape) < 0.25, np.ceil(WEIGHT), np.floor(WEIGHT)))
SMOOTHED = coded(WEIGHT, explanation="smoothed")


def unit(values):
    return values / np.sqrt(np.mean(values**2))


SOURCE = np.random.default_rng(2).choice([-1, 1], 64) * unit(np.random.default_rng(3).uniform(0.5, 1.5, 64))
NOISE = np.random.default_rng(4).choice([-1.0, 1.0], 64)
NOISE = unit(NOISE - RESPONSE * (NOISE @ RESPONSE) / (RESPONSE @ RESPONSE))


class Bias(Counterpart):
    def use(self):
        return self.used


def layer(pair, weight=None, grid=GRID, is_corrigible=True):
    found = Bias.of(pair)
    found.used = Use(Counterpart.of(weight or coded(WEIGHT)), is_corrigible, grid)
    return found


def moved(shift, size, **settings):
    return layer(cast(size * SOURCE, size * SOURCE + shift), **settings)


def outcome(found, *others, quantizer=CALIBRATED):
    peers = Peers([found.used.weight, found, *others])
    with np.errstate(all="ignore"):
        found.excuse = bias.explain(found, found.used, quantizer, peers)
        return outcome_of(found, peers)


def verdict(found, *others, **settings):
    return outcome(found, *others, **settings).kind


def corrected():
    return moved(-0.5 * RESPONSE + 0.1 * NOISE, 20)


class TestSize:
    @pytest.mark.parametrize(
        ("size", "shift", "expected"),
        [
            (1, 1.29, "explained"),  # half a step of the inputs, however small the bias
            (1, 1.30, "wrong"),
            (20, 1.99, "explained"),  # a tenth of the bias
            (20, 2.01, "wrong"),
            (100, 2.58, "explained"),  # a step, however large the bias
            (100, 2.60, "unverified"),
            (100, 9.9, "unverified"),
            (100, 10.1, "wrong"),
        ],
    )
    def test_of_what_no_mean_input_explains(self, size, shift, expected):
        assert verdict(moved(shift * NOISE, size)) == expected

    @pytest.mark.parametrize(("shift", "expected"), [(0.66, "explained"), (0.68, "wrong")])
    def test_under_fine_steps_the_means_still_differ(self, shift, expected):
        assert verdict(moved(shift * NOISE, 1, grid=InputGrid(peak=10, step=1e-6))) == expected

    @pytest.mark.parametrize(("mean", "expected"), [(1.7, "explained"), (-1.7, "explained"), (-2.2, "wrong")])
    def test_a_mean_input_explains_as_much_as_lies_within_the_range(self, mean, expected):
        assert verdict(moved(-mean * RESPONSE, 1)) == expected

    def test_a_mean_beyond_the_range_is_no_proof(self):
        assert verdict(moved(-2.2 * RESPONSE, 1)) == "unverified"

    @pytest.mark.parametrize(
        ("size", "shift", "expected"),
        [(1000, 30.4, "explained"), (1000, 30.8, "unverified"), (0, 0.45, "explained"), (0, 0.47, "wrong")],
    )
    def test_without_a_range_a_bias_may_be_off_as_its_weights_are(self, size, shift, expected):
        assert verdict(moved(shift * NOISE, size, grid=None)) == expected

    @pytest.mark.parametrize(("sqnr_db", "expected"), [(32, "explained"), (33, "unverified"), (None, "unverified")])
    def test_floats_that_are_rounded_as_the_model_runs_count_as_rounded(self, sqnr_db, expected):
        class Floats(Counterpart):
            def rounded_as_it_runs(self):
                return sqnr_db, None

        found = moved(90 * NOISE, 1000, grid=None)
        found.used = found.used._replace(weight=Floats.of(cast(WEIGHT, WEIGHT)))
        assert verdict(found) == expected

    @pytest.mark.parametrize(("shift", "expected"), [(1.77, "explained"), (1.85, "wrong")])
    def test_its_own_rounding_is_not_held_against_it(self, shift, expected):
        codes = np.arange(64) % 5 - 2
        assert verdict(layer(coded(codes - shift * np.sign(NOISE), codes, INT32))) == expected

    @pytest.mark.parametrize(("doubt", "expected"), [(1.0, "explained"), (0.5, "wrong")])
    def test_nor_is_the_doubt_about_a_factor(self, doubt, expected):
        pair = cast(SOURCE, SOURCE + 2 * NOISE, uncertainty=lazy(np.full(64, doubt)))
        assert verdict(layer(pair)) == expected

    @pytest.mark.parametrize(("share", "expected"), [(0.099, "explained"), (0.101, "unverified")])
    def test_nncf_errs_at_padded_borders(self, share, expected):
        assert verdict(moved(100 * share * NOISE, 100, grid=PADDED)) == expected

    @pytest.mark.parametrize(("times", "expected"), [(1.9, "explained"), (2.1, "unverified")])
    def test_but_moves_no_value_by_twice_its_size(self, times, expected):
        source = np.where(np.arange(64), 100 * SOURCE, 5 * NOISE / times)
        assert verdict(layer(cast(source, source + 5 * NOISE), grid=PADDED)) == expected

    def test_and_corrects_no_bias_with_a_zero_in_it(self):
        source, shift = np.where(np.arange(64), [100 * SOURCE, 5 * NOISE], 0)
        assert verdict(layer(cast(source, source + shift), grid=PADDED)) == "unverified"

    def test_a_weight_of_several_chunks_is_read_whole(self):
        weight = np.tile(WEIGHT, (1, CHUNK // 2048))
        shift = -(weight.round() - weight).sum(1)
        assert verdict(moved(shift, 1, weight=coded(weight))) == "explained"

    def test_a_weight_without_channels_gives_no_mean(self):
        weight = coded(WEIGHT, channels=None)
        assert [verdict(moved(mean * RESPONSE, 1, weight=weight)) for mean in (0.5, 1)] == ["explained", "wrong"]


class TestOtherBiases:
    @pytest.mark.parametrize(("shift", "expected"), [(3.75, "unverified"), (3.77, "wrong")])
    def test_where_one_was_corrected_the_widest_means_are_allowed_for(self, shift, expected):
        assert verdict(moved(shift * NOISE, 1), corrected()) == expected

    @pytest.mark.parametrize(("cosine", "expected"), [(-0.505, "unverified"), (-0.5, "wrong"), (0.9, "wrong")])
    def test_a_correction_shows_in_opposing_the_rounding(self, cosine, expected):
        other = moved(cosine * unit(RESPONSE) + np.sqrt(1 - cosine**2) * NOISE, 20)
        assert verdict(moved(2 * NOISE, 1), other) == expected

    def test_others_that_merely_moved_excuse_nothing(self):
        others = [moved(np.random.default_rng(seed).normal(0, 0.3, 64), 20) for seed in range(20)]
        assert verdict(moved(2 * NOISE, 1), *others, moved(0, 1), Counterpart.of(cast(SOURCE, -SOURCE))) == "wrong"

    def test_nor_does_one_beside_a_wrong_weight(self):
        other = moved(WEIGHT.sum(1), 20, weight=coded(WEIGHT, -WEIGHT.round()))
        assert verdict(moved(2 * NOISE, 1), other) == "wrong"

    @pytest.mark.parametrize(("values", "is_named"), [(16, True), (15, False)])
    def test_another_layers_bias_is_named(self, values, is_named):
        theirs = 2 * np.random.default_rng(5).normal(size=values)
        found = layer(cast(SOURCE[:values], theirs), coded(WEIGHT[:values]))
        result = outcome(found, Counterpart.of(cast(theirs, theirs, name="theirs")))
        assert (result.kind, "theirs" in result.finding.message) == ("wrong", is_named)


class TestWhoCouldHaveMovedIt:
    @pytest.mark.parametrize(
        ("quantizer", "reason"), [(Quantizer(), "nothing was calibrated"), (ONNXRUNTIME, "corrects no bias")]
    )
    @pytest.mark.parametrize(("share", "expected"), [(0.099, "unverified"), (0.101, "wrong")])
    def test_not_a_tool_without_data_or_without_the_means(self, quantizer, reason, share, expected):
        result = outcome(moved(-share * unit(RESPONSE), 1), quantizer=quantizer)
        assert (result.kind, reason in result.finding.message) == (expected, True)

    @pytest.mark.parametrize(("shift", "expected"), [(1, "explained"), (2, "wrong")])
    def test_one_that_tuned_the_weight_is_held_to_the_same_size(self, shift, expected):
        assert verdict(moved(shift * NOISE, 1, weight=TUNED), quantizer=ONNXRUNTIME) == expected

    @pytest.mark.parametrize(
        ("weight", "steps", "expected"),
        [(SMOOTHED, 2, "explained"), (SMOOTHED, 3, "unverified"), (None, 2, "unverified")],
    )
    def test_a_rescale_only_rounds_it_twice(self, weight, steps, expected):
        codes = np.rint(1000 * SOURCE)
        pair = coded(codes / 100, codes + steps * np.sign(NOISE), INT32, scale=0.01)
        assert verdict(layer(pair, weight), quantizer=ONNXRUNTIME) == expected

    def test_none_if_it_is_no_layers_bias(self):
        assert bias.explain(moved(0.01 * NOISE, 1), Use(), CALIBRATED, Peers([])) is None

    def test_none_where_nothing_is_rounded(self):
        assert verdict(moved(0.01 * NOISE, 1, is_corrigible=False)) == "wrong"

    @pytest.mark.parametrize("is_corrigible", [True, False])
    def test_beside_a_wrong_weight_nothing_is_known(self, is_corrigible):
        result = outcome(moved(NOISE, 1, weight=coded(WEIGHT, -WEIGHT.round()), is_corrigible=is_corrigible))
        assert (result.kind, result.detail) == ("unverified", "the weight of its layer differs too")

    def test_nor_beside_one_that_was_not_compared(self):
        assert verdict(moved(NOISE, 1, weight=replace(coded(WEIGHT), expected=lazy(WEIGHT[:8])))) == "unverified"

    def test_a_counterpart_that_was_guessed_is_not_wrong_for_its_size(self):
        assert verdict(layer(cast(SOURCE, SOURCE + 2 * NOISE, match=Certainty.GUESSED))) == "unverified"


def _zeroed(count):
    return np.where(np.arange(64) < count, 0, SOURCE + 0.01 * NOISE)


class TestPatterns:
    """Each of these is small enough for a correction."""

    @pytest.mark.parametrize(
        ("values", "cause"),
        [
            (0 * SOURCE, "Cause: the bias is all zero"),
            (_zeroed(16), "Cause: part of the bias is zeroed"),
            (_zeroed(15), None),
            (1.25 * SOURCE, "Cause: it is 1.25 times the source's"),
            (1.25 * SOURCE + 0.02, "Cause: it is 1.25 times the source's"),
            (1.25 * SOURCE + 0.03, "Cause: it is 1.25 times the source's, plus 0.03"),
            (SOURCE + 0.5, "Cause: it is 1 times the source's, plus 0.5"),
            (1.5 * SOURCE + 0.048 * NOISE, "times the source's"),
            (1.5 * SOURCE + 0.053 * NOISE, None),
            (np.roll(SOURCE, 1), "Cause: its values are the source's in another order"),
            (np.where(np.arange(64) == 7, 0.1, SOURCE), "]"),
        ],
    )
    def test_in_floats(self, values, cause):
        result = outcome(layer(cast(SOURCE, values), grid=InputGrid(peak=12.8, step=0.1)))
        assert result.finding.message.endswith(cause) if cause else result.kind == "explained"

    @pytest.mark.parametrize(("noise", "expected"), [(0.0099, "wrong"), (0.0101, "explained")])
    def test_a_reordering_may_have_been_rounded(self, noise, expected):
        source = np.arange(64.0)
        pair = cast(source, source[np.arange(64) ^ 1] + noise * np.sign(NOISE))
        assert verdict(layer(pair)) == expected

    @pytest.mark.parametrize(("far", "expected"), [(16, "wrong"), (12, "explained")])
    def test_codes_that_mostly_moved_by_one_are_reordered_only_by_chance(self, far, expected):
        source = np.arange(64)
        assert verdict(layer(coded(source, source ^ np.where(source < far, 2, 1), INT32))) == expected

    def test_a_bias_that_is_cut_off_has_no_excuse(self):
        assert verdict(layer(coded(400 * SOURCE, dtype=INT8))) == "wrong"

    def test_no_correction_gives_nan(self):
        assert verdict(moved(np.where(np.arange(64) == 7, np.nan, 0.1 * NOISE), 1)) == "wrong"

    def test_codes_in_another_order_are_rounded_too(self):
        pair = coded(1.4 * SOURCE, np.roll(np.rint(1.4 * SOURCE), 1), INT8)
        assert "another order" in outcome(layer(pair)).finding.message

    @pytest.mark.parametrize(("steps", "expected"), [(99, "explained"), (101, "wrong")])
    def test_a_correction_may_land_on_zero_from_nearby(self, steps, expected):
        source = np.where(np.arange(64) < 16, steps, 1000 * SOURCE)
        codes = np.where(np.arange(64) < 16, 0, source + 50 * NOISE).round()
        assert verdict(layer(coded(source / 100, codes, INT32, scale=0.01))) == expected

    @pytest.mark.parametrize(("zeros", "expected"), [(1, "explained"), (2, "wrong")])
    def test_and_one_value_from_anywhere(self, zeros, expected):
        assert verdict(layer(cast(SOURCE[:4], _zeroed(zeros)[:4]), coded(WEIGHT[:4]))) == expected

    @pytest.mark.parametrize(
        ("values", "noise", "expected"),
        [(2, 0, "explained"), (3, 0, "wrong"), (5, 0.01, "explained"), (5, 1e-4, "wrong"), (6, 0.01, "wrong")],
    )
    def test_a_line_through_few_values_must_fit_exactly(self, values, noise, expected):
        pair = cast(SOURCE[:values], (1.5 * SOURCE + noise * NOISE)[:values])
        assert verdict(layer(pair, coded(WEIGHT[:values]))) == expected

    @pytest.mark.parametrize(("miss", "expected"), [(0.0009, "wrong"), (0.0011, "explained")])
    def test_that_is_to_a_thousandth(self, miss, expected):
        source = np.array([-0.3, -0.1, 0.1, 0.3])
        pair = cast(source, source + 0.5 * unit(source) + 0.5 * miss * np.array([1, -1, -1, 1]))
        assert verdict(layer(pair, coded(WEIGHT[:4]))) == expected

    @pytest.mark.parametrize(
        ("steps", "weight", "expected"),
        [(2, None, "explained"), (3, None, "wrong"), (990, SMOOTHED, "explained"), (1010, SMOOTHED, "wrong")],
    )
    def test_a_few_codes_may_stray_a_little_or_beside_a_changed_weight(self, steps, weight, expected):
        codes = np.rint(1000 * SOURCE)
        pair = coded(codes / 100, codes + steps * (np.arange(64) == 7), INT32, scale=0.01)
        assert verdict(layer(pair, weight)) == expected

    def test_codes_under_another_scale_are_wrong_however_little_that_moves_them(self):
        codes = np.rint(50 * SOURCE)
        assert "other scales" in outcome(layer(coded(codes * 0.01, codes, scale=0.0102))).finding.message

    def test_a_pattern_stands_beside_a_wrong_weight(self):
        assert verdict(layer(cast(SOURCE, 0 * SOURCE), coded(WEIGHT, -WEIGHT.round()))) == "wrong"
