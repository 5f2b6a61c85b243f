"""The slack of a correct rounding, where a range ends, and the statistics of a tensor that is off."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support.seeded_tensors import computing_with
from tests.support.weight_pairs import cast, coded, deviation, lazy, moved, weight
from validator.kernels import library
from validator.tensors.dtypes import (
    BFLOAT16,
    DOUBLE,
    FLOAT,
    FLOAT4E2M1,
    FLOAT16,
    INT4,
    INT8,
    INT16,
    INT32,
    UINT2,
    UINT4,
    UINT8,
)
from validator.tensors.lazy import CHUNK, Spread, whole
from validator.weights.blocks import block_shape, by_block, sum_by_block, tiles
from validator.weights.decide import decide
from validator.weights.deviation import GridPowers, measure_deviation
from validator.weights.measure import GridComparison, finite, power, sqnr
from validator.weights.pair import Channels, Rounding
from validator.weights.screen import _distances_to_nearest, screen
from validator.weights.tile import measure_tiles

LEVELS = (-1.0, 0.0, 0.5, 1.0)


@pytest.fixture(params=["kernels", "numpy"])
def each_way(request):
    """Without a compiler the first is numpy too."""
    _distances_to_nearest.cache_clear()
    with computing_with(library.in_use() if request.param == "kernels" else None):
        yield


def is_nearest(pair):
    return decide(pair).exact


def measured(pair):
    with np.errstate(all="ignore"):
        return measure_deviation(GridComparison(pair))


def screened(pair):
    with np.errstate(all="ignore"):
        return screen(GridComparison(pair))


def off_by(steps, dtype=INT8):
    """Codes that are off by exactly these steps. The source is zero, so it adds no slack of its own."""
    steps = np.atleast_2d(steps)
    return coded(np.zeros(steps.shape), 2, dtype, uncertainty=lazy(2 - steps))


@pytest.mark.usefixtures("each_way")
class TestSlack:
    def test_eight_float32_roundings_of_the_value(self):
        code = 2**20  # of which eight roundings are half a step
        assert is_nearest(coded([code + 0.99, 3 * code], [code, 3 * code], INT32))
        assert not is_nearest(coded([code + 1.01, 3 * code], [code, 3 * code], INT32))

    def test_256_roundings_of_a_value_that_was_computed(self):
        assert is_nearest(cast([1], [1 + 256 * 2**-24], DOUBLE, magnitude=lazy([1])))
        assert not is_nearest(cast([1], [1 + 256.1 * 2**-24], DOUBLE, magnitude=lazy([1])))

    def test_eight_if_it_was_computed_in_half_precision(self):
        assert is_nearest(cast([1], [1 + 8 * 2**-11], source_dtype=FLOAT16, magnitude=lazy([1])))
        assert not is_nearest(cast([1], [1 + 8.01 * 2**-11], source_dtype=FLOAT16, magnitude=lazy([1])))

    def test_float16_may_raise_a_tiny_value(self):
        assert is_nearest(cast([0.51 * 2**-24], [3 * 2**-24], FLOAT16))
        assert not is_nearest(cast([0.49 * 2**-24], [3 * 2**-24], FLOAT16))
        assert not is_nearest(cast([0], [2**-24], BFLOAT16))

    def test_float32_may_flush_a_subnormal_value(self):
        assert is_nearest(cast([2.0**-126], [0], FLOAT, source_dtype=DOUBLE))
        assert not is_nearest(cast([1.01 * 2.0**-126], [0], FLOAT, source_dtype=DOUBLE))

    @pytest.mark.parametrize("narrow", [{"scale_type": FLOAT16}, {"source_dtype": FLOAT16}])
    def test_a_scale_or_source_in_float16_adds_one_rounding(self, narrow):
        assert is_nearest(coded([100.54], [100], **narrow))
        assert not is_nearest(coded([100.7], [100], **narrow))
        assert not is_nearest(coded([100.54], [100]))

    def test_a_float16_scale_may_underflow(self):
        tiny = {"source": [[100 * 2.0**-24, 0]], "codes": [[90, 0]], "scale": 2.0**-24}
        assert is_nearest(coded(**tiny, scale_type=FLOAT16))
        assert measured(coded(**tiny, scale_type=FLOAT16)).off == 0
        assert not is_nearest(coded(**tiny))
        assert measured(coded(**tiny)).off == 1

    @pytest.mark.parametrize(("dtype", "steps"), [(INT8, 510), (INT32, 2**17)])
    def test_by_two_of_its_smallest_steps_for_each_code_of_up_to_16_bits(self, dtype, steps):
        def with_source(share):
            return coded([share * steps * 2.0**-24], [0], dtype, scale=2.0**-24, scale_type=FLOAT16)

        assert [measured(with_source(share)).off for share in (0.99, 1.01)] == [0, 1]

    @pytest.mark.parametrize(("scale_type", "off"), [(FLOAT16, 0), (FLOAT, 8)])
    def test_in_whole_vectors_too(self, scale_type, off):
        assert measured(coded([100 * 2.0**-24] * 8, 90, scale=2.0**-24, scale_type=scale_type)).off == off

    def test_a_product_that_was_computed_has_256_roundings_of_its_own_size(self):
        pair = coded([100.501], [100])
        assert [measured(each).off for each in (pair, replace(pair, magnitude=pair.expected))] == [1, 0]

    def test_an_estimated_factor_adds_its_uncertainty(self):
        assert is_nearest(coded([10.7], [10], uncertainty=lazy([[0.21]])))
        assert not is_nearest(coded([10.7], [10], uncertainty=lazy([[0.19]])))
        assert measured(coded([10.7], [10], uncertainty=lazy([[0.21]]))).off == 0
        assert measured(coded([42.8], [10], scale=4.0, uncertainty=lazy([[0.76]]))).off == 1

    def test_it_grows_with_the_terms_of_a_sum(self):
        assert measured(coded([10.7], [10], magnitude=lazy([[2**14]]))).off == 0
        assert measured(coded([10.7], [10], magnitude=lazy([[2**13]]))).off == 1


class TestRanges:
    @pytest.mark.parametrize(
        ("dtype", "codes", "ends"),
        [
            (INT8, [-128, 127], (-128, 127)),
            (INT8, [-127, 100], (-127, 127)),
            (INT8, [-64, 63], (-64, 63)),
            (INT8, [-65, 62], (-128, 127)),
            (INT8, [-3, 3], (-3, 3)),
            (INT8, [-2, 2], (-128, 127)),
            (INT8, [-1, 1], (-128, 127)),
            (INT8, [4, 100], (-128, 127)),
            (INT8, [-100, -4], (-128, 127)),
            (UINT8, [4, 127], (0, 127)),
        ],
    )
    def test_a_range_ends_at_a_power_of_two(self, dtype, codes, ends):
        assert GridComparison(coded(codes, codes, dtype)).ends == ends

    @pytest.mark.parametrize(
        ("dtype", "zero", "promise", "ends"),
        [
            (UINT4, 1, Rounding.TUNED, (1, 14)),
            (UINT4, 1, Rounding.UNKNOWN, (0, 15)),
            (UINT4, None, Rounding.TUNED, (0, 15)),
            (UINT2, 1, Rounding.TUNED, (0, 3)),
            (UINT4._replace(bits=3), 1, Rounding.TUNED, (1, 6)),
        ],
    )
    def test_awq_may_clip_a_code_short(self, dtype, zero, promise, ends):
        assert GridComparison(coded([0, 0], dtype.range, dtype, zero=zero, rounding=promise)).ends == ends

    @pytest.mark.parametrize("dtype", [INT4, INT4._replace(bits=32, numpy="<i4")], ids=["short", "wide"])
    def test_only_a_code_at_the_near_end_is_clipped(self, dtype):
        def off(source, code):
            return measured(coded([source, -8, 7], [code, -8, 7], dtype)).off

        assert [off(9, 7), off(-10, -8)] == [0, 0]
        assert [off(9, 6), off(-10, -7), off(5, 7), off(-6, -8), off(math.inf, 7)] == [1] * 5

    @pytest.mark.parametrize("first", [(-128, 63), (-64, 63), (-64, 127)])
    def test_the_ends_are_those_of_all_chunks(self, first):
        codes = np.zeros((2, CHUNK), np.int8)
        codes[:, :2] = [first, (-100, 100)]
        assert GridComparison(coded(codes, codes)).ends == (-128, 127)

    @pytest.mark.parametrize("group", [None, ()], ids=["by rows", "by values"])
    def test_where_awq_may_clip_short_it_may_clip_at_the_ends_too(self, group):
        assert measured(coded([-12, 12], [0, 15], UINT4, zero=8, rounding=Rounding.TUNED, group=group)).off == 0

    def test_a_value_is_clipped_from_half_a_step_beyond_the_end(self):
        pair = coded([127.4, 127.5, 127.6, -128.4, -128.5, -128.6])
        assert GridComparison(pair).cells(whole((1, 6))).clipped.tolist() == [[False, False, True] * 2]

    def test_a_cut_is_measured_two_codes_inside_the_range(self):
        assert screened(coded([7, 0], [4, 0], INT4)).cut_steps == 3
        assert screened(coded([-7, 0], [-4, 0], INT4)).cut_steps == 3
        assert screened(coded([30, 0], [63, 40], UINT8, zero=40)).cut_steps == 7
        assert screened(coded([-20, 5], [-8, 4], INT4)).cut_steps == 1
        assert screened(coded([-9, 9, 0], [-7, 7, 0], INT4)).cut_steps == 0
        assert screened(coded([-9, 9], [1, 14], UINT4, zero=8, rounding=Rounding.TUNED)).cut_steps == 0


@pytest.mark.usefixtures("each_way")
class TestScreen:
    @pytest.mark.parametrize("dtype", [INT4, INT8, INT16, INT32])
    @pytest.mark.parametrize("sign", [1, -1])
    def test_an_integer_code_is_within_half_a_step(self, dtype, sign):
        assert screened(coded([sign * 2.25, 0], [sign * 2, 0], dtype)).max_steps == pytest.approx(0.25, abs=1e-5)
        assert screened(coded([sign * 2.5, 0], [sign * 2, 0], dtype))
        assert not screened(coded([sign * 2.55, 0], [sign * 2, 0], dtype))

    @pytest.mark.parametrize(("dtype", "zero", "code"), [(UINT4, 15, 0), (UINT8, 200, 0), (UINT8, 0, 200)])
    def test_a_zero_point_is_subtracted_without_overflow(self, dtype, zero, code):
        assert screened(coded([code - zero], [code], dtype, zero=zero)).noise == 0
        assert not screened(coded([code + 56 - zero], [code], dtype, zero=zero))

    def test_even_if_other_groups_have_none(self):
        assert not screened(coded([[5], [5]], 5, UINT4, zero=[[0], [3]]))

    def test_a_tie_is_nearest(self):
        assert screened(off_by(0.5))
        assert not screened(off_by(0.5001))

    @pytest.mark.parametrize(("code_type", "zero_type"), [("u1", "f4"), ("f4", "f4"), ("f4", "u1"), ("i2", "i2")])
    def test_codes_and_zero_points_may_be_read_as_any_type(self, code_type, zero_type):
        def with_source(value):
            pair = coded([value], dtype=UINT4)
            stored = pair.stored._replace(codes=lazy([[5]], dtype=code_type), zero=lazy([[2]], dtype=zero_type))
            return replace(pair, stored=stored)

        assert screened(with_source(3))
        assert not screened(with_source(5))

    def test_every_chunk_of_a_large_tensor_is_read(self):
        codes = np.ones((2, CHUNK), np.int8)
        assert screened(coded(codes, codes)).signal == 2 * CHUNK
        codes[-1, -1] = 2
        assert not screened(coded(np.ones_like(codes), codes))

    def test_clipped_values_are_counted(self):
        assert screened(coded([9, 9, -11, 0], dtype=INT4)).clipped == 3
        assert not screened(coded([9, 9, -11, 0], [7, 6, -8, 0], INT4))
        assert not screened(coded([9, 0], [7, 2], INT4))
        assert not screened(coded([9, 9, -11, 0], [7, 7, -7, -8], INT4))

    @pytest.mark.parametrize(
        ("grid", "code", "tie", "top"),
        [({"dtype": FLOAT4E2M1}, 4, 5, 6), ({"dtype": UINT4, "levels": LEVELS}, 0.5, 0.75, 1)],
        ids=["float", "code book"],
    )
    def test_uneven_grids(self, grid, code, tie, top):
        assert screened(coded([tie - 0.01, 0], [code, 0], **grid)).clipped == 0
        assert not screened(coded([tie + 0.01, 0], [code, 0], **grid))
        assert not screened(coded([tie + 0.01], [code], **grid))
        assert not screened(coded([tie - 0.01], [top], **grid))
        assert not screened(coded([-0.45 * top], [-top], **grid))
        assert screened(coded([3 * top, -3 * top, 0], [top, -top, 0], **grid)).clipped == 2
        assert not screened(coded([3 * top, 3 * top], [code, top], **grid))
        assert not screened(coded([3 * top, 0], [-top, 0], **grid))
        assert not screened(coded([-3 * top, 0], [top, 0], **grid))
        assert not screened(coded([math.inf, 0], [top, 0], **grid))

    def test_a_float_grid_has_its_steps_where_the_zero_point_puts_a_value(self):
        near, far = (coded([source], [4], FLOAT4E2M1, zero=2) for source in (2.9, 3.1))
        assert (screened(near).noise, screened(far)) == (pytest.approx(0.81), None)
        assert (measured(near).off, measured(far).off) == (0, 1)

    def test_a_cast_is_within_half_a_unit_in_the_last_place(self):
        assert screened(cast([1 + 2**-11], [1], FLOAT16))
        assert not screened(cast([1 + 1.1 * 2**-11, 1], [1, 1], FLOAT16))

    def test_values_that_are_not_finite_must_be_the_same(self):
        special = [math.inf, -math.inf, math.nan, 1]
        assert screened(cast(special, special, FLOAT16))
        assert not screened(cast([math.inf], [1], FLOAT16))
        assert not screened(cast([1], [math.inf], FLOAT16))
        assert not screened(cast([1], [math.nan], FLOAT16))
        assert not screened(coded([math.inf], [127]))
        assert not screened(cast([math.nan, 1], [math.nan, -1], FLOAT16))

    def test_a_scale_of_zero_suits_only_values_within_the_slack(self):
        assert screened(coded([0, 2.0**-127, 2.0**-126], [0, 0, 0], scale=0.0))
        assert screened(coded([1], [0], scale=0.0, uncertainty=lazy([[1 - 2**-21]])))
        assert not screened(coded([0, 1e-30], [0, 0], scale=0.0))


@pytest.mark.usefixtures("each_way")
class TestFastRoutes:
    """The general measurement gives the same results in several times as long, so only this shows a lost route."""

    @pytest.fixture(autouse=True)
    def without_the_general_measurement(self, monkeypatch):
        monkeypatch.delattr(GridComparison, "cells")

    @pytest.mark.parametrize(
        "pair",
        [
            coded([2.5, -1], dtype=INT16),
            coded([5, 9, -9, -1], dtype=FLOAT4E2M1, scale_type=FLOAT16),
            coded([9, -11, 0], dtype=INT4),
            coded([2.25, 9, -1], dtype=UINT4, zero=8),
            coded([2.25, 9, -1], dtype=FLOAT4E2M1),
            coded([0.4, 2, -1], dtype=UINT4, levels=LEVELS),
            cast([0.1, 1], [0.1, 1], FLOAT16),
        ],
    )
    def test_nearest_codes(self, pair):
        assert screened(pair)

    @pytest.mark.parametrize("dtype", [INT4, INT16])
    @pytest.mark.parametrize("group", [(1, 40), (1, 10), (2, 40)])
    def test_tuned_codes(self, dtype, group):
        pair = coded(np.zeros((3, 40)), 2, dtype, group=group)
        ((_, tile),) = measure_tiles(GridComparison(pair), block_shape((3, 40), group))
        assert tile.far.total == 120


@pytest.mark.usefixtures("each_way")
class TestDeviation:
    @pytest.fixture(params=[INT8, INT32], ids=["short", "wide"])
    def dtype(self, request):
        """Short codes are measured by a faster route."""
        return request.param

    def test_codes_are_off_beyond_half_a_step_and_far_beyond_one(self, dtype):
        error = measured(off_by([[0.25], [0.5], [0.75], [0.875], [1.0], [1.25]], dtype))
        assert (error.off, error.far.total) == (4, 1)
        assert (error.blocks.off, error.blocks.far) == (4, 1)

    def test_powers(self, dtype):
        error = measured(coded([2, 4, 6, 8], [1, 2, 3, 7], dtype, scale=2.0))
        assert (error.signal, error.noise, error.far.noise) == pytest.approx((120, 36, 36), rel=1e-4)
        assert (error.max_steps, error.rms_steps) == pytest.approx((3, 1.5), rel=1e-4)
        assert error.correlation == pytest.approx(42 / math.sqrt(63 * 30))

    def test_plain_rounding_is_to_the_codes_beside_the_zero_point(self, dtype):
        assert measured(coded([1.25, 2.5, 0, 0], 9, dtype, zero=3)).grid.rounding == 0.3125
        assert measured(coded([2.5, 0, 0, 0], 6, FLOAT4E2M1, zero=3)).grid.rounding == 0.25

    def test_a_clipped_value_lies_at_its_code(self):
        error = measured(coded([274, 0, 0, 0], [127, 2, 0, 0], scale=2.0))
        assert (error.grid.positions, error.noise) == pytest.approx((127**2, 20**2 + 4**2))

    @pytest.mark.parametrize("length", [1, 32])
    def test_one_block_may_be_off_by_more_than_a_million_steps(self, length):
        assert measured(coded([[1] * length, [1e7] * length], 1)).max_steps == 1e6

    def test_the_worst_lost_block_has_its_mean_square_error(self):
        assert measured(coded([[3, 1], [100, 100]], [[0, 0], [90, 100]])).worst_lost_block == pytest.approx(5, rel=1e-4)
        assert measured(coded([100, 100], [90, 100])).worst_lost_block == 0

    def test_a_refit_gets_no_credit_for_the_share_that_any_fit_takes(self):
        assert measured(coded([0, 0, 0, 0], [2, 0, 0, 0])).grid.with_best_zero_points == pytest.approx(4)

    def test_inputs_may_run_along_the_rows(self):
        pair = coded([[1, 0], [1, 1], [0, 0]], [[1, 0], [3, 1], [0, 0]], channels=Channels((3, 1), (1, 2)))
        assert measured(pair).inputs == (3, 1, 1)

    def test_a_scalar(self):
        assert measured(cast(1, 2)).worst == ((), (2,), (1,), False)

    def test_the_error_of_a_clipped_value_counts_as_noise_alone(self):
        error = measured(coded([130, -132, 127.5, -128.5, 0], [127, -128, 127, -128, 2]))
        assert (error.noise, error.grid.error) == pytest.approx((29.5, 4.5))

    def test_no_correlation_without_a_spread(self):
        assert measured(coded([5, 9], [0, 0])).correlation == 0
        assert measured(coded([0.25], [1])).correlation == 1

    @pytest.mark.parametrize("codes", [math.inf, -1e-9])
    def test_nor_from_sums_that_overflowed_or_cancelled(self, codes):
        assert replace(deviation(), grid=GridPowers(codes, positions=1, products=codes)).correlation == 0

    @pytest.mark.parametrize("scale", [math.nan, math.inf, 0.0, 1e-7])
    def test_an_error_counts_as_a_million_steps_at_most(self, scale):
        assert measured(coded([1, 1], [1, 1], scale=scale)).max_steps == 1e6

    def test_a_block_is_lost_at_half_of_its_power(self, dtype):
        assert measured(coded([8, 8], [8, 0], dtype)).blocks.lost == 1
        assert measured(coded([8, 8.01], [8, 0], dtype)).blocks.lost == 1
        assert measured(coded([8.01, 8], [8, 0], dtype)).blocks.lost == 0

    def test_a_block_is_blank_from_16_values(self):
        def blank(size, code=0):
            return measured(coded(np.resize([5, -5], size), np.full(size, code))).blocks.blank

        assert [blank(15), blank(16), blank(32), blank(32, code=1)] == [0, 1, 1, 1]
        assert measured(coded(np.resize([5, -5], 32), np.resize([0, 1], 32))).blocks.blank == 0

    def test_and_over_one_step_rms(self):
        def blank(*counts):
            """Each block has this many codes that are off by two steps."""
            return measured(off_by([moved(np.zeros(16), count, 2) for count in counts])).blocks.blank

        assert [blank(4), blank(5), blank(3, 4, 5)] == [0, 1, 1]

    def test_blocks_are_refitted_from_four_values(self, dtype):
        assert measured(coded([1, 2, 3], [2, 4, 6], dtype)).grid.error == 0
        for source in (np.arange(1, 5), np.arange(1, 9)):
            doubled = measured(coded(source, 2 * source, dtype)).grid
            assert (doubled.error, doubled.with_best_scales) == pytest.approx((source @ source, 0))
            shifted = measured(coded(source, source + 2, dtype)).grid
            assert (shifted.error, shifted.with_best_zero_points) == pytest.approx((4 * len(source), 0))

    def test_input_channels(self, dtype):
        source = [[1, 1, 1, 1, 0], [-1, -1, 1, 1, 0]]
        codes = np.array([[0, -1, 1, 1, 0], [0, -1, 3, 1, 0]])
        assert measured(coded(source, codes, dtype)).inputs == (5, 1, 2)
        assert measured(coded(source, codes + 3, dtype, zero=3)).inputs == (5, 1, 2)
        assert measured(coded([-1, 1, 5], [-1, 1, 0], dtype)).inputs == (3, 2, 1)

    def test_the_worst_block_shows_up_to_four_values(self):
        source = np.rint(weight((4, 64), spread=10))
        codes = source.copy()
        codes[0, 0] += 2
        codes[2, 40:42] += [5, 9]
        worst = measured(coded(source, codes)).worst
        assert worst == ((2, 41), (codes[2, 41], codes[2, 40]), (source[2, 41], source[2, 40]), False)
        codes[2, 32:] = 0
        worst = measured(coded(source, codes)).worst
        assert (worst.decoded, worst.all_zero) == ((0, 0, 0, 0), True)
        assert measured(coded(source)).worst is None
        assert measured(off_by(0.5)).worst is None
        assert len(measured(off_by([1, 0.5])).worst.decoded) == 1

    def test_the_worst_block_is_that_of_all_tiles(self):
        codes = np.zeros((3, CHUNK), np.int8)
        codes[:, 7] = [9, 2, 9]
        assert measured(coded(np.zeros_like(codes), codes)).worst.position == (0, 7)

    def test_scales_that_change_inside_a_block(self):
        """A group that is too large to be a block need not end where one does."""
        width = CHUNK + 1
        codes = np.zeros(width + 1, np.int8)
        codes[-1] = 1
        pair = coded(np.zeros_like(codes), codes, scale=1.0 + codes, group=(1, width))
        assert measured(pair).noise == 4


@pytest.mark.parametrize(
    ("shape", "group", "block"),
    [
        ((8, 256), (1, 128), (1, 128)),
        ((8, 256), (2, 256), (2, 256)),
        ((8, 64), (1, 128), (1, 32)),
        ((8, 256), (1, 256), (1, 32)),
        ((256, 8), (256, 1), (32, 1)),
        ((64, 8), (), (4, 8)),
        ((1024, 1024), (512, 512), (512, 512)),
        ((1024, 1024), (512, 513), (1, 32)),
    ],
)
def test_a_block_is_the_formats_own_or_32_values(shape, group, block):
    assert block_shape(shape, group) == block


@pytest.mark.parametrize("block", [(1, 1), (2, 1), (1, 3), (2, 3), (3, 1), (3, 4), (1, 4), (8, 1)])
def test_sums_by_block(block):
    values = np.arange(24.0).reshape(4, 6)
    rows, columns = block
    sums = [[values[r : r + rows, c : c + columns].sum() for c in range(0, 6, columns)] for r in range(0, 4, rows)]
    assert by_block(values, block).tolist() == sums
    assert sum_by_block(block, values).tolist() == sums


def test_sums_by_block_in_a_stack():
    assert by_block(np.ones((4, 3, 2)), (2, 1, 1)).tolist() == np.full((2, 3, 2), 2).tolist()


def test_a_tile_has_whole_blocks_up_to_its_limit():
    assert list(tiles((2, 96), (1, 32), 100)) == [((0, 1), (0, 96)), ((1, 2), (0, 96))]


def test_the_power_of_a_long_array():
    assert power(np.full(5000, 2, np.float32)) == 20_000


def test_what_is_not_finite_adds_nothing_to_a_sum():
    assert finite(np.array([1, math.nan, math.inf, -math.inf])).tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("signal", "noise", "decibels"),
    [(100, 1, 20), (0.5, 0.5, 0), (1, 0, math.inf), (0, 1, None), (math.inf, 1, None), (1, math.inf, None)],
)
def test_sqnr(signal, noise, decibels):
    assert sqnr(signal, noise) == decibels
    assert sqnr(math.nan, noise) is None
    assert sqnr(signal, math.nan) is None


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize(
    ("group", "block"), [((1, 16), (1, 16)), ((1, 32), (1, 16)), ((1, 64), None), ((4, 1), (4, 1))]
)
def test_scales_that_are_stored_by_group_measure_as_if_each_value_had_its_own(group, block):
    source = weight((4, 64))
    by_group = 1 + np.arange(256 // math.prod(group), dtype=np.float32).reshape(4 // group[0], -1)
    by_value = np.kron(by_group, np.ones(group))
    pair = coded(source, np.rint(source / by_value) + 2, scale=by_value, group=block)
    spread = replace(pair, stored=pair.stored._replace(scale=Spread(lazy(by_group), source.shape, group)))
    assert measured(spread).noise == pytest.approx(measured(pair).noise)
    assert measured(spread).off == measured(pair).off
