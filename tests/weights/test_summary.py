"""The totals of the `weights` step, and what it says of the tensors that it could not verify."""

import math

import pytest

from tests.support.weights_step import SIZES, rules
from validator.report.facts.weights import ErrorMap, TensorRow
from validator.settings import Settings
from validator.weights.summary import Class, FileSizes, summarize, summarize_part


def entry(name="w", kind=Class.QUANTIZED, nbytes=100, **fields):
    return TensorRow(name=name, source_bytes=nbytes, verdict=kind.value, **{"elements": 100, **fields})


def concluded(*entries, **settings):
    return summarize(entries, Settings(**settings), SIZES)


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
        assert concluded(entry(sqnr_db=20), entry(sqnr_db=40, elements=-100)).facts.sqnr_db is None  # a saved report
        assert concluded(entry(sqnr_db=5000)).facts.sqnr_db is None
        assert concluded(entry(sqnr_db=math.inf)).facts.sqnr_db is None

    def test_the_reason_and_the_warning_name_the_largest(self):
        small, large = (entry(name, Class.UNVERIFIED, size, detail="why") for name, size in (("s", 1), ("l", 4)))
        assert concluded(entry(nbytes=999), small).reason == "s is unverified: why"
        assert concluded(entry(nbytes=995), small, large).reason == "l is unverified, as are 1 more: why"
        result = concluded(entry(nbytes=95), small, large)
        assert result.reason == "5.0% of the weights are unverified"
        assert result.findings[0].message == "5.0% of the weights, in 2 tensors, are unverified; the largest is l: why"
        assert [(each.name, each.reason) for each in result.facts.unverified] == [("l", "why"), ("s", "why")]

    def test_fifty_unverified_tensors_are_listed_and_eight_patterns(self):
        facts = concluded(*[entry("w" * (1 + number), Class.UNVERIFIED, sqnr_db=20) for number in range(60)]).facts
        assert (len(facts.unverified), len(facts.worst_layers)) == (50, 8)

    def test_a_pattern_has_the_largest_error_of_its_tensors(self):
        facts = concluded(entry("a.1", sqnr_db=20, max_steps=0.5), entry("a.2", sqnr_db=40, max_steps=2)).facts
        assert [(layer.count, layer.max_steps) for layer in facts.worst_layers] == [(2, 2)]

    def test_bits_are_averaged_over_the_tensors_that_are_stored(self):
        assert concluded(entry(stored_bits=400), entry(stored_bits=850), entry()).facts.bits_per_weight == 6.25
        assert concluded(entry()).facts.bits_per_weight is None

    def test_merged_parts_keep_twenty_error_maps(self):
        rows = [entry(kind=Class.WRONG, error_map=ErrorMap())] * 21
        assert [row.error_map is not None for row in concluded(*rows).facts.tensors] == [True] * 20 + [False]

    def test_a_part_of_a_split_run_is_incomplete(self):
        result = summarize_part([entry()], Settings(tensor_shard=(2, 3)), SIZES)
        assert (result.incomplete, result.reason) == (True, "only part 2 of 3 of the weights was judged")


def overall_sqnr(*others):
    rounded = TensorRow(name="dense", verdict="quantized", elements=100, source_bytes=400, sqnr_db=20.0)
    return summarize([rounded, *others], Settings(), FileSizes(1, 1)).facts.sqnr_db


def test_rounding_a_table_to_half_precision_does_not_raise_the_sqnr():
    kept = TensorRow(name="table", verdict="identical", elements=900, source_bytes=3600)
    halved = TensorRow(name="table", verdict="quantized", elements=900, source_bytes=3600, sqnr_db=74.0)
    assert overall_sqnr(kept) == 30.0
    assert overall_sqnr(halved) == pytest.approx(30.0, abs=0.01)


@pytest.mark.parametrize(("verdict", "is_matrix"), [("unverified", True), ("removed", True), ("identical", False)])
def test_only_matrices_that_were_compared_count_towards_the_sqnr(verdict, is_matrix):
    other = TensorRow(name="other", verdict=verdict, elements=900, source_bytes=3600, is_matrix=is_matrix)
    assert overall_sqnr(other) == 20.0
