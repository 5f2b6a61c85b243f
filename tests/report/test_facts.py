import json
from dataclasses import fields, replace

import pytest

from validator.report import StepName
from validator.report.facts.by_step import FACTS_BY_STEP, read_facts
from validator.report.facts.integrity import IntegrityFacts
from validator.report.facts.record import Facts
from validator.report.facts.weights import ClassTotal, WeightsFacts, WorstLayer


def test_facts_read_as_their_json_object():
    facts = WeightsFacts(classes={"wrong": ClassTotal(count=1)}, worst_layers=(WorstLayer(pattern="p"),))
    assert facts["classes"] == {"wrong": {"count": 1, "bytes": 0}}
    assert facts["worst_layers"] == [{"pattern": "p", "count": 1, "worst": "", "sqnr_db": None, "max_steps": None}]
    assert (facts["bits_per_weight"], facts.get("blocks", "absent")) == (None, "absent")
    assert read_facts("weights", json.loads(json.dumps(dict(facts)))) == facts


def test_a_key_of_one_format_is_null_only_in_that_format():
    assert dict(IntegrityFacts(ir_version=10))["opset"] is None
    assert "opset" not in IntegrityFacts(gguf_version=3)


@pytest.mark.parametrize(
    "saved",
    [
        {"of_a_later_version": {"a": [1]}},
        {"verified_fraction": "all", "source_bytes": True, "exactly_rounded": 1.5, "classes": []},
        {"blocks": None, "quantized_bytes": 10**200},
        {"worst_layers": [{"pattern": 7, "new": 1}, {}]},
        {"worst_layers": [{}, "no row"]},
    ],
    ids=["unknown", "ill-typed", "null and huge", "inside a row", "among rows"],
)
def test_what_does_not_fit_is_kept_but_not_trusted(saved):
    facts = read_facts("weights", saved)
    assert dict(facts) == saved
    assert (facts.verified_fraction, facts.source_bytes, facts.quantized_bytes, facts.classes) == (None, 0, 0, {})
    assert all(layer.pattern == "" for layer in facts.worst_layers)
    assert replace(facts, verified_fraction=0.5)["verified_fraction"] == 0.5


@pytest.mark.parametrize("step", StepName)
def test_each_step_has_facts_that_can_be_read_back(step):
    blank = FACTS_BY_STEP[step]()
    assert type(blank).from_plain(dict(blank)) == blank
    assert not {field.name for field in fields(blank)} & {"get", "items", "keys", "values"}


@pytest.mark.parametrize(
    ("facts", "has_a_key"),
    [
        (Facts(), False),
        (Facts(ignored_findings={}), True),
        (WeightsFacts(), True),
        (WeightsFacts.from_plain({}), False),
        (Facts.from_plain({"unknown": None}), True),
    ],
)
def test_facts_are_true_if_they_have_a_key(facts, has_a_key):
    assert (bool(facts), len(facts) > 0) == (has_a_key, has_a_key)


def test_records_of_one_class_with_the_same_values_are_equal():
    total = ClassTotal(count=1, bytes=4)
    assert len({total, ClassTotal(count=1, bytes=4), ClassTotal(count=1, bytes=8)}) == 2
    assert total != {"count": 1, "bytes": 4}
    assert repr(total) == "ClassTotal(count=1, bytes=4)"
