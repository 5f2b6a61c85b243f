"""An edit that the real runtime shows to do harm fails the check. This is a sample; benchmarks/sweep.py has all."""

from itertools import islice
from operator import itemgetter

import numpy as np
import pytest
from onnx import helper

from tests.support.sweep import SUBJECTS, Edit
from tests.support.tools import needs_llama, needs_torch

NEEDS = {"gguf": needs_llama, "conversion": needs_llama, "safetensors": needs_torch}


@pytest.mark.parametrize("route", [pytest.param(route, marks=NEEDS.get(route, ())) for route in SUBJECTS])
def test_one_edit_of_each_kind(tmp_path, route):
    subject = next(iter(SUBJECTS[route].values()))(tmp_path)
    is_whole = route not in ("export", "conversion")  # their checkpoints have no graph, or no tokenizer
    assert subject.status(subject.write(subject.tensors)) == ("success" if is_whole else "partial")
    edits = subject.edits()
    shuffled = [edits[index] for index in np.random.default_rng(0).permutation(len(edits))]
    kinds = {edit.kind for edit in edits}
    harmful = {}
    for kind in sorted(kinds):  # the first of a few that does harm
        trials = ((edit, subject.trial(edit)) for edit in [edit for edit in shuffled if edit.kind == kind][:4])
        harmful.update(islice(filter(itemgetter(1), trials), 1))
    assert len(harmful) > len(kinds) / 2
    # A checkpoint cannot tell a scalar between two products of activations from a part of the architecture.
    inside_attention = [edit for edit in harmful if route == "export" and "/attention/self/MatMul" in edit.name]
    assert harmful == dict.fromkeys(harmful, "failed") | dict.fromkeys(inside_attention, "partial")


@pytest.mark.parametrize(
    "edit",
    [
        Edit("dropped", "onnx::MatMul_258_scale"),
        Edit("dropped", "classifier.weight_Transposed_scale"),
        Edit("exchanged", "onnx::MatMul_288_scale", "onnx::MatMul_289_scale"),  # 8% apart, with a GELU between them
    ],
)
def test_a_checkpoint_shows_what_scale_an_integer_product_needs(tmp_path, edit):
    subject = SUBJECTS["export"]["BERT, dynamic"](tmp_path)
    subject.harmless_db = 60  # the exchange leaves about 40 dB, more or less by the processor's integer kernels
    assert subject.trial(edit) == "failed"


def test_a_scale_that_is_applied_later_is_not_missing(tmp_path):
    subject = SUBJECTS["export"]["BERT, dynamic"](tmp_path)
    scale = "onnx::MatMul_258_scale"
    sound = subject.sound_outputs
    nodes = subject.model.graph.node
    product = next(node for node in nodes if scale in node.input)
    at, mul = next((at, node) for at, node in enumerate(nodes) if product.output[0] in node.input)
    product.op_type = "Identity"
    product.input.remove(scale)
    nodes.insert(at + 1, helper.make_node("Mul", ["half_scaled", scale], [mul.output[0]]))
    mul.output[0] = "half_scaled"
    path = subject.write(subject.tensors)
    assert subject.run(path) == pytest.approx(sound, abs=1e-3)
    assert subject.status(path) == "partial"


def test_a_shift_of_the_scores_is_not_hidden_by_softmax(tmp_path):
    assert (
        SUBJECTS["onnx"]["transformer, static"](tmp_path).trial(Edit("added", "/scores/MatMul_out.bias")) == "partial"
    )
