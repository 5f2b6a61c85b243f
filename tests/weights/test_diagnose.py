"""A cause is named only if undoing it gives the stored codes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, in_blocks, lazy, moved, weight
from validator.tensors.dtypes import BFLOAT16, FLOAT8E4M3FN, FLOAT16, INT4, INT8, INT16, INT32, UINT4, UINT8
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import CHUNK
from validator.weights.causes import Cause, Diagnosis
from validator.weights.decide import decide
from validator.weights.diagnose import decodes_to_zero, diagnose, evident_fault
from validator.weights.hypotheses import usual_mistakes
from validator.weights.measure import GridComparison
from validator.weights.pair import Hypothesis, Rounding
from validator.weights.scales import ScaleOrigin, are_permuted, scale_origin

CODES = np.rint(weight((10, 100), spread=20))
UNRELATED = weight((10, 100), spread=20, seed=1)
NIBBLES = np.rint(weight((16, 24), spread=1.7))
SQUARE = np.rint(weight((16, 16)))


def diagnosis(pair, **others):
    return diagnose(pair, decide(pair), [(name, lazy(values)) for name, values in others.items()])


def cause(pair, **others):
    return diagnosis(pair, **others).cause


def by_words(codes, order):
    return codes.reshape(-1, len(order))[:, order].reshape(codes.shape)


MISTAKES = [
    (Cause.NIBBLES_SWAPPED, coded(NIBBLES, by_words(NIBBLES, [1, 0]), INT4)),
    (Cause.NIBBLES_SWAPPED, coded(NIBBLES[:, :5], by_words(NIBBLES[:, :5], [1, 0]), INT4)),
    (Cause.PACK_ORDER, coded(NIBBLES, by_words(NIBBLES, [0, 2, 4, 6, 1, 3, 5, 7]), INT4)),
    (Cause.PACK_ORDER, coded(NIBBLES[:, :6], by_words(NIBBLES[:, :6], [0, 4, 1, 5, 2, 6, 3, 7]), INT4)),
    (Cause.READ_AS_SIGNED, coded(CODES + 128, (CODES + 128).astype(np.uint8).view(np.int8))),
    (Cause.READ_AS_UNSIGNED, coded(CODES, CODES % 256, UINT8)),
    (Cause.TOP_BIT_FLIPPED, coded(NIBBLES, (NIBBLES + 13) % 16, UINT4, zero=5)),
    (Cause.TOP_BIT_FLIPPED, coded(NIBBLES, (NIBBLES - 1) % 16 - 8, INT4, zero=-1)),
    (Cause.TRANSPOSED, coded(SQUARE, SQUARE.T)),
    (Cause.CODES_TRANSPOSED, coded(CODES, CODES.T.reshape(CODES.shape))),
    (Cause.WRONG_AXIS, coded(SQUARE * np.arange(1, 17), SQUARE, scale=np.arange(1, 17)[:, None])),
    (Cause.INVERTED_SCALE, coded(CODES / 4, CODES, scale=4.0)),
    (Cause.ZERO_POINT_OFF_BY_ONE, coded(NIBBLES + 0.3, NIBBLES + 8, UINT4, zero=9)),
    (Cause.ZERO_POINT_OFF_BY_ONE, coded(NIBBLES - 0.3, NIBBLES + 8, UINT4, zero=7)),
    (Cause.ZEROED, coded(CODES, 0)),
    (Cause.BLOCK_ZEROED, coded(CODES, moved(CODES, 32, -CODES[0, :32]))),
    (Cause.LOCAL_DAMAGE, coded(CODES, moved(CODES, 1, 50))),
    (Cause.OTHER_SCALES, coded(CODES, CODES, scale=1.5)),
    (Cause.SCALE_TOO_SMALL, coded(CODES, scale=0.01)),
    (Cause.SCALES_PERMUTED, coded(CODES * np.arange(1, 11)[:, None], CODES, scale=np.arange(10, 0, -1)[:, None])),
    (Cause.CLAMPED, cast([1, 2e4], [1, 1e4], FLOAT16)),
    (Cause.CLAMPED, cast([1, -1e9], [1, -65504], FLOAT16)),
    (Cause.UNKNOWN, cast([1, 1], [1, 1 + 3 * 2**-10], FLOAT16)),
    (Cause.UNKNOWN, cast([1, 2e4], [1, 1e4], BFLOAT16)),
    (Cause.UNKNOWN, cast([1, 2e4], [1, 1e4], FLOAT16, source_dtype=FLOAT16)),
    (Cause.UNKNOWN, coded(CODES, np.rint(UNRELATED))),
    (Cause.TRANSPOSED, in_blocks(coded(SQUARE, SQUARE.T), has_codes=False, damaged=100)),
]


@pytest.mark.parametrize(("expected", "pair"), MISTAKES, ids=[each.name for each, _ in MISTAKES])
def test_each_mistake_is_named(expected, pair):
    found = diagnosis(pair)
    only_suspected = (Cause.UNKNOWN, Cause.LOCAL_DAMAGE, Cause.OTHER_SCALES, Cause.SCALE_TOO_SMALL)
    assert (found.cause, found.reproduced) == (expected, expected not in only_suspected)


def test_a_tensor_is_zeroed_only_if_every_chunk_is():
    assert not decodes_to_zero(cast([], moved(np.zeros(CHUNK + 1), 1, 1)).stored)


@pytest.mark.parametrize(
    ("source", "stored", "fault"),
    [
        ([1, 2], [1, np.nan], Diagnosis(Cause.NOT_FINITE)),
        ([1, np.inf], [5, np.inf], None),
        ([1, 2], [0, 0], None),
        (np.ones((2, 2)), np.zeros((2, 2)), Diagnosis(Cause.ZEROED)),
    ],
)
def test_what_a_model_shows_by_itself(source, stored, fault):
    assert evident_fault(cast(source, stored)) == fault


@pytest.mark.parametrize(
    ("dtype", "packing", "signedness"),
    [
        (INT4._replace(bits=2), False, True),
        (INT4, True, True),
        (INT8, False, True),
        (INT16, False, True),
        (INT32, False, False),
        (FLOAT8E4M3FN, False, False),
    ],
)
def test_only_mistakes_that_the_type_allows_are_tried(dtype, packing, signedness):
    tried = {each.cause for each in usual_mistakes(coded(NIBBLES, dtype=dtype).stored)}
    assert (Cause.NIBBLES_SWAPPED in tried, Cause.TOP_BIT_FLIPPED in tried) == (packing, signedness)
    assert (Cause.ZERO_POINT_OFF_BY_ONE in tried) == dtype.is_integer


def trials(shape, cause):
    stored = Encoded(lazy(0, shape), Grid(INT4))
    return sum(each.cause is cause for each in usual_mistakes(stored))


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((4, 6), 2),
        ((4, 3), 2),
        ((3, 3), 0),
        ((2**20,), 1),
        ((2**20 + 2,), 0),
        ((2**20, 1), 2),
        ((2**19 + 2, 3), 1),
    ],
)
def test_nibbles_are_swapped_along_each_even_axis_and_across_odd_rows_up_to_a_million_values(shape, count):
    assert trials(shape, Cause.NIBBLES_SWAPPED) == count


@pytest.mark.parametrize(
    ("shape", "pairs"), [((2, 1, 3), 1), ((2, 3, 4, 5, 6), 6), ((64, 64, 64), 3), ((64, 64, 65), 1)]
)
def test_the_four_longest_axes_are_exchanged_or_two_of_a_large_tensor(shape, pairs):
    assert trials(shape, Cause.CODES_TRANSPOSED) == 2 * pairs


def test_of_a_stack_of_experts_those_are_the_axes_of_its_matrices():
    assert trials((2, 400, 400), Cause.TRANSPOSED) == 1


def is_accepted(right, source=UNRELATED, codes=CODES, promise=Rounding.NEAREST):
    """Whether the diagnosis takes up a format's hypothesis that the codes stand for `right`."""
    offered = Hypothesis(expected=lazy(right), sentence="offered")
    return cause(coded(source, codes, rounding=promise, hypotheses=lambda: [offered])) is Cause.OFFERED


class TestHypotheses:
    def test_a_hundredth_of_the_codes_may_stay_far(self):
        assert is_accepted(moved(CODES, 10, 2))
        codes = np.resize(CODES, (7, 157))
        assert not is_accepted(moved(codes, 11, 2), np.resize(UNRELATED, codes.shape), codes)

    def test_neighbours_are_not_far(self):
        assert is_accepted(CODES + 0.99)
        assert is_accepted(np.zeros(CODES.shape), codes=1)
        assert not is_accepted(CODES + 1.01)

    def test_half_of_the_codes_may_be_clipped(self):
        def saturated(count):
            codes = CODES.copy()
            codes.flat[:count] = 127
            return {"right": moved(codes, count, 50), "codes": codes}

        assert is_accepted(**saturated(500))
        assert not is_accepted(**saturated(501))

    def test_tuned_codes_may_stay_one_step_rms_away(self):
        assert is_accepted(moved(CODES, 250, 2), promise=Rounding.UNKNOWN)
        zeros = np.zeros(CODES.shape)
        assert is_accepted(zeros, codes=moved(zeros, 250, 2), promise=Rounding.UNKNOWN)
        assert not is_accepted(moved(CODES, 251, 2), promise=Rounding.UNKNOWN)
        assert not is_accepted(moved(CODES, 250, 2), promise=Rounding.NEAREST)

    def test_but_must_lose_two_thirds_of_their_error(self):
        right = moved(CODES, 100, 2)
        assert is_accepted(right, moved(CODES, 75, 4.01), promise=Rounding.TUNED)
        assert not is_accepted(right, moved(CODES, 75, 4), promise=Rounding.TUNED)
        assert not is_accepted(right, moved(CODES, 75, 3.99), promise=Rounding.TUNED)

    def test_one_of_another_shape_is_ignored(self):
        assert not is_accepted(CODES.T)
        assert not is_accepted(CODES[:5])

    def test_a_tensor_without_codes_need_only_be_alike(self):
        offered = Hypothesis(expected=lazy(correlated(CODES, 0.95)), sentence="offered")
        pair = in_blocks(coded(UNRELATED, CODES, rounding=Rounding.NEAREST), has_codes=False, damaged=100)
        assert cause(replace(pair, hypotheses=lambda: [offered])) is Cause.OFFERED

    @pytest.mark.parametrize(
        ("pair", "correlation", "is_taken"),
        [
            (coded(UNRELATED, CODES, FLOAT8E4M3FN), 0.95, True),
            (cast(UNRELATED, CODES, FLOAT16), 0.95, True),
            (cast(UNRELATED, CODES, FLOAT16), 0.85, False),
            (cast(UNRELATED[0, :31], CODES[0, :31], FLOAT16), 0.95, False),
            (cast(UNRELATED, CODES), 0.95, False),
        ],
    )
    def test_so_do_32_floats_unless_they_kept_their_type(self, pair, correlation, is_taken):
        offered = Hypothesis(expected=lazy(correlated(pair.stored.values().array().astype(float), correlation)))
        assert (cause(replace(pair, hypotheses=lambda: [offered])) is Cause.OFFERED) is is_taken


def correlated(values, correlation):
    """Make values of the same spread with exactly this correlation."""
    centred = values - values.mean()
    noise = weight(values.shape, seed=2)
    noise -= noise.mean()
    noise -= centred * np.vdot(noise, centred) / np.vdot(centred, centred)
    noise *= np.linalg.norm(centred) / np.linalg.norm(noise)
    return correlation * centred + np.sqrt(1 - correlation**2) * noise


class TestOtherLayers:
    def test_values_are_alike_from_a_correlation_of_nine_tenths(self):
        found = diagnosis(coded(UNRELATED, CODES), key=correlated(CODES, 0.899), value=correlated(CODES, 0.901))
        assert (found.cause, found.detail) == (Cause.OTHER_LAYER, "value")

    @pytest.mark.parametrize(("count", "expected"), [(31, Cause.UNKNOWN), (32, Cause.OTHER_LAYER)])
    def test_among_at_least_32_values(self, count, expected):
        codes = CODES[:1, :count]
        assert cause(coded(UNRELATED[:1, :count], codes), key=correlated(codes, 0.95)) is expected

    def test_a_tensor_that_is_like_its_own_source_must_round_the_other_exactly(self):
        pair = coded(correlated(CODES, 0.95), CODES)
        assert diagnosis(pair, key=correlated(CODES, 0.99), value=CODES).detail == "value"


class TestShifts:
    @pytest.mark.parametrize(("by", "detail"), [(-1, "1 values early"), (1, "1 values late"), (7, "7 values late")])
    def test_in_either_direction(self, by, detail):
        found = diagnosis(coded(CODES, np.roll(CODES, by)))
        assert found == Diagnosis(Cause.SHIFTED, detail, reproduced=True)

    @pytest.mark.parametrize(("dtype", "zero"), [(INT4, None), (UINT4, 8)])
    def test_among_codes_near_zero(self, dtype, zero):
        pair = coded(NIBBLES - 0.3, np.roll(NIBBLES, 5) + (zero or 0), dtype, zero=zero)
        assert diagnosis(pair).detail == "5 values late"

    def test_in_either_order_of_storage_and_at_any_rank(self):
        assert diagnosis(coded(CODES.T, np.roll(CODES, 49).T)).detail == "49 values late"
        for shape in [(1000,), (10, 10, 10)]:
            assert cause(cast(CODES.reshape(shape), np.roll(CODES, 3).reshape(shape))) is Cause.SHIFTED
            assert cause(cast(CODES.reshape(shape), UNRELATED.reshape(shape))) is Cause.UNKNOWN

    @pytest.mark.parametrize(("count", "detail"), [(11, ""), (12, "1 values late")])
    def test_among_at_least_twelve_values(self, count, detail):
        assert diagnosis(coded(CODES[0, :count], np.roll(CODES[0, :count], 1))).detail == detail

    def test_a_run_of_one_code_or_in_its_own_place_shows_none(self):
        source = CODES.copy()
        source[4:6] = 0
        assert diagnosis(coded(source, np.roll(source, -2))).detail == "2 values early"
        half_shifted = np.concatenate([np.roll(CODES[:3], -2), CODES[3:]])
        assert diagnosis(coded(CODES, half_shifted)).detail == "2 values early"


def origin(source, dtype=INT8, *, scale=3.0, **options):
    """`source` is in steps."""
    with np.errstate(all="ignore"):
        return scale_origin(GridComparison(coded(np.multiply(source, scale), 0, dtype, scale=scale, **options)))


class TestScaleOrigin:
    def test_most_groups_must_span_one_whole_number_of_steps(self):
        assert origin([[127, 0.3], [-127, 5.1], [100.3, 0]]) is ScaleOrigin.THIS_SOURCE
        assert origin([[127, 0.3], [127, 0.3], [126.7, 0], [127.3, 0]]) is ScaleOrigin.ELSEWHERE
        assert origin([[100.3, -54.7], [20.1, -134.9]]) is ScaleOrigin.THIS_SOURCE

    def test_groups_of_zeros_say_nothing(self):
        assert origin([[0.5, 0], [0, 0], [0, 0]]) is ScaleOrigin.THIS_SOURCE
        assert origin([[127, 0], [0, 0], [0, 0]], scale=[[3], [0], [0]]) is ScaleOrigin.THIS_SOURCE
        assert origin([[100.3, 0], [0, 0], [0, 0]]) is ScaleOrigin.ELSEWHERE

    def test_nor_does_a_source_of_zeros_or_a_single_power_of_two(self):
        assert origin([[0, 0]]) is ScaleOrigin.ELSEWHERE
        assert origin([[100.3, 0], [100.3, 0]], scale=[[0.25], [3]]) is ScaleOrigin.ELSEWHERE

    def test_a_group_may_be_larger_than_a_chunk(self):
        source = np.zeros((2, CHUNK))
        source[:, 0] = 100.3, -54.7
        assert origin(source, group=source.shape) is ScaleOrigin.THIS_SOURCE

    def test_a_narrow_scale_is_less_precise(self):
        assert origin([[127.001, 0]]) is ScaleOrigin.ELSEWHERE
        assert origin([[127.05, 0]], scale_type=FLOAT16) is ScaleOrigin.THIS_SOURCE
        assert origin([[127.1, 0]], scale_type=FLOAT16) is ScaleOrigin.ELSEWHERE

    def test_scales_that_cannot_tell(self):
        assert origin([[100.3, 0]], scale=0.25) is ScaleOrigin.UNTOLD
        assert origin([[100.3, 0], [0, 0]], scale=[[0.25], [0]]) is ScaleOrigin.UNTOLD
        assert origin([[100.3, 0]], FLOAT8E4M3FN) is ScaleOrigin.UNTOLD
        assert origin([[127, 0]], group=()) is ScaleOrigin.UNTOLD
        assert scale_origin(GridComparison(cast([1], [1]))) is ScaleOrigin.UNTOLD


def permuted(stored, right):
    """Each row holds twelve codes of 10, so four standard deviations of its implied scale are 1/30."""
    codes = np.full((len(stored), 12), 10)
    return are_permuted(GridComparison(coded(codes * np.c_[right], codes, scale=np.c_[stored])))


class TestPermutedScales:
    def test_two_must_be_misplaced_by_four_standard_deviations(self):
        assert permuted([1, 1.0346], [1.0346, 1])
        assert not permuted([1, 1.0343], [1.0343, 1])
        assert not permuted([1, 1.03], [1.03, 1])

    def test_nine_tenths_must_agree_once_sorted(self):
        scales = 1.2 ** np.arange(101)
        assert permuted(scales, moved(scales, 10, 0.1 * scales[:10])[::-1])
        assert not permuted(scales, moved(scales, 11, 0.1 * scales[:11])[::-1])

    def test_sorting_must_leave_under_a_third_of_the_difference(self):
        assert permuted([1, 1.09], [1.09 + 0.0299, 1 + 0.0299])
        assert not permuted([1, 1.09], [1.09 + 0.0301, 1 + 0.0301])

    @pytest.mark.parametrize(("limit", "needed"), [("CHUNK", 12), ("MAX_SORTED_SCALES", 2)])
    def test_groups_and_scales_must_fit_in_memory(self, monkeypatch, limit, needed):
        monkeypatch.setattr(f"validator.weights.scales.{limit}", needed)
        assert permuted([1, 2], [2, 1])
        monkeypatch.setattr(f"validator.weights.scales.{limit}", needed - 1)
        assert not permuted([1, 2], [2, 1])
