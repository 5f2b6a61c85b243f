"""What the view says, and so every renderer: nothing failed or unverified is hidden, and each name is its model's."""

from dataclasses import replace

import pytest

from tests.support.reports import finding, model, partial, saved_step, show, tensor, with_outputs, with_tensors
from validator.render.escape import printable
from validator.render.view.report import view_of
from validator.report import ModelReport, Report, Severity


def rows_of(*models):
    [family] = view_of(Report(models)).families
    return {row[0]: dict(zip(family.table.header, row, strict=True)) for row in family.table.rows}


def beaten(*models):
    return {name: row["Beaten by"] for name, row in rows_of(*models).items() if row.get("Beaten by")}


def test_a_partial_model_is_not_counted_as_passed_and_its_row_says_what_was_left_out():
    tenth = partial(model(path="b", sqnr_db=60, verified_fraction=0.1, classes={"unverified": {"count": 9}}))
    assert Report((tenth,)).summary == "1 of 1 models only partly checked"
    assert Report((model(), tenth)).summary == "1 of 2 models passed, 1 only partly checked"
    assert Report((model(finding()), tenth)).summary == "1 of 2 models failed, 1 only partly checked"
    row = rows_of(tenth)["b"]
    assert (row["Weight SQNR"], row["Verdict"]) == ("10% verified", "partly checked: 9 tensors unverified")


def test_a_wrong_tensor_is_not_averaged_away():
    broken = model(finding("layer.0.nan"), path="a", sqnr_db=44.0, classes={"wrong": {"count": 1}})
    broken = with_tensors(broken, [tensor("layer.0.nan", None, "wrong")])
    assert rows_of(broken)["a"]["Weight SQNR"] == "1 tensor wrong"
    text = show(Report((broken,)), "text")
    assert "44.0" not in text
    assert text.partition("longer is better)\n")[2].split()[:3] == ["-", "FAILED", "layer.0.nan"]


def test_layers_without_noise_are_not_called_the_worst():
    exact = model(worst_layers=[{"pattern": "w", "worst": "w", "sqnr_db": 164}])
    assert "Worst layers" not in show(Report((exact,)), "text")


def test_each_finding_stands_under_the_models_that_it_is_true_of():
    models = [model(finding(subject), path=path) for path, subject in (("a", "up"), ("b", "gate"), ("c", "up"))]
    lines = [line.strip("\\ ") for line in show(Report(tuple(models)), "comment").splitlines()]
    start = lines.index("In `a`, `c`:")
    assert [line.split(":")[0] for line in lines[start : start + 4]] == ["In `a`, `c`", "`up`", "In `b`", "`gate`"]


def test_no_finding_is_given_the_fix_of_another():
    findings = [replace(finding(f"w{index}"), hint=f"Mend w{index}.") for index in range(6)]
    fixes = [cause.fix for cause in view_of(Report((model(*findings),))).causes]
    assert fixes == ["Mend w0.", "Mend w1.", "Mend w2.", "Each has a fix of its own, which the JSON report gives."]


def test_a_step_with_warnings_says_so():
    warned = saved_step("metadata", {"mismatch_count": 0}, (finding("config.json", severity=Severity.WARNING),))
    text = show(Report((ModelReport("m", "s", (warned,)),)), "text")
    assert text.splitlines()[1].split() == ["warning", "metadata"]


def test_the_size_is_a_share_of_what_the_model_stands_for_and_needs_no_source():
    encoder = model(path="a", source_bytes=5000, quantized_bytes=270, classes={"removed": {"count": 8, "bytes": 4000}})
    assert rows_of(encoder)["a"]["Size"] == "270 B (27%)"
    assert rows_of(ModelReport("a", None, (saved_step("integrity", {"size_bytes": 2000}),)))["a"]["Size"] == "2 kB"


def test_a_list_that_is_cut_short_says_so():
    listed = [{"name": f"w{index}", "reason": "unknown"} for index in range(5)]
    entry = model(unverified=listed, classes={"unverified": {"count": 70}})
    assert "and 65 smaller ones" in show(Report((entry,)), "markdown")


def test_long_names_that_differ_in_the_middle_look_different():
    assert printable(f"{'a' * 300}x{'b' * 300}", 60) != printable(f"{'a' * 300}y{'b' * 300}", 60)


def variant(name, size, sqnr_db, *findings, **weights):
    return model(*findings, path=name, quantized_bytes=size, sqnr_db=sqnr_db, **weights)


def test_a_variant_is_beaten_only_by_a_sound_one_that_is_no_larger_and_better():
    large = variant("large", 900, 30)
    assert beaten(large, variant("small", 500, 31), variant("tiny", 300, 20)) == {"large": "small"}
    assert beaten(large, variant("alike", 500, 30.04)) == {}
    assert beaten(large, variant("failed", 500, 40, finding())) == {}
    assert beaten(large, partial(variant("tenth", 500, 40, verified_fraction=0.1))) == {}


@pytest.mark.parametrize(
    ("kl", "digest", "expected"), [(0.02, "x", {"plain": "tuned"}), (0.039, "x", {}), (0.02, "y", {})]
)
def test_where_kl_was_measured_on_one_text_it_decides(kl, digest, expected):
    def measured(entry, kl, digest):
        return with_outputs(entry, kl_divergence=kl, kl_standard_error=0.002, tokens_digest=digest)

    plain = measured(variant("plain", 500_000, 24), 0.04, "x")
    tuned = with_tensors(variant("tuned", 500_100, 23), [tensor("w", max_steps=2.0)])
    assert beaten(plain, measured(tuned, kl, digest)) == expected
    assert rows_of(plain)["plain"]["KL"] == "0.04 ± 0.002"


def test_the_weighted_sqnr_goes_before_the_plain_one():
    plain, tuned = variant("plain", 500, 24, weighted_sqnr_db=22), variant("tuned", 500, 23, weighted_sqnr_db=25)
    assert beaten(plain, tuned) == {"plain": "tuned"}
