import pytest

from validator.report.facts.weights import TensorRow
from validator.settings import Settings
from validator.weights.summary import FileSizes, summarize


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
