import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import cmarkgfm
import jsonschema
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.reports import everything, failing, finding, model, passing, quoting, show
from validator.render import FORMATS, units
from validator.render.escape import prose
from validator.render.markdown.comment import comment
from validator.render.markdown.full import markdown
from validator.render.view.report import view_of
from validator.report import ModelReport, Report, StepName, StepResult, facts
from validator.report.facts.by_step import read_facts
from validator.saved.baseline import against

FIXTURES = Path(__file__).parents[1] / "fixtures" / "reports"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.mark.parametrize(("format", "name"), [("markdown", "failure.md"), ("text", "failure.txt")])
def test_snapshot(format, name):
    text = show(everything(), format)
    if os.environ.get("UPDATE_SNAPSHOTS"):
        (FIXTURES / name).write_text(text, "utf-8")
    assert text == (FIXTURES / name).read_text("utf-8")


def test_json_has_the_contracts_shape():
    data = json.loads(show(failing(), "json"))
    assert list(data) == ["schema", "ok", "status", "summary", "evidence", "next_actions", "models"]
    assert (data["schema"], data["ok"], data["status"], data["summary"]) == (1, False, "failed", "1 of 1 models failed")
    assert "conv1.bias" in data["evidence"][0]
    assert data["next_actions"] == ["Quantize `again`."]
    _, _, md5, invariants, _ = data["models"][0]["steps"]
    reason = "no exclude rules were given"
    assert md5 == {"step": "md5", "status": "skipped", "ok": None, "reason": reason, "findings": [], "facts": {}}
    assert list(invariants["findings"][0]) == ["rule", "severity", "subject", "message", "hint"]


def test_json_is_strict_whatever_the_facts():
    report = Report((model(odd=(float("nan"), np.float32("inf"), np.int64(3), np.array([0.5]), {1: -np.inf})),))
    data = json.loads(show(report, "json"), parse_constant=pytest.fail)
    assert data["models"][0]["steps"][-1]["facts"]["odd"] == [None, None, 3, [0.5], {"1": None}]


@pytest.mark.parametrize("format", FORMATS)
def test_undone_work_shows_in_every_format(format):
    report = Report((ModelReport("m.onnx", None, (StepResult.blocked("outputs", "onnxruntime is not installed"),)),))
    text = show(report, format)
    assert "onnxruntime is not installed" in text
    assert format == "sarif" or "partl" in text.lower() or "partial" in text


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_many_findings_of_a_rule_fold_into_one_line(format):
    report = Report((model(*(finding(f"b{i}") for i in range(19)), finding("z", also=("y",) * 81)),))
    top = show(report, format).partition("####")[0]
    assert top.count("bias_scale_mismatch") == 1
    assert "and 100 more" in top


def test_colour_and_width_change_only_the_layout():
    plain, fancy = show(everything(), "text", width=500), show(everything(), "text", colour=True, width=60)
    assert "\x1b" not in plain
    assert "\x1b[1;31mFAILED" in fancy
    assert re.sub(r"\x1b\[[\d;]*m", "", fancy).split() == plain.split()
    assert len(fancy.splitlines()) > len(plain.splitlines())


def test_rendering_imports_nothing_heavy():
    code = (
        "import sys, tests.support.reports as r; "
        "[r.show(r.everything(), f) for f in ('text', 'json')]; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True).split()
    assert not {"rich", "github", "onnx", "jinja2"} & set(modules)


def test_shares_never_round_to_all_or_none():
    assert [units.percent(share) for share in (0, 1e-9, 0.5, 0.99999, 1)] == ["0%", "0.1%", "50%", "99.9%", "100%"]


@pytest.mark.parametrize("limit", [1_000_000, 65_000, 5_000, 1_000, 250])
@pytest.mark.parametrize("write", [markdown, comment])
def test_markdown_drops_detail_but_not_the_verdict(write, limit):
    models = [model(path=f"модель/{i}.onnx") for i in range(400)] + [model(finding(), path="last.onnx")]
    text = write(view_of(Report(tuple(models))), limit)
    assert len(text.encode()) <= limit
    assert text.startswith("## ❌ quantvet FAIL: 1 of 401 models failed")
    assert text.count("<details>") == text.count("</details>")
    assert ("was left out" in text) == (text != write(view_of(Report(tuple(models))), None))
    if limit >= 1_000:
        assert "last.onnx" in text
        assert "Quantize `again`." in text


class Page(HTMLParser):
    """What GitHub would show: the elements, and the text in which it looks for mentions and references."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.live, self._in_code = [], "", 0
        self.feed(cmarkgfm.github_flavored_markdown_to_html(text, cmarkgfm.Options.CMARK_OPT_UNSAFE))

    def handle_starttag(self, tag, attrs):
        self._in_code += tag == "code"
        if tag != "code":
            self.tags.append(tag)

    def handle_endtag(self, tag):
        self._in_code -= tag == "code"

    def handle_data(self, data):
        self.live += " " if self._in_code else data

    def handle_comment(self, data):
        self.tags.append("comment")


TRICKS = [
    *"=+-`|\\*_~$<>&#@:!()[]\n\r\t '\".",
    *("```", "\n```\n", "\\|", "1. ", "- ", "> ", "===", "<!--", "-->", "</details>", "</code>", "<img src=x>", "&lt;"),
    *("@someone", "#12", "GH-12", "abcdef12", ":tada:", "[a](b)", "http://example.com", "www.example.com", "a@b.co"),
    *("\x1b[2J", "\x9b", "\u202e", "\u2028", "\u200b", "\ud800", "\0", "::error::", "##[error]", "word"),
]


def assert_inert(name):
    for copies in (1, 2):
        report = quoting(name, copies)
        page = Page(show(report, "markdown"))  # it starts with the comment
        assert page.tags == Page(show(quoting("word", copies), "markdown")).tags
        assert not re.search(r"[@#$<*]|GH-\d|\b[0-9a-f]{7,}\b|:\w+:|www\.", page.live)
        texts = [show(report, format) for format in FORMATS] + [show(report, "text", width=50)]
        for line in (line for text in texts for line in text.split("\n")):
            assert line.isprintable()
            assert not line.lstrip().startswith("::")
            assert "##[" not in line


@SEEDED
@given(st.lists(st.sampled_from(TRICKS), min_size=1, max_size=8).map("".join).filter(lambda name: name.strip()))
@example("x" * 27 + " ::error::wrapped to the start of a line")
@example(" ".join(TRICKS))
def test_names_stay_text(name):
    assert_inert(name)


def test_each_trick_alone_stays_text():
    for trick in filter(str.strip, TRICKS):
        assert_inert(trick)


def test_ordinary_names_stay_readable():
    report = Report((model(finding("onnx::MatMul_12|größe")),))
    assert "onnx::MatMul_12|größe" in show(report, "text")
    assert "`onnx::MatMul_12|größe`" in show(report, "markdown")
    assert prose("at [1, 0]: found (x[2, 3]), 12.5% of `a b`.") == "at `[1, 0]`: found (`x[2, 3]`), 12.5% of `a b`."


SOURCE = "".join(path.read_text("utf-8") for path in Path(facts.__file__).parent.glob("*.py"))
KEYS = sorted(set(re.findall(r"(?m)^    ([a-z_0-9]+): ", SOURCE)))
ODD = [None, True, -1, 0.5, 10**400, 1e308, float("inf"), float("nan"), "", "text"]


@pytest.mark.parametrize("value", ODD, ids=lambda value: str(value)[:6])
def test_facts_of_any_type_render(value):
    flat = dict.fromkeys(KEYS, value)
    for inner in (value, [value], flat, [flat], dict.fromkeys(KEYS[:3], flat), [dict.fromkeys(KEYS, flat)]):
        saved = dict.fromkeys(KEYS, inner)
        steps = tuple(StepResult(name, facts=read_facts(name, saved)) for name in (*StepName, "unknown"))
        assert all(repr(dict(step.facts)[key]) == repr(inner) for step in steps for key in ("scheme", "sqnr_db"))
        entry = ModelReport("m", "source", steps)
        report = Report((entry, replace(entry, quantized="n")))
        for format in {*FORMATS} - {"json", "sarif"}:
            assert "2 of 2 models passed" in show(against(report, report), format)


def test_sarif_follows_its_schema():
    validator = jsonschema.Draft4Validator(json.loads((FIXTURES / "sarif-2.1.0.schema.json").read_bytes()))
    for report in (Report(()), passing(), everything(), quoting("[a](b) {0} \ud800", 2)):
        validator.validate(json.loads(show(report, "sarif")))


def test_sarif_has_what_code_scanning_needs():
    paths = ("a b/é.onnx", "/abs/m.onnx", "C:/m.onnx")
    found = finding("[a](b)", "file_empty")
    run = json.loads(show(Report(tuple(model(found, found, path=path) for path in paths)), "sarif"))["runs"][0]
    assert "export or download" in run["tool"]["driver"]["rules"][0]["help"]["text"].lower()
    places = [result["locations"][0]["physicalLocation"] for result in run["results"]]
    uris = [place["artifactLocation"]["uri"] for place in places[::2]]
    assert uris == ["a%20b/%C3%A9.onnx", "file:///abs/m.onnx", "file:///C:/m.onnx"]
    assert "region" not in places[0]  # with one, upload-sarif hashes the whole model
    assert len({result["partialFingerprints"]["primaryLocationLineHash"] for result in run["results"]}) == 6
    assert run["results"][0]["message"]["text"].startswith(r"\[a\](b)")
