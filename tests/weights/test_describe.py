"""What a finding says of where a tensor differs, in words and as a map."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, moved, weight
from validator.weights.decide import decide
from validator.weights.describe import describe, error_map, locate
from validator.weights.pair import Label
from validator.weights.verdict import State, Verdict

CODES = np.rint(weight((4, 8)))


@pytest.mark.parametrize(
    ("label", "start"),
    [
        (Label(), ""),
        (Label(stored_name="w"), ""),
        (Label(stored_name="w_q"), "stored as w_q: "),
        (Label(place="fc", stored_name="w_q"), "in fc, stored as w_q: "),
    ],
)
def test_a_message_starts_with_what_the_name_leaves_open(label, start):
    assert locate("w", label) == start


class TestMessages:
    def described(self, pair, source_shape=None):
        return describe(replace(pair, label=Label(source_shape=source_shape)), decide(pair))

    def test_one_value_is_shown_in_full(self):
        one = self.described(cast([1, 1, 1], [1, 1 + 2**-23, 1]))
        assert one == "1 of 3 values differ, in 1 of their bits; at [1]: found [1.0000001], expected [1]"
        assert self.described(cast([1, 1], [3.14159, 2.71828])).endswith("found [3.142, 2.718], expected [1, 1]")

    @pytest.mark.parametrize(
        ("shape", "position"), [(None, [1, 2]), ((2, 16), [0, 10]), ((8, 4), [2, 2]), ((33,), [1, 2]), ((31,), [1, 2])]
    )
    def test_the_worst_place_is_in_the_coordinates_of_the_source(self, shape, position):
        codes = CODES.copy()
        codes[1, 2] += 9
        message = self.described(coded(CODES, codes), shape)
        assert message.startswith("1 of 4 blocks (25.0%) are bad, up to 9 steps")
        assert f"SQNR 23.7 dB; the worst is at {position}" in message

    def test_the_bad_blocks_are_the_far_ones_if_there_are_any(self):
        zeros = np.zeros((4, 1))
        assert self.described(coded(zeros + 0.25, [[1], [1], [0], [0]])).startswith("2 of 4 blocks")
        assert self.described(coded(zeros + 0.25, [[1], [1], [9], [0]])).startswith("1 of 4 blocks")

    def test_a_source_of_zeros_has_no_sqnr(self):
        assert "rounding allows 0.5; the worst" in self.described(coded([0, 0], [0, 9]))


class TestErrorMaps:
    def test_it_has_32_cells_a_side_each_with_its_rms_error(self):
        source = np.full((64, 64), 4)
        pair = cast(source, moved(source, 1, 2))
        cells = np.array(error_map(pair, decide(pair)).cells)
        assert (cells.shape, cells[0, 0], cells.sum()) == ((32, 32), 0.25, 0.25)

    def test_it_marks_the_value_that_the_message_names(self):
        pair = cast(np.ones((2, 2, 3)), 1 + np.eye(12)[10].reshape(2, 2, 3))
        assert error_map(pair, decide(pair)).worst == (3, 1)
        assert error_map(pair, Verdict(State.WRONG)).worst is None
        assert error_map(cast(1, 2), decide(cast(1, 2))).worst is None

    def test_it_is_relative_to_the_source(self):
        source = np.full((2, 2), 4)
        pair = cast(source, moved(source, 2, [2, -1]))
        assert error_map(pair, decide(pair)).cells == ((0.5, 0.25), (0, 0))
