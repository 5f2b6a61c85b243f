"""What follows from a pair's shape, and what it keeps when other values are expected of it."""

import numpy as np
import pytest

from tests.support.weight_pairs import coded, lazy
from validator.weights.pair import channels_of, is_matrix

ONES = np.ones((2, 4))
COMPUTED = coded(ONES, magnitude=lazy(ONES), uncertainty=lazy(ONES))


def test_a_matrix_has_two_long_axes():
    shapes = [(), (5,), (1, 5, 1), (2, 2), (2, 1, 2), (2, 2, 2)]
    assert [is_matrix(shape) for shape in shapes] == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("shape", "channels"), [((4,), None), ((2, 4), ((1, 4), (2, 1))), ((3, 2, 4), ((3, 1, 4), (3, 2, 1)))]
)
def test_a_row_is_an_output_and_each_expert_has_its_own_inputs(shape, channels):
    assert channels_of(shape) == channels


def test_values_of_the_same_shape_keep_the_slack():
    pair = COMPUTED.expecting(lazy(2 * ONES), "why")
    assert (pair.magnitude, pair.uncertainty) == (COMPUTED.magnitude, COMPUTED.uncertainty)


def test_wider_values_have_their_own_channels_and_slack_but_the_size_of_the_source():
    wider = lazy(1, (2, 6))
    pair = COMPUTED.expecting(wider, "why")
    assert (pair.channels.inputs, pair.magnitude, pair.uncertainty, pair.source_bytes) == ((1, 6), wider, None, 32)
    assert coded(ONES).expecting(wider, "why").magnitude is None
