"""A damaged header, index or config gives a report, and never a traceback or a large allocation."""

import json
import random
import tracemalloc

import pytest

from tests.support.checkpoint_mutations import check_mutant
from tests.support.checkpoints import Checked, copy_fixture, edit_declaration
from validator.system.documents import MAX_JSON_VALUES

MUTANTS = 40


@pytest.mark.parametrize("seed", range(4))
def test_mutants_give_reports(tmp_path, seed):
    pick = random.Random(seed).randrange
    statuses = {check_mutant(tmp_path / "model", pick).status for _ in range(MUTANTS)}
    assert "failed" in statuses


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_json_that_would_fill_the_memory_is_refused_unparsed(tmp_path, name):
    model = copy_fixture("gptq", tmp_path)
    text = b'{"a":[' + b"[]," * MAX_JSON_VALUES + b"[]]}"
    (model / name).write_bytes(text if name == "config.json" else len(text).to_bytes(8, "little") + text)
    tracemalloc.start()
    checked = Checked(model)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert checked.errors == {"limit_exceeded"}
    assert peak < 5 * len(text)


def test_an_expression_that_backtracks_without_end_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("validator.system.patterns.REGEX_SECONDS", 0.01)
    model = copy_fixture("ct_w4a16", tmp_path)
    with edit_declaration(model) as declaration:
        declaration["ignore"].append(r"re:(.|.|.)*\1\d\d$")
    assert Checked(model).errors == {"quantization_config_invalid"}


def test_a_huge_shape_allocates_nothing(tmp_path):
    model = copy_fixture("ct_w4a16", tmp_path)
    header = json.dumps({"w.weight_packed": {"dtype": "I32", "shape": [2**60, 0], "data_offsets": [0, 0]}}).encode()
    (model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "packing_invalid" in Checked(model).errors
