"""An edit that the real runtime shows to do harm fails the check. This is a sample; benchmarks/sweep.py has all."""

import numpy as np
import pytest

from tests.support.sweep import SUBJECTS
from tests.support.tools import needs_llama, needs_torch

NEEDS = {"gguf": needs_llama, "conversion": needs_llama, "safetensors": needs_torch}


@pytest.mark.parametrize("route", [pytest.param(route, marks=NEEDS.get(route, ())) for route in SUBJECTS])
def test_one_edit_of_each_kind(tmp_path, route):
    subject = next(iter(SUBJECTS[route].values()))(tmp_path)
    assert subject.status(subject.write(subject.tensors)) == ("partial" if route == "export" else "success")
    edits = subject.edits()
    shuffled = [edits[index] for index in np.random.default_rng(0).permutation(len(edits))]
    statuses = {edit: subject.trial(edit) for edit in {edit.kind: edit for edit in shuffled}.values()}
    harmful = {edit: status for edit, status in statuses.items() if status}
    assert len(harmful) > len(statuses) / 2
    assert harmful == dict.fromkeys(harmful, "failed")
