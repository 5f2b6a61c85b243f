import errno
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.reports import everything, failing, finding, model, passing, save, saved_step, show
from validator.cli import main
from validator.render import FORMATS
from validator.report import Change, Report, Severity, StepResult
from validator.report import json_v1_reader as saved
from validator.report.json_v1_reader import load_report
from validator.saved.baseline import against
from validator.saved.merge import merge
from validator.system.errors import UsageError
from validator.system.output import write_atomically

STORED = Path(__file__).parents[1] / "fixtures" / "reports" / "schema-1.json"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs symlinks and pipes")


def test_the_stored_format_reads_and_writes_as_it_did():
    assert load_report(STORED) == everything()
    assert json.loads(show(everything(), "json")) == json.loads(STORED.read_bytes())


@pytest.mark.parametrize("name", ["schema-1-onnx.json", "schema-1-gguf.json"])
def test_a_real_report_of_the_first_release_opens_whole(name):
    path = STORED.with_name(name)
    report = load_report(path)
    assert report.to_dict() == json.loads(path.read_bytes())
    assert merge([report]).models == report.models
    for format in ("text", "markdown", "html"):
        assert report.summary in show(against(report, report), format)
    assert ("| Not checked | Reason |" in show(report, "markdown")) == ("gguf" in name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_powershell_redirected_reads(tmp_path, encoding):
    (tmp_path / "r.json").write_text(show(failing(), "json"), encoding)
    assert load_report(tmp_path / "r.json") == failing()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"schema": 1', '"schema": 2', "its schema is 2"),
        ('"schema": 1,', '"schema": 1', "line 3 is not valid JSON"),
        ('"ok": false', '"ok": true', "contradicts its findings"),
        ('"severity": "error"', '"severity": "note"', "contradicts its findings"),
        ('"severity": "error"', '"severity": "fatal"', "`severity` is unknown"),
        ('"bias_scale_mismatch"', '"[a](b)"', "not a snake_case name"),
        ('"index": 1', '"index": 2', "out of range"),
        ('"count": 1\n', '"count": 99999999\n', "out of range"),
        ("8.25", "NaN", "bare NaN"),
        ("8.25", "[" * 40 + "]" * 40, "nested too deeply"),
        ("8.25", "[" * 100_000, "cannot be parsed"),
        ("8.25", "9" * 5000, "cannot be parsed"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_report_is_refused_with_its_cause(tmp_path, old, new, cause):
    (tmp_path / "r.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(UsageError, match=cause):
        load_report(tmp_path / "r.json")


def mutations(value):
    """The value with each part in turn replaced by another type."""
    yield from (None, "x", 7, [[]], {})
    if isinstance(value, dict):
        for key in value.keys() - {"facts"}:
            yield from ({**value, key: other} for other in mutations(value[key]))
    elif isinstance(value, list) and value:
        yield from ([*value[:-1], other] for other in mutations(value[-1]))


def test_any_wrong_type_is_refused_or_harmless(tmp_path):
    path, refused = tmp_path / "r.json", 0
    for data in mutations(json.loads(STORED.read_bytes())):
        path.write_text(json.dumps(data))
        try:
            report = load_report(path)
        except UsageError:
            refused += 1
        else:
            assert not report.ok
            assert all(show(against(report, report), format) for format in FORMATS)
    assert refused > 100


def test_an_oversized_report_is_refused(monkeypatch):
    monkeypatch.setattr(saved, "MAX_REPORT_BYTES", 1000)
    with pytest.raises(UsageError, match="above the limit"):
        load_report(STORED)


def compare(new, old, fail_on="new"):
    return against(Report((new,)), Report((old,)), fail_on)


def subjects(findings):
    return [subject for found in findings for subject in (found.subject, *found.also)]


def test_a_baseline_shows_what_moved():
    layers = [{"pattern": "head.weight", "sqnr_db": 9.0}]
    new = model(finding("b"), finding("c"), quantized_bytes=2_000_000, float_fraction=0.25, worst_layers=layers)
    report = compare(new, model(finding("a"), finding("b")), "any")
    comparison = report.models[0].baseline
    assert (subjects(comparison.new), subjects(comparison.fixed)) == (["c"], ["a"])
    assert Change("worst_sqnr_db", 21.5, 9.0) in comparison.figures
    assert report.count(Severity.ERROR) == 2
    for phrase in ("size went from 1.05 MB to 2 MB", "quantized went from 99% to 75%", "from 43.2 dB to 9.0 dB"):
        assert phrase in show(report, "text")
        assert phrase in show(report, "markdown")


def test_old_faults_pass_also_against_a_report_that_waived_them():
    first = against(failing(), failing(), "new")
    assert (first.ok, first.count(Severity.WARNING)) == (True, 1)
    assert against(failing(), first, "new").ok
    assert not against(first, passing(), "new").ok


def test_a_new_fault_folded_among_old_ones_fails():
    report = compare(model(finding("a", also=("b", "c"))), model(finding("c", also=("a",))))
    found = [(f.severity, f.subject, f.also) for f in report.models[0].findings]
    assert found == [(Severity.ERROR, "b", ()), (Severity.WARNING, "a", ("c",))]


def test_a_warning_that_became_an_error_is_new():
    assert not compare(model(finding()), model(finding(severity=Severity.WARNING))).ok


@pytest.mark.parametrize(
    ("path", "source", "same"),
    [
        ("base/int8/model.onnx", "base/fp32/model.onnx", True),
        ("other/int8/model.onnx", "fp32/model.onnx", False),
        ("int4/model.onnx", "fp32/model.onnx", False),
    ],
)
def test_only_the_same_model_inherits_old_faults(path, source, same):
    old = model(finding(), finding(path, "quantization_did_not_run"), path=path, source=source)
    assert compare(model(finding(), finding("int8/model.onnx", "quantization_did_not_run")), old).ok is same


@pytest.mark.parametrize(
    "step",
    [
        StepResult.blocked("invariants", "the model cannot be read"),
        saved_step("invariants", {"ignored_findings": {"bias_scale_mismatch": 1}}),
    ],
)
def test_what_was_not_looked_for_is_not_fixed(step):
    assert compare(replace(model(), steps=(step,)), model(finding())).models[0].baseline.fixed == ()


@pytest.mark.parametrize("rule", ["file_lfs_pointer", "file_truncated", "external_data_missing"])
def test_a_file_that_cannot_be_read_is_never_waived(rule):
    unreadable = model(finding("int8/model.onnx", rule))
    assert not compare(unreadable, unreadable).ok


def test_damage_that_stops_the_comparison_is_never_waived():
    steps = (StepResult("integrity", (finding(rule="a_rule"),)), StepResult.blocked("weights", "a shard is lost"))
    damaged = replace(model(), steps=steps)
    assert not compare(damaged, damaged).ok
    alone = replace(damaged, source=None)
    assert compare(alone, alone).status == "partial"


def test_each_of_many_models_finds_its_own_entry():
    def many(prefix):
        return Report(tuple(model(path=f"{prefix}{i}/q.onnx", source=f"{prefix}{i}/f.onnx") for i in range(500)))

    compared = against(many(""), many("/runner/base/"))
    assert [entry.baseline.model for entry in compared.models] == [f"/runner/base/{i}/q.onnx" for i in range(500)]


@pytest.mark.parametrize(
    ("digests", "ok"),
    [("aa", True), ("ab", False), (["a", None], True), ([None, None], True), ("aabb", True), ("aabc", False)],
)
def test_shards_must_have_dealt_from_one_list(tmp_path, digests, ok):
    shards = [Report((model(path=f"m{i}"),), (i % 2 + 1, 2), digest) for i, digest in enumerate(digests)]
    merged = merge([load_report(save(report, tmp_path / "r.json")) for report in shards])
    assert {found.rule for entry in merged.models for found in entry.findings} == (set() if ok else {"shards_disagree"})
    assert against(merged, merged, "new").ok is ok


def shard(index, *models):
    return Report(models, (index, 3))


def test_shards_merge_the_same_in_any_order():
    parts = [shard(1, model(path="b")), shard(2), shard(3, model(path="a"))]
    assert merge(parts) == merge([*parts[::-1], parts[0]]) == Report((model(path="a"), model(path="b")))


def test_a_missing_shard_fails_whatever_the_baseline(tmp_path):
    merged = merge([shard(2, model()), shard(2, model())])
    assert [(found.rule, found.subject, found.also) for found in merged.models[-1].findings] == [
        ("shard_missing", "shard 1/3", ("shard 3/3",))
    ]
    assert merged.summary == "2 shards missing; of the rest, 1 of 1 models passed"
    assert not against(merged, merged, "new").ok
    assert not merge([load_report(save(merged, tmp_path / "r.json"))]).ok


def test_two_results_for_one_model_keep_the_failure():
    assert not merge([failing(), passing()]).ok
    assert not merge([passing(), failing()]).ok


def test_the_report_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_REPOSITORY", raising=False)
    for index in (1, 2, 3):
        save(shard(index, model(path=f"m{index}.onnx")), Path(f"shards/{index}/report.json"))
    save(failing(), Path("bad[1].json"))

    def run(*args):
        result = CliRunner().invoke(main, ["report", *args])
        return result.exit_code, result.output

    assert run("shards", "--format", "json", "--output", "all.json") == (0, "")
    assert len(load_report(Path("all.json")).models) == 3
    assert run("shards/*/report.json", "--format", "markdown")[1].startswith("## ✅ quantvet PASS: 3 of 3")
    assert run("shards/1", "shards/3")[0] == 1
    assert run("bad[1].json") == (1, show(failing(), "text"))
    assert run("bad[1].json", "--baseline", "bad[1].json", "--fail-on", "new")[0] == 0
    for wrong in (["none.json"], ["all.json", "--fail-on", "new"], ["all.json", "--publish"]):
        code, output = run(*wrong)
        assert (code, output.count("\n")) == (2, 1)


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_report_and_nothing_else(tmp_path, monkeypatch, fault):
    def fail(_):
        raise fault

    write_atomically(tmp_path / "new" / "r.md", "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(UsageError if isinstance(fault, OSError) else KeyboardInterrupt):
        write_atomically(tmp_path / "new" / "r.md", "new")
    assert {path.name: path.read_text() for path in (tmp_path / "new").iterdir()} == {"r.md": "old"}


@posix_only
def test_a_symlink_is_replaced_and_a_pipe_written_to(tmp_path):
    (tmp_path / "other").write_text("kept")
    (tmp_path / "link").symlink_to("other")
    write_atomically(tmp_path / "link", "report")
    assert ((tmp_path / "other").read_text(), (tmp_path / "link").read_text()) == ("kept", "report")

    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(tmp_path / "pipe", "report")
        assert reader.read() == "report"
    with pytest.raises(UsageError, match="not a regular file"):
        load_report(tmp_path / "pipe")
