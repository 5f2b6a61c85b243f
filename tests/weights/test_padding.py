"""Which feed-forward layers are expected to hold zeros beyond their source's width. The judge then checks that."""

import numpy as np
import pytest

from tests.support.weight_pairs import cast
from tests.support.weights_step import correspondence
from validator.weights.explain import padding

DOWN = {"down_proj.weight": ((3, 4), (3, 6))}
UP = {"up_proj.weight": ((4, 3), (6, 3))}


def padded(shapes, widths=(6,)):
    """`shapes` has each tensor's in the source and in the model. Give what the padded ones should hold."""
    pairs = [cast(np.ones(source), np.ones(stored), name=f"mlp.{name}") for name, (source, stored) in shapes.items()]
    found = correspondence(*pairs, feed_forward_widths=widths)
    padding.explain(found)
    return {each.name[4:]: each.pair.expected.array() for each in found.pairs if each.explanation == "padded"}


def test_the_channels_of_the_layer_are_padded_and_nothing_else():
    others = {"down_proj.bias": ((3,), (3,)), "norm.weight": ((4,), (4,)), "up_proj.scale": ((), ())}
    expected = padded(DOWN | UP | others | {"up_proj.bias": ((4,), (6,))})
    assert {name: values.tolist() for name, values in expected.items()} == {
        "down_proj.weight": [[1, 1, 1, 1, 0, 0]] * 3,
        "up_proj.weight": [[1] * 3] * 4 + [[0] * 3] * 2,
        "up_proj.bias": [1, 1, 1, 1, 0, 0],
    }


def test_gate_and_up_in_one_stack_of_experts_are_each_padded():
    expected = padded({"down_proj.weight": ((2, 3, 4), (2, 3, 6)), "gate_up_proj.weight": ((2, 8, 3), (2, 12, 3))})
    assert expected["gate_up_proj.weight"][1, :, 2].tolist() == [1, 1, 1, 1, 0, 0] * 2


@pytest.mark.parametrize(
    "shapes",
    [
        DOWN,
        UP | {"gate_proj.weight": ((4, 3), (6, 3))},
        DOWN | UP | {"w2.weight": ((3, 4), (3, 6))},
        DOWN | UP | {"gate_proj.weight": ((4, 3), (4, 3))},
        DOWN | {"up_proj.weight": ((12, 3), (18, 3))},
        DOWN | {"up_proj.weight": ((4, 3), (6, 5))},
        UP | {"down_proj.weight": ((3, 4), ())},
        {"down_proj.weight": ((3, 0), (3, 6)), "up_proj.weight": ((0, 3), (6, 3))},
        {"down_proj.weight": ((3, 8), (3, 6)), "up_proj.weight": ((8, 3), (6, 3))},
        {"down_proj.weight": ((3, 6), (3, 6)), "up_proj.weight": ((6, 3), (6, 3)), "norm.weight": ((3,), (4,))},
    ],
    ids=["no maker", "no reader", "two readers", "one left", "thirds", "other size", "scalar", "empty", "cut", "same"],
)
def test_other_shapes_are_no_padding(shapes):
    assert not padded(shapes)


@pytest.mark.parametrize("widths", [(), (4, 8)])
def test_the_model_must_declare_the_new_width(widths):
    assert not padded(DOWN | UP, widths)


def test_a_width_is_that_of_the_matrix_that_reads_the_channels():
    shapes = {"mlp.fc2.weight": (3, 4), "mlp.fc2.bias": (3,), "mlp.fc1.weight": (4, 3), "head.weight": (9, 3)}
    assert padding.widths_of(shapes) == {"mlp.fc2.weight": 4}
