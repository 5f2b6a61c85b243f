"""Tiny weights of one form are checked as one array, which must change no verdict."""

import numpy as np
import pytest

from tests.support.weight_pairs import coded, lazy, weight
from tests.support.weights_step import checked
from validator.tensors.dtypes import FLOAT8E4M3FN, INT8, INT32, UINT4
from validator.weights.correspond import Counterpart
from validator.weights.decide import decide
from validator.weights.stacks import measure_stacked


@pytest.mark.parametrize(("dtype", "zero"), [(INT8, 3), (FLOAT8E4M3FN, None)], ids=["int8", "float8"])
def test_stacked_weights_are_judged_as_each_would_be_alone(monkeypatch, dtype, zero):
    form = {"dtype": dtype, "scale": 4.0, "zero": zero}
    pairs = [coded(4 * weight((4, 8), seed=seed), name=str(seed), **form) for seed in range(20)]
    codes = pairs[7].stored.codes.array().astype(np.float32)
    codes[1, 2] += 2 * pairs[7].stored.grid.gap(codes[1, 2])
    pairs[7] = coded(pairs[7].expected.array(), codes, name="7", **form)
    decided = []
    monkeypatch.setattr("validator.weights.correspond.decide", lambda pair: decided.append(pair.name) or decide(pair))
    stacked = checked(*pairs)
    assert decided == ["0", "7"]
    monkeypatch.setattr("validator.weights.stacks.WORTHWHILE", 21)
    assert checked(*pairs) == stacked


def stacked(*pairs):
    """Count the weights that get their verdict from a stack. The first of a form never does."""
    counterparts = list(map(Counterpart.of, pairs))
    with np.errstate(all="ignore"):
        measure_stacked(counterparts)
    return sum(each.is_measured for each in counterparts[1:])


SOURCE = weight((4, 8))


@pytest.mark.parametrize(("count", "size", "expected"), [(16, 2**14, 15), (15, 32, 0), (16, 2**14 + 2, 0)])
def test_a_stack_takes_from_16_weights_of_up_to_16384_values(count, size, expected):
    assert stacked(*[coded(weight((2, size // 2)))] * count) == expected


@pytest.mark.parametrize(
    "pair",
    [
        coded(SOURCE, dtype=INT32),
        coded(SOURCE, group=()),
        coded(SOURCE, magnitude=lazy(SOURCE)),
        coded(SOURCE, uncertainty=lazy(0, SOURCE.shape)),
        coded(SOURCE / 50),
        coded(np.zeros((0, 8))),
    ],
    ids=["wide codes", "unknown groups", "computed", "uncertain", "coarse", "empty"],
)
def test_what_needs_a_closer_look_is_left_alone(pair):
    assert stacked(*[pair] * 16) == 0


def test_a_code_book_is_stacked_with_its_nearest_levels_only():
    book = {"dtype": UINT4, "levels": (-1.0, 0.0, 0.5, 1.0)}
    assert stacked(*[coded([-1, 0.74, 1], [-1, 0.5, 1], **book)] * 16, coded([-1, 0.76, 1], [-1, 0.5, 1], **book)) == 15
