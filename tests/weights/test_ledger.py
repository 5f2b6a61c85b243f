"""The ledger: a row for each tensor, whatever its uses, and how a split run shares out the tensors."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.weight_pairs import cast, coded, in_blocks, weight
from tests.support.weights_step import checked, correspondence, rules
from validator.rules.gguf import TENSOR_ADDED
from validator.rules.weights import WEIGHT_MISMATCH
from validator.settings import Settings
from validator.tensors.dtypes import DOUBLE, FLOAT16
from validator.weights.correspond import Counterpart, Line, Unpaired
from validator.weights.ledger import Ledger
from validator.weights.outcomes import Outcome
from validator.weights.pair import Certainty, Label
from validator.weights.parts import is_first, names_in_part
from validator.weights.summary import Class

CODES = np.rint(weight((4, 8)))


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

    def test_another_shape_under_a_guessed_match_is_unverified(self):
        result = checked(replace(coded(CODES), stored=coded(CODES.T).stored, match=Certainty.GUESSED))
        assert (rules(result), result.facts.tensors[0].verdict) == (["weights_unverified"], "unverified")

    def test_a_missing_tensor_may_be_reported_under_another_name(self):
        lone = Unpaired(Line("lone", 1, 1), True, "why")
        result = checked(absent=[lone, replace(lone, subject="layer")])
        assert [finding.subject for finding in result.findings] == ["lone", "layer"]

    def test_a_row_says_how_a_tensor_is_used_and_stored(self):
        labelled = coded([10.25] * 2, label=Label("fc", "MatMul", "INT8 g2"), stored_bits=48, explanation="folded")
        rows = checked(labelled, cast([1 + 2**-12] * 2, [1, 1], FLOAT16)).facts.tensors
        assert [(row.layer, row.kind, row.stored_as, row.detail, row.stored_bits) for row in rows] == [
            ("fc", "MatMul", "INT8 g2", "folded", 48),
            (None, None, "FLOAT16", None, 32),
        ]
        assert [(row.sqnr_db, row.max_steps) for row in rows] == [(32.26, 0.25), (72.25, None)]

    def test_an_unverified_tensor_gets_no_error_map(self):
        (row,) = checked(cast([1, 2], [5, 7], match=Certainty.GUESSED)).facts.tensors
        assert (row.verdict, row.error_map) == ("unverified", None)

    def test_what_is_exact_and_what_was_left_float(self):
        pairs = [cast([1], [1]), cast([1], [1], DOUBLE), cast([1], [1], FLOAT16), coded([1]), coded([9], [0])]
        rows = checked(*pairs, in_blocks(coded([1]))).facts.tensors
        assert [row.left_float for row in rows] == [True, True, False, False, False, False]
        assert [row.exact for row in rows] == [False, True, True, True, False, False]

    @pytest.mark.parametrize("part", [None, (1, 1)])
    def test_the_first_twenty_wrong_tensors_get_an_error_map(self, part):
        wrong = [cast([1, 2], [1, 3], name=f"w{number}") for number in range(22)]
        rows = checked(cast([1], [1]), *wrong, settings={"tensor_shard": part}).facts.tensors
        assert [row.error_map is not None for row in rows] == [False] + [True] * 20 + [False] * 2

    def test_among_equal_layers_the_one_that_failed_too_is_named(self):
        other = np.rint(weight((4, 8), seed=1))
        result = checked(coded(other, name="sound"), coded(CODES, other, name="a"), coded(other, CODES, name="b"))
        assert result.findings[0].message.endswith("those of b")

    def test_the_parts_of_a_split_run_share_out_the_work(self):
        sizes = {"a": 90, "b": 50, "c": 40, "d": 30}
        assert [names_in_part(sizes.items(), (index, 3)) for index in (1, 2, 3)] == [{"a"}, {"b"}, {"c", "d"}]
        assert [is_first(part) for part in (None, (1, 3), (2, 3))] == [True, True, False]

    def test_empty_tensors_are_shared_out_too(self):
        assert names_in_part([("a", 0), ("b", 0)], (2, 2)) == {"b"}


class Listed(Counterpart):
    """A use that stands for the given lines."""

    def __init__(self, *lines):
        super().__init__("w", 1, coded([1]))
        self.lines = lambda: lines


def line(name="w", **fields):
    return Line(name, 1, 4, key=name, **fields)


def ledger_of(*uses, **settings):
    """Enter each line with its outcome."""
    counterparts = [Listed(each) for each, _ in uses]
    ledger = Ledger(correspondence(*counterparts), None)
    for counterpart, (_, outcome) in zip(counterparts, uses, strict=True):
        ledger.enter(counterpart, outcome)
    return ledger.conclude((), Settings(**settings))


class TestSeveralUses:
    def test_the_first_of_the_most_serious_counts(self):
        outcomes = [
            (Class.QUANTIZED, ""),
            (Class.UNVERIFIED, "first"),
            (Class.UNVERIFIED, "next"),
            (Class.IDENTICAL, ""),
        ]
        (row,) = ledger_of(*[(line(), Outcome(*each)) for each in outcomes]).facts.tensors
        assert (row.verdict, row.detail) == ("unverified", "first")

    def test_the_lowest_sqnr_counts(self):
        uses = [(line(), Outcome(Class.QUANTIZED, sqnr_db=each)) for each in (None, 30, 20, None, 40)]
        assert ledger_of(*uses).facts.tensors[0].sqnr_db == 20

    def test_a_finding_is_given_once(self):
        wrong = Outcome(Class.WRONG, finding=WEIGHT_MISMATCH.at("w", "why"))
        assert rules(ledger_of((line(), wrong), (line(), wrong))) == ["weight_mismatch"]

    @pytest.mark.parametrize(
        ("as_a_term", "alone", "beside_its_own_use"),
        [
            (Class.QUANTIZED, "removed", "identical"),
            (Class.EXPLAINED, "explained", "identical"),
            (Class.UNVERIFIED, "unverified", "unverified"),
            (Class.WRONG, "wrong", "wrong"),
        ],
    )
    def test_what_became_of_a_term_counts_only_if_it_is_amiss_or_all_there_is(
        self, as_a_term, alone, beside_its_own_use
    ):
        term = line(is_term=True), Outcome(as_a_term)
        assert ledger_of(term).facts.tensors[0].verdict == alone
        assert ledger_of((line(), Outcome(Class.IDENTICAL)), term).facts.tensors[0].verdict == beside_its_own_use

    def test_the_row_describes_the_first_use_that_is_no_term(self):
        lines = [line(kind="Mul", is_term=True), line(kind="MatMul"), line(kind="Gather")]
        assert ledger_of(*[(each, Outcome(Class.QUANTIZED)) for each in lines]).facts.tensors[0].kind == "MatMul"

    def test_a_part_judges_each_use_that_has_a_line_in_it(self):
        uses = [Listed(line("a")), Listed(line("b")), Listed(line("a"), line("b"))]
        ledger = Ledger(correspondence(*uses), (1, 2))
        assert list(map(ledger.covers, uses)) == [True, False, True]


def test_the_users_bound_on_sqnr_holds_for_matrices():
    lines = {34.9: line("low"), 35: line("at"), 10: line("bias", is_matrix=False), None: line("exact")}
    uses = [(each, Outcome(Class.QUANTIZED, sqnr_db=sqnr_db)) for sqnr_db, each in lines.items()]
    assert [finding.subject for finding in ledger_of(*uses, min_weight_sqnr=35).findings] == ["low"]
