"""What the reviewer reads."""

import ast
import json
import re
from dataclasses import replace

import pytest

from tests.support.reports import (
    finding,
    float_file,
    model,
    show,
    tensor,
    with_outputs,
    with_tensors,
    without_source,
)
from validator.render.view.steps import TITLES
from validator.report import Origin, Report, Severity, StepName
from validator.report.facts.outputs import Exclusion
from validator.report.json_v1_reader import load_report
from validator.rules.weights import WEIGHT_MISMATCH
from validator.saved.baseline import against


def comment(*models):
    return show(Report(models), "comment").replace("&nbsp;", " ")


def rows(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ") and "| - " not in line]


def variant(name, size, sqnr_db, cosine):
    entry = model(path=f"onnx/{name}.onnx", source="onnx/model.onnx", quantized_bytes=size, sqnr_db=sqnr_db)
    return with_outputs(entry, cosine=cosine)


def test_each_source_has_a_table_with_its_variants_from_large_to_small():
    text = comment(variant("q4", 600_000, 20.04, 0.9451), model(), variant("fp16", 2_005_000, 73.7, 1.0))
    assert re.findall(r"\*\*Source\*\* (.*)", text) == ["`onnx/model.onnx` · 4.01 MB", "`fp32/model.onnx` · 4.01 MB"]
    assert rows(text) == [
        ["Model", "Scheme", "Size", "Bits", "Weight SQNR", "Output cosine", "Verdict"],
        ["`fp16.onnx`", "INT8 QDQ", "2 MB (50%)", "8.2", "73.7 dB", "1.0000", "✅ pass"],
        ["`q4.onnx`", "INT8 QDQ", "600 kB (15%)", "8.2", "20.0 dB", "0.9451", "✅ pass"],
        ["Model", "Scheme", "Size", "Bits", "Verdict"],
        ["`int8/model.onnx`", "INT8 QDQ", "1.05 MB (26%)", "8.2", "✅ pass"],
    ]


def test_a_pass_of_seven_variants_fits_in_4_kb():
    warning = finding(severity=Severity.WARNING)
    variants = [variant(f"v{index}", 10**6, 40, 0.99) for index in range(6)]
    assert len(show(Report((*variants, model(warning))), "comment").encode()) < 4096


def test_the_change_against_the_baseline_is_a_column():
    old = Report((variant("a", 1_000_000, 40, 0.99), variant("b", 900_000, 30, 0.98)))
    new = Report((variant("a", 1_100_000, 38.5, 0.97), variant("b", 900_000, 30, 0.98), variant("c", 1, 1, 1)))
    changes = [row[-2].replace("&nbsp;", " ") for row in rows(show(against(new, old), "comment"))]
    assert changes == ["Against baseline", "size +10.0%, SQNR -1.5 dB, cosine -0.0200", "nothing changed", "new model"]


def test_a_language_model_shows_top_1_and_kl():
    header, row = rows(comment(with_outputs(model(), top1_agreement=0.9375, kl_divergence=0.01234)))
    assert dict(zip(header, row, strict=True)).items() >= {"Top-1": "93.8%", "KL": "0.012"}.items()
    assert "Top-1" not in comment(with_outputs(model(), top1_agreement=0.9375))


def test_findings_are_grouped_by_cause_with_the_worst_first():
    swapped = WEIGHT_MISMATCH.at("w", "its nibbles are swapped", "Swap them.")
    transposed = WEIGHT_MISMATCH.at("v", "it is transposed", "Transpose it.")
    warned = model(finding(severity=Severity.WARNING), path="a")
    text = comment(warned, model(swapped, path="b"), model(swapped, transposed, path="c"))
    assert [row[0] for row in rows(text)[1:]] == ["`b`", "`c`", "`a`"]
    assert re.findall(r"(?m)^- (.*)\\", text) == [
        "❌ **`weight_mismatch`** in `b`, `c`",
        "❌ **`weight_mismatch`** in `c`",
        "⚠️ **`bias_scale_mismatch`** in `a`",
    ]


@pytest.mark.parametrize("format", ["comment", "markdown"])
def test_a_tensor_is_named_by_its_layer(format):
    found = (finding("onnx::MatMul_12"), finding("onnx::MatMul_12_scale", "scale_not_finite"))
    text = show(Report((with_tensors(model(*found), [tensor("onnx::MatMul_12", layer="/q/MatMul")]),)), format)
    assert "onnx::" not in text
    assert "`/q/MatMul (scale)`" in text


def test_the_advice_is_a_list_to_paste():
    nodes = ["/layer.5/dense/MatMul", "it's `odd` " + "x" * 300]
    advice = tuple(Exclusion(node=node, sqnr_db=15.0, cosine=0.984, size_bytes=30_000_000) for node in nodes)
    text = comment(with_outputs(model(), nodes_to_exclude=advice))
    assert ast.literal_eval(re.search(r"(?s)nodes_to_exclude = (.*?)\n```", text)[1]) == nodes
    assert ["`/layer.5/dense/MatMul`", "0.9840", "15.0 dB", "30 MB"] in rows(text)


@pytest.mark.parametrize(
    ("models", "headline"),
    [
        ((without_source(),), "weights not checked in 1 of 1 models"),
        ((without_source(accepted=True),), "weights not checked in 1 of 1 models"),
        ((model(), without_source()), "1 of 2 models passed, weights not checked in 1"),
        ((model(finding()), without_source()), "1 of 2 models failed, weights not checked in 1"),
        ((model(), float_file()), "1 of 1 models passed; 1 float file not counted"),
        ((model(), float_file(finding())), "1 of 2 models failed"),
        ((float_file(),), "no quantized models were checked, only 1 float file"),
        ((), "no models were checked"),
    ],
)
def test_only_compared_models_count_as_passed(models, headline):
    assert Report(models).summary == headline
    assert comment(*models).partition("\n")[0].endswith(f": {headline}")


def test_unchecked_weights_and_float_files_say_so_in_their_rows():
    verdicts = {row[0]: row[-1] for row in rows(comment(without_source(), float_file()))}
    assert verdicts == {"Model": "Verdict", "`lone.onnx`": "⚠️ weights not checked", "`float.onnx`": "⚪ well-formed"}
    assert "there is no source" in comment(without_source(accepted=True))


def test_the_origin_of_a_pair_is_told_and_saved(tmp_path):
    report = Report((replace(model(), origin=Origin(source_found="by its content", source_commit="ab12" * 10)),))
    for format in ("text", "comment", "html"):
        assert "The source was found by its content." in show(report, format)
        assert "ab12ab12ab12" in show(report, format)
    (tmp_path / "r.json").write_text(show(report, "json"))
    assert load_report(tmp_path / "r.json") == report


def test_an_origin_names_its_models_unless_all_variants_share_it():
    found = replace(model(path="a.onnx"), origin=Origin(source_found="by its content"))
    assert "\nThe source was found by its content." in comment(found, replace(found, quantized="b.onnx"))
    assert "\n`a.onnx`: The source was found by its content." in comment(found, model(path="b.onnx"))


@pytest.mark.parametrize("format", ["comment", "html"])
def test_a_message_that_opens_with_its_subject_gets_no_label(format):
    def is_labelled(message):
        text = show(Report((model(replace(finding("conv1.bias"), message=message)),)), format)
        assert "is int32" in text
        return "conv1.bias`: " in text or "conv1.bias</code>: " in text

    assert not is_labelled("conv1.bias is int32")
    assert is_labelled("conv1.bias_scale is int32")
    assert is_labelled("the bias is int32")


def test_json_lists_all_that_a_message_shortens(tmp_path):
    names = [f"n{index}" for index in range(500)]
    report = Report((model(WEIGHT_MISMATCH.at("n0", "n0 and 499 more differ", related=names)),))
    (tmp_path / "r.json").write_text(show(report, "json"))
    assert json.loads((tmp_path / "r.json").read_text())["models"][0]["steps"][3]["findings"][0]["related"] == names
    assert load_report(tmp_path / "r.json") == report
    assert report.count(Severity.ERROR) == 1


def test_every_step_is_explained_in_plain_words():
    assert TITLES.keys() >= {*StepName}


def test_sarif_raises_no_alert_for_a_note():
    (run,) = json.loads(show(Report((model(finding(severity=Severity.NOTE)),)), "sarif"))["runs"]
    assert run["results"] == []
    assert [note["level"] for note in run["invocations"][0]["toolExecutionNotifications"]] == ["note"]
