"""The step as a whole: its totals, its messages, and how a split run shares out the tensors."""

import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, in_blocks, moved, weight
from validator.report.facts.weights import TensorRow
from validator.rules.gguf import TENSOR_ADDED
from validator.settings import Settings
from validator.tensors.dtypes import DOUBLE, FLOAT8E4M3FN, FLOAT16, INT8
from validator.weights.correspond import Correspondence, Counterpart, Line, Unpaired
from validator.weights.decide import decide
from validator.weights.describe import describe, error_map
from validator.weights.pair import Label
from validator.weights.parts import is_first, names_in_part
from validator.weights.step import check_weights
from validator.weights.summary import Class, FileSizes, summarize

SIZES = FileSizes(0, 0)
CODES = np.rint(weight((4, 8)))


def entry(name="w", kind=Class.QUANTIZED, nbytes=100, **fields):
    return TensorRow(name=name, source_bytes=nbytes, verdict=kind.value, **{"elements": 100, **fields})


def concluded(*entries, **settings):
    return summarize(entries, Settings(**settings), SIZES)


def rules(result):
    return [finding.rule for finding in result.findings]


def with_unverified(share, **settings):
    unverified = round(share * 10_000)
    return concluded(entry(nbytes=10_000 - unverified), entry("u", Class.UNVERIFIED, unverified), **settings)


class TestTotals:
    def test_any_unverified_tensor_is_a_reason_and_over_a_hundredth_a_warning(self):
        for share, warns in [(0.0001, False), (0.01, False), (0.0101, True)]:
            result = with_unverified(share)
            assert (result.incomplete, rules(result)) == (True, ["weights_unverified"] * warns)
        assert with_unverified(0.0001).reason.startswith("u is unverified")
        assert not concluded(entry()).incomplete

    def test_with_under_a_hundredth_verified_the_step_counts_as_skipped(self):
        assert not with_unverified(0.9899).skipped
        assert with_unverified(0.9901).skipped

    def test_the_users_bound_on_the_verified_share(self):
        assert rules(with_unverified(0.25, min_verified_fraction=0.76)) == ["verified_fraction_low"]
        assert rules(with_unverified(0.25, min_verified_fraction=0.75)) == ["weights_unverified"]
        assert rules(with_unverified(0.25, min_verified_fraction=0.74)) == ["weights_unverified"]

    def test_the_users_bound_on_sqnr_holds_for_matrices(self):
        pairs = [coded(np.full((2, 2), 10 - error), name=str(error)) for error in (0.2, 0.1, 0)]
        result = checked(*pairs, coded([1.4, 1.4], name="bias"), min_weight_sqnr=35)
        assert [finding.subject for finding in result.findings] == ["0.2"]

    def test_each_class_counts_where_it_should(self):
        entries = [entry(kind.value, kind, detail=kind.value, left_float=kind is Class.WRONG) for kind in Class]
        facts = concluded(*entries).facts
        assert facts.explained == {"explained": 1}
        assert [tensor.name for tensor in facts.unverified] == ["unverified"]
        assert (facts.verified_fraction, facts.float_fraction) == (0.8, 0.2)

    def test_the_overall_sqnr_averages_the_noise(self):
        facts = concluded(entry("a.1", sqnr_db=20, max_steps=0.5), entry("a.2", sqnr_db=40), entry("b")).facts
        assert facts.sqnr_db == 22.97
        assert [(layer.worst, layer.max_steps) for layer in facts.worst_layers] == [("a.1", 0.5)]
        unmeasured = [entry(kind.value, kind) for kind in Class]  # of which the identical one has no noise
        assert concluded(entry(sqnr_db=20), *unmeasured).facts.sqnr_db == 23.01
        assert concluded(entry(sqnr_db=20, elements=1)).facts.sqnr_db == 20
        assert concluded(entry(sqnr_db=20, elements=0)).facts.sqnr_db is None
        assert concluded(entry(sqnr_db=5000)).facts.sqnr_db is None
        assert concluded(entry(sqnr_db=math.inf)).facts.sqnr_db is None


def checked(*pairs, absent=(), added=(), **settings):
    job = SimpleNamespace(
        settings=Settings(**settings), quantized=SimpleNamespace(path=Path("model")), progress=lambda *_: None
    )
    return check_weights(
        job, Correspondence(pairs=list(map(Counterpart.of, pairs)), absent=absent, added=added, sizes=SIZES)
    )


class TestRows:
    @pytest.mark.parametrize("shape", [(8, 4), (2, 16)])
    def test_another_shape_is_wrong(self, shape):
        result = checked(replace(coded(CODES), stored=coded(CODES.reshape(shape)).stored))
        assert f"has the shape {list(shape)}" in result.findings[0].message

    @pytest.mark.parametrize(("matters", "kind"), [(True, "wrong"), (None, "unverified"), (False, "removed")])
    def test_a_tensor_of_one_model_alone_counts_by_whether_it_matters(self, matters, kind):
        lone = Unpaired(Line("lone", 1, 1), matters, "why")
        sound = cast(np.ones(99), np.ones(99))
        absent = checked(sound, absent=[lone])
        added = checked(sound, added=[replace(lone, rule=TENSOR_ADDED)])
        for result in (absent, added):
            assert (result.facts.tensors[1].verdict, result.failed, result.incomplete) == (
                kind,
                bool(matters),
                matters is None,
            )
        assert (rules(absent), rules(added)) == (["tensor_missing"] * bool(matters), ["gguf_tensor_added"])

    def test_what_is_exact_and_what_was_left_float(self):
        pairs = [cast([1], [1]), cast([1], [1], DOUBLE), cast([1], [1], FLOAT16), coded([1]), coded([9], [0])]
        rows = checked(*pairs, in_blocks(coded([1]))).facts.tensors
        assert [row.left_float for row in rows] == [True, True, False, False, False, False]
        assert [row.exact for row in rows] == [False, True, True, True, False, False]

    @pytest.mark.parametrize("part", [None, (1, 1)])
    def test_the_first_twenty_wrong_tensors_get_an_error_map(self, part):
        wrong = [cast([1, 2], [1, 3], name=f"w{number}") for number in range(22)]
        rows = checked(cast([1], [1]), *wrong, tensor_shard=part).facts.tensors
        assert [row.error_map is not None for row in rows] == [False] + [True] * 20 + [False] * 2

    def test_among_equal_layers_the_one_that_failed_too_is_named(self):
        other = np.rint(weight((4, 8), seed=1))
        result = checked(coded(other, name="sound"), coded(CODES, other, name="a"), coded(other, CODES, name="b"))
        assert result.findings[0].message.endswith("those of b")

    def test_the_parts_of_a_split_run_share_out_the_work(self):
        sizes = {"a": 90, "b": 50, "c": 40, "d": 30}
        assert [names_in_part(sizes.items(), (index, 3)) for index in (1, 2, 3)] == [{"a"}, {"b"}, {"c", "d"}]
        assert [is_first(part) for part in (None, (1, 3), (2, 3))] == [True, True, False]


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

    def test_the_error_map_is_relative_to_the_source(self):
        source = np.full((2, 2), 4)
        pair = cast(source, moved(source, 2, [2, -1]))
        assert error_map(pair, decide(pair)).cells == ((0.5, 0.25), (0, 0))
