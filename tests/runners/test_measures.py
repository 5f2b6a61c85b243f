"""The arithmetic around the runners: divergences, roundings, passages and the baseline's gate."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from validator.report import ModelReport, Report, StepResult
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.weights import WeightsFacts
from validator.runners.divergence import NO_TOKEN, Divergence
from validator.runners.rounding import Rounding, StaticRange
from validator.saved.baseline import against
from validator.settings import Override, Settings
from validator.severities import settle
from validator.steps.outputs.passages import Prose, cut, default_text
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
    passages = cut(Prose(default_text(), False, 100, 50), lambda text: tuple(text.encode()), multiple)
    assert all(len(tokens) <= 100 and len(tokens) % multiple == 0 for tokens in passages.tokens)
    joined = "".join("".join(passage.text for passage in passages.items).split())
    assert "".join(default_text().split()).startswith(joined)
    assert sum(map(len, passages.tokens)) > 0.9 * len(default_text().encode())
    assert not passages.is_cut_short


def test_a_long_text_is_cut_short():
    passages = cut(Prose("word " * 10**6, True, 64, 3), lambda text: tuple(map(len, text.split())))
    assert (len(passages.items), passages.is_cut_short) == (3, True)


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
