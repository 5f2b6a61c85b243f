"""Skips, severities, folding, and what is shared between pairs."""

import pytest

from tests.support import models
from tests.support.cli import ROOT
from validator import engine, registry, severities
from validator.cli.explain import manual
from validator.report import Severity, StepResult
from validator.rules.weights import WEIGHT_RUINED
from validator.settings import Override, Pair, Settings
from validator.system.patterns import name_pattern


def warnings(*subjects):
    return StepResult("weights", tuple(WEIGHT_RUINED.at(subject, "message") for subject in subjects))


def test_the_last_matching_override_wins_and_ignored_findings_are_counted():
    overrides = (Override("weight_ruined", None), Override("weight_ruined", Severity.ERROR, ("head.*",)))
    result = severities.settle(warnings("body.weight", "head.weight"), Settings(overrides=overrides))
    assert [(finding.subject, finding.severity) for finding in result.findings] == [("head.weight", "error")]
    assert result.facts["ignored_findings"] == {"weight_ruined": 1}


def test_strict_makes_warnings_fail():
    assert [severities.settle(warnings("w"), Settings(strict=strict)).ok for strict in (False, True)] == [True, False]


def test_folding_keeps_every_subject():
    subjects = [f"w{index}" for index in range(500)]
    findings = severities.settle(warnings(*subjects), Settings()).findings
    assert len(findings) == severities.MAX_FINDINGS_PER_RULE
    assert [name for finding in findings for name in (finding.subject, *finding.also)] == subjects


def test_a_shared_source_is_opened_once_and_a_damaged_model_stops_no_other(tmp_path, monkeypatch):
    source = models.save(models.mlp(), tmp_path / "model.onnx")
    paths = [models.save(models.dynamic(models.mlp()), tmp_path / f"model_{index}.onnx") for index in range(3)]
    paths[1].write_bytes(b"")
    opened, real = [], registry.format_of
    monkeypatch.setattr(registry, "format_of", lambda path, workspace: opened.append(path) or real(path, workspace))
    report = engine.check_pairs([Pair(path, source, Settings(workspace=tmp_path)) for path in paths])
    assert ([model.ok for model in report.models], opened) == ([True, False, True], [source, *paths])


def test_a_float_model_that_nobody_called_quantized_gets_integrity_only(tmp_path):
    path = models.save(models.mlp(), tmp_path / "model.onnx")
    unclaimed, claimed = engine.check_pairs([Pair(path, claimed=False), Pair(path)]).models
    assert [step.step for step in unclaimed.steps if not step.skipped] == ["integrity"]
    assert models.rules(claimed) == {"quantization_did_not_run"}


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("Conv_12", "Conv_*"),
        ("model.layer.3.Conv", "model.layer.*.Conv"),
        ("0/1_2", "*/*_*"),
        ("Conv1", "Conv1"),
        ("MatMul_w2", "MatMul_w2"),
    ],
)
def test_name_patterns(name, pattern):
    assert name_pattern(name) == pattern


def test_the_rules_page_is_current():
    assert (ROOT / "docs" / "rules.md").read_text(encoding="utf-8").strip() == manual().strip(), "run `make docs`"
