"""A model that several runs share by tensors merges to the report of one run."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support import gguf_models
from tests.support.reports import finding, model, tensor
from validator.api.tensor_parts import join_parts
from validator.cli import main
from validator.report import Report, Severity
from validator.settings import Override, Settings
from validator.severities import settle
from validator.weights.summary import FileSizes, summarize, summarize_part

DEMO = Path(__file__).parents[2] / "examples" / "demo"


def quantvet(*words):
    return CliRunner().invoke(main, [*map(str, words), "--format", "json"]).stdout


def assert_parts_add_up(folder, quantized, source, status):
    check = ("check", quantized, "--source", source)
    for index in (1, 2, 3):
        (folder / f"{index}.json").write_text(quantvet(*check, "--tensor-shard", f"{index}/3"))
    whole = quantvet(*check)
    assert json.loads(whole)["status"] == status
    assert quantvet("report", *(folder / f"{index}.json" for index in (3, 1, 2, 1))) == whole
    without_one = json.loads(quantvet("report", folder / "1.json", folder / "3.json"))
    assert without_one["status"] == "failed"
    assert without_one["summary"].startswith("1 shard missing; of the rest, 1 of 1 models ")


@pytest.mark.parametrize(("variant", "status"), [("int8", "success"), ("broken", "failed")])
def test_onnx_parts_merge_to_the_same_bytes(tmp_path, variant, status):
    assert_parts_add_up(tmp_path, DEMO / variant / "model.onnx", DEMO / "fp32" / "model.onnx", status)


def test_gguf_parts_merge_to_the_same_bytes(tmp_path):
    quantized, source = gguf_models.pair(tmp_path, "Q4_0")
    gguf_models.blocks(quantized, gguf_models.UP)[77, -1] ^= 1
    assert_parts_add_up(tmp_path, quantized, source, "failed")


def entry(rows, settings, findings=(), sizes=FileSizes(100, 25)):  # noqa: B008
    totals = (summarize_part if settings.tensor_shard else summarize)(rows, settings, sizes)
    weights = settle(replace(totals, findings=(*findings, *totals.findings)), settings)
    return replace(model(), steps=(weights,))


def parts_of(rows, settings, faulty=(), count=2):
    parts = []
    for index in range(count):
        own = [replace(row, position=position) for position, row in enumerate(rows)][index::count]
        findings = [finding(row.name) for row in own if row.name in faulty]
        parts.append(entry(own, replace(settings, tensor_shard=(index + 1, count)), findings))
    return parts


ROWS = [tensor(f"w{index}", source_bytes=10) for index in range(60)]


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        (Settings(), "partial"),
        (Settings(strict=True), "failed"),
        (Settings(min_verified_fraction=0.99), "failed"),
        (Settings(min_verified_fraction=0.98), "partial"),  # the whole meets this, though one part does not
        (Settings(strict=True, overrides=(Override("weights_unverified", None),)), "partial"),
        (Settings(overrides=(Override("weights_unverified", Severity.ERROR, ("w0",)),)), "failed"),
    ],
)
def test_coverage_is_judged_on_the_whole(settings, status):
    rows = [replace(ROWS[0], verdict="unverified", detail="why"), *ROWS[1:]]
    joined = join_parts(Report(tuple(parts_of(rows, settings))))
    assert joined.to_dict() == Report((entry(rows, settings),)).to_dict()
    assert joined.status == status


def test_findings_that_the_parts_folded_are_folded_as_in_the_whole():
    names = [row.name for row in ROWS]
    whole = entry(ROWS, Settings(), [finding(name) for name in names])
    assert join_parts(Report(tuple(parts_of(ROWS, Settings(), names)))).models == (whole,)


@pytest.mark.parametrize(
    "second",
    [
        parts_of(ROWS, Settings(), count=3)[1:2],
        parts_of(ROWS, Settings(strict=True))[1:],
        [entry([], Settings(tensor_shard=(2, 2)), sizes=FileSizes(100, 26))],
        [entry([replace(ROWS[0], position=0)], Settings(tensor_shard=(2, 2)))],
        [*parts_of(ROWS, Settings())[1:], entry([], Settings(tensor_shard=(2, 2)))],
    ],
    ids=["another count", "other settings", "another file", "a tensor twice", "a part twice"],
)
def test_parts_of_different_runs_fail(second):
    joined = join_parts(Report((parts_of(ROWS, Settings())[0], *second)))
    assert [found.rule for entry in joined.models for found in entry.findings] == ["shards_disagree"]
    assert not joined.ok
