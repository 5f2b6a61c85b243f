"""Constants that float16 cannot hold."""

import numpy as np
import pytest

from tests.support import models
from tests.support.graph_pairs import graph, step

LOWEST = np.finfo(np.float32).min
NORMALIZED = "s = Mul(x, x) guard = Add(s, epsilon) r = Sqrt(guard) y = Div(x, r)"
MASKED = "c = Less(x, zero) m = Where(c, fill, x) y = Softmax(m)"


def in_half(body, **arrays):
    """The same nodes between two Casts."""
    inner = body.replace("(x", "(h").replace(" x)", " h)").replace("y =", "z =")
    return graph(f"h = Cast<to=10>(x) {inner} y = Cast<to=1>(z)", zero=np.float16(0), **arrays)


def found(tmp_path, model, source):
    return [(finding.rule, finding.subject) for finding in step(tmp_path, model, source).findings]


@pytest.mark.parametrize(("epsilon", "expected"), [(0, [("epsilon_flushed", "epsilon")]), (1e-7, [])])
def test_an_epsilon_stored_as_zero(tmp_path, epsilon, expected):
    source = graph(NORMALIZED, epsilon=np.float32(1e-12))
    assert found(tmp_path, in_half(NORMALIZED, epsilon=np.float16(epsilon)), source) == expected


@pytest.mark.parametrize(("epsilon", "expected"), [(1e-12, [("epsilon_flushed", "wide")]), (1e-6, [])])
def test_an_epsilon_behind_a_cast(tmp_path, epsilon, expected):
    model = in_half(f"epsilon = Cast<to=10>(wide) {NORMALIZED}", wide=np.float32(epsilon))
    assert found(tmp_path, model, graph(NORMALIZED, epsilon=np.float32(epsilon))) == expected


def test_a_zero_that_the_source_has_too_or_that_guards_nothing(tmp_path):
    assert found(tmp_path, in_half(NORMALIZED, epsilon=np.float16(0)), graph(NORMALIZED, epsilon=np.float32(0))) == []
    idle = "a = Add(x, epsilon) y = Tanh(a)"
    assert found(tmp_path, in_half(idle, epsilon=np.float16(0)), graph(idle, epsilon=np.float32(1e-12))) == []


@pytest.mark.parametrize(
    ("original", "fill", "expected"),
    [(LOWEST, -np.inf, [("mask_overflow", "fill")]), (LOWEST, -65504, []), (LOWEST, -1e4, []), (-np.inf, -np.inf, [])],
)
def test_a_fill_stored_as_infinity(tmp_path, original, fill, expected):
    source = graph(MASKED, zero=np.float32(0), fill=np.float32(original))
    assert found(tmp_path, in_half(MASKED, fill=np.float16(fill)), source) == expected


def test_a_mask_that_is_built_in_float32_and_then_cast(tmp_path):
    body = "c = Less(x, zero) m = Where(c, fill, x) h = Cast<to=10>(m) z = Softmax(h) y = Cast<to=1>(z)"
    arrays = {"zero": np.float32(0), "fill": np.float32(LOWEST)}

    (finding,) = step(tmp_path, graph(body, **arrays), graph(MASKED, **arrays)).findings

    assert finding.message == (
        "fill is turned into float16 by Cast h, where the source's -3.4e+38 is -inf, and Softmax z reads that"
    )
    assert found(tmp_path, graph(body, **arrays), graph(body, **arrays)) == []


def test_an_infinite_bound_does_no_harm(tmp_path):
    body = "y = Max(x, bound)"
    assert found(tmp_path, in_half(body, bound=np.float16(-np.inf)), graph(body, bound=np.float32(LOWEST))) == []


def test_onnxruntimes_converter_keeps_both_constants_usable(tmp_path):
    body = f"{NORMALIZED.replace('y =', 'n =')} c = Less(x, zero) m = Where(c, fill, n) y = Softmax(m)"
    source = graph(body, epsilon=np.float32(1e-12), zero=np.float32(0), fill=np.float32(LOWEST))
    assert found(tmp_path, models.float16(source), source) == []
