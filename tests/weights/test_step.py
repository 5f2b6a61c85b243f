"""The driver of the `weights` step: what it reads, in which order, and whom it asks for an excuse."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, in_blocks
from tests.support.weights_step import checked, rules
from validator.rules.weights import TENSOR_MISSING
from validator.tensors.dtypes import FLOAT16
from validator.tensors.lazy import CHUNK
from validator.weights.correspond import Counterpart
from validator.weights.excuse import Excuse, Grounds
from validator.weights.verdict import State, Verdict

SOUND = coded([[1, 2], [3, 4]])
WRONG = cast([1, 2], [5, 7])


def classes(result):
    return [(row.verdict, row.detail) for row in result.facts.tensors]


@pytest.mark.parametrize(("part", "reported"), [(None, 1), ((1, 2), 1), ((2, 2), 0)])
def test_one_part_reports_what_concerns_no_single_tensor(part, reported):
    result = checked(SOUND, findings=[TENSOR_MISSING.at("model", "why")], settings={"tensor_shard": part})
    assert rules(result) == ["tensor_missing"] * reported


def test_a_gap_leaves_the_step_incomplete():
    result = checked(SOUND, gap="why")
    assert (result.incomplete, result.reason) == (True, "why")


def test_a_weight_that_layers_share_is_read_once():
    read = []

    class Shared(Counterpart):
        def identity(self):
            return "shared"

        def measure(self):
            read.append(self.name)
            return super().measure()

    result = checked(*[Shared.of(replace(SOUND, name=name)) for name in "ab"])
    assert (read, classes(result)) == (["a"], [("quantized", None)] * 2)


def test_a_stream_is_told_that_the_large_tensors_come_first(monkeypatch):
    announced = []
    monkeypatch.setattr("validator.weights.step.STREAMED", {"model": None})
    monkeypatch.setattr("validator.tensors.prefetch.in_this_order", lambda order: nullcontext(announced.extend(order)))
    checked(*[coded(np.ones((2, size // 2))) for size in (CHUNK - 2, CHUNK)])
    assert [expected.shape for expected, _ in announced] == [(2, CHUNK // 2), (2, CHUNK // 2 - 1)]


@pytest.mark.parametrize(
    ("verdict", "is_sought"),
    [(Verdict(State.TUNED), False), (Verdict(State.TUNED, unanchored=True), True), (Verdict(State.WRONG), True)],
)
def test_a_rescale_is_sought_only_if_some_tensor_is_not_settled(verdict, is_sought):
    asked = []
    each = Counterpart.of(SOUND)
    each.verdict = verdict
    checked(SOUND, each, links=lambda pairs: asked.append(pairs) or ())
    assert bool(asked) is is_sought


def test_a_tensor_that_failed_takes_the_first_excuse_that_applies():
    doubt = Excuse(Grounds.REWRITE, "why")
    excused = Counterpart.of(replace(WRONG, doubt=doubt))
    excused.excuse = Excuse(Grounds.RESCALE, "earlier", proven=True)
    result = checked(SOUND, WRONG, replace(WRONG, doubt=doubt), cast([-3e38], [-1e4], FLOAT16, doubt=doubt), excused)
    assert classes(result) == [
        ("quantized", None),
        ("wrong", None),
        ("unverified", "why"),
        ("explained", "mask"),
        ("explained", "earlier"),
    ]


def test_blocks_that_are_held_to_other_values_are_judged_by_their_codes():
    each = Counterpart.of(in_blocks(SOUND, damaged=100))
    assert each.verdict.differs
    each.hold_to(each.pair)
    assert each.verdict.exact
