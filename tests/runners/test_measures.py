"""The arithmetic around the runners: divergences, roundings, passages and the baseline's gate."""

import math
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from validator.report import ModelReport, Report, StepResult
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.weights import WeightsFacts
from validator.runners.divergence import NO_TOKEN, Divergence
from validator.runners.rounding import Rounding, StaticRange
from validator.saved.baseline import against
from validator.settings import Override, RunSettings, Settings
from validator.severities import settle
from validator.steps.outputs.language import evidence_on
from validator.steps.outputs.passages import Prose, cut, default_text, prose_for
from validator.tensors import dtypes
from validator.tensors.encoded import Grid


def test_the_figures_of_two_known_distributions():
    divergence = Divergence()
    with np.errstate(all="ignore"):
        reference = np.log([[0.5, 0.25, 0.25, 0], [0.1, 0.2, 0.3, 0.4]])
        other = np.log([[0.25, 0.5, 0.25, 0], [0.1, 0.2, 0.3, 0.4]]) + 7
        divergence.add(reference, other, np.array([0, NO_TOKEN]))
    first = 0.25 * math.log(2)
    assert (divergence.mean, divergence.standard_error) == pytest.approx((first / 2, first / 2))
    assert (divergence.top1, divergence.perplexity_ratio) == pytest.approx((0.5, 2))


def test_a_static_float8_range_rounds_as_a_cast_does_and_saturates():
    values = np.random.default_rng(0).normal(0, 20, (4, 64)).astype(np.float32)
    rounding = Rounding(Grid(dtypes.FLOAT8E4M3FN), StaticRange("scale", np.array(1 / 16, np.float32)))
    usage = rounding.new_usage()
    expected = np.clip(values * 16, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / 16
    np.testing.assert_array_equal(rounding.apply(values, usage), expected)
    assert usage.clipped == np.count_nonzero(np.abs(values) > 28)


def test_each_group_gets_its_own_scale():
    values = np.array([[6, 2.9, 0, 0, 600, 290]], np.float32)
    rounded = Rounding(Grid(dtypes.FLOAT4E2M1), group=2).apply(values)
    np.testing.assert_array_equal(rounded, [[6, 3, 0, 0, 600, 300]])


@pytest.mark.parametrize("multiple", [1, 4])
def test_passages_fit_the_context_and_lose_no_text_between_them(multiple):
    passages = cut(Prose((default_text(),), False, 100, 50), lambda text: tuple(text.encode()), multiple)
    assert all(len(tokens) <= 100 and len(tokens) % multiple == 0 for tokens in passages.tokens)
    joined = "".join("".join(passage.text for passage in passages.items).split())
    assert "".join(default_text().split()).startswith(joined)
    assert sum(map(len, passages.tokens)) > 0.9 * len(default_text().encode())
    assert not passages.is_cut_short


def test_a_long_text_is_cut_short():
    passages = cut(Prose(("word " * 10**6,), True, 64, 3), lambda text: tuple(map(len, text.split())))
    assert (len(passages.items), passages.is_cut_short) == (3, True)


def packed(samples, passages=8, multiple=1):
    """Each character is a token, and a passage has room for 200."""
    return cut(Prose(tuple(samples), True, 200, passages), lambda text: tuple(text.encode()), multiple)


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([80, 80, 80, 80, 80], ["ab", "cd", "e"]),
        ([150, 150], ["a", "b"]),
        ([5, 5], ["ab"]),
        ([300, 60], ["a", "ab"]),
        ([10, 300], ["ab", "b"]),  # the first alone is too short for a passage
    ],
)
@pytest.mark.parametrize("multiple", [1, 4])
def test_a_passage_ends_where_a_sample_does(lengths, expected, multiple):
    passages = packed([letter * length for letter, length in zip("abcde", lengths, strict=False)], multiple=multiple)
    assert ["".join(line[0] for line in each.text.split("\n")) for each in passages.items] == expected
    assert (passages.sample_count, passages.is_cut_short) == (len(lengths), False)
    assert all(len(tokens) % multiple == 0 for tokens in passages.tokens)


@pytest.mark.parametrize(("samples", "count"), [(["a" * 80] * 9, 4), (["a" * 180, "b" * 30], 1)])
def test_the_report_says_how_many_samples_were_run(samples, count):
    trial = SimpleNamespace(job=SimpleNamespace(settings=Settings()), caveats=[])
    evidence = evidence_on(trial, Prose(tuple(samples), True, 200, 2), packed(samples, passages=2))
    assert evidence.sample_count == count
    assert trial.caveats == [f"only the first {count} of {len(samples)} samples were run"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"One.\nTwo?"),
        ("a.txt", "One. \r\n\r\n  \r\nTwo?\t\r\n".encode("utf-16")),
        ("a.jsonl", b'{"text": "One."}\n""\n"Two?"\n'),
    ],
)
def test_a_language_model_gets_one_sample_a_line(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    settings = Settings(workspace=tmp_path, run=RunSettings(inputs=tmp_path / name))
    assert prose_for(settings, None).samples == ("One.", "Two?")


def measured(kl, size=1000, digest="same"):
    outputs = OutputsFacts(kl_divergence=kl, kl_standard_error=kl / 20, tokens_digest=digest)
    steps = (StepResult("weights", facts=WeightsFacts(quantized_bytes=size)), StepResult("outputs", facts=outputs))
    return ModelReport("model.gguf", "source", steps)


@pytest.mark.parametrize(
    ("model", "severity"),
    [
        (measured(0.08), "error"),
        (measured(0.08, size=800), "warning"),
        (measured(0.055), None),
        (measured(0.01), None),
        (measured(0.08, digest="other"), None),
    ],
)
def test_a_rise_over_the_baseline(model, severity):
    report = against(Report((model,)), Report((measured(0.05),)), "new")
    found = [(finding.rule, finding.severity.value) for finding in report.models[0].baseline.new]
    assert found == ([("kl_regressed", severity)] if severity else [])
    assert report.ok == (severity != "error")


def test_a_rise_obeys_the_severities_and_is_not_carried_to_another_baseline():
    worse, baseline = Report((measured(0.08),)), Report((measured(0.05),))
    turned_off = partial(settle, settings=Settings(overrides=(Override("kl_regressed", None),)))
    assert against(worse, baseline, settle=[turned_off]).ok
    assert against(against(worse, baseline), worse).ok
