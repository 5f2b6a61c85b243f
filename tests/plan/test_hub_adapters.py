"""A source on the Hub that has a PEFT adapter."""

import shutil
from pathlib import Path

from tests.support.checkpoints import FIXTURES, SOURCE, write_adapter
from tests.support.cli import json_of


def rules_against(source):
    report = json_of("check", FIXTURES / "ct_w4a16", "--source", source)
    findings = [finding for step in report["models"][0]["steps"] for finding in step["findings"]]
    return report["status"], {finding["rule"] for finding in findings if finding["severity"] == "error"}


def test_an_adapter_beside_its_base_is_fetched_with_it(hub):
    write_adapter(shutil.copytree(FIXTURES / "source", Path("../tuned")), SOURCE, 0.3)
    hub.publish("org/tuned", "../tuned")
    assert rules_against("hf://org/tuned") == ("failed", {"adapter_not_merged"})


def test_the_base_that_an_adapter_names_is_not_downloaded(hub):
    write_adapter(Path("../adapter"), SOURCE, 0.3, base_model_name_or_path="org/base")
    hub.publish("org/adapter", "../adapter")
    hub.publish("org/base", FIXTURES / "source")
    assert rules_against("hf://org/adapter") == ("partial", set())

    rules_against("hf://org/base")  # which leaves it in the cache
    assert rules_against("hf://org/adapter") == ("failed", {"adapter_not_merged"})
