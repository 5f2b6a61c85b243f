"""Constant weights and contradicted names, whatever the format."""

import numpy as np
import pytest

from validator.steps.contents import FIRST_READ, Matrix, Storage, constant_weights, is_constant, name_contradicted

LEARNED = np.random.default_rng(0).standard_normal((32, 32))
ZERO = np.zeros((32, 32))


def matrix(name, values, **more):
    return Matrix(name, values.shape, lambda start, stop: values.reshape(-1)[start:stop], **more)


def severities(*weights):
    return [(finding.rule, finding.severity) for finding in constant_weights(weights)]


def test_constant_matrices_are_an_error_once_they_hold_most_values():
    assert severities(matrix("a", ZERO), matrix("b", ZERO + 8), matrix("c", LEARNED)) == [("weights_constant", "error")]
    assert severities(matrix("a", ZERO), matrix("c", LEARNED)) == [("weights_constant", "warning")]


def test_pruned_matrices_zero_biases_and_fresh_adapters_are_sound():
    pruned = ZERO.copy()
    pruned[-1, -1] = 1
    assert not severities(
        matrix("pruned", pruned),
        matrix("bias", np.zeros((1, 1024))),
        matrix("tiny", np.zeros((7, 9))),
        matrix("q_proj.lora_B.weight", ZERO),
        matrix("blur", ZERO + 1, may_be_constant=True),
    )
    assert severities(matrix("least", np.zeros((8, 8))))


def test_a_learned_matrix_costs_one_small_read():
    reads = []

    def read(start, stop):
        reads.append((start, stop))
        return np.arange(start, stop)

    assert not is_constant(read, 10**12)
    assert reads == [(0, FIRST_READ)]


INT8, INT4, FP8, FP16 = Storage(8, False), Storage(4, False), Storage(8, True), Storage(16, True)


@pytest.mark.parametrize(
    ("name", "sound", "contradicted"),
    [
        ("model_q4", INT4, INT8),
        ("model_q4f16", INT4, FP16),
        ("model_bnb4", Storage(4, True), INT8),
        ("Model-INT8", INT8, FP8),
        ("model_quint8_avx2", INT8, INT4),
        ("model_fp16", FP16, INT8),
        ("phi-int4-fp16", INT4, FP16),
        ("llama-FP8-dynamic", FP8, INT8),
        ("llama-W4A16", INT4, INT8),
        ("resnet_a16w8", INT8, Storage(16, False)),
        ("llama.Q4_K_M", INT4, INT8),
        ("llama-4bit", INT4, INT8),
    ],
)
def test_a_name_must_fit_some_weight(name, sound, contradicted):
    assert not list(name_contradicted("m", name, {sound, contradicted}, "mixed"))
    (finding,) = name_contradicted("m", name, {contradicted}, "something else")
    assert finding.rule == "name_contradicts_contents"


@pytest.mark.parametrize("name", ["model", "model_quantized", "seq4seq", "point8", "qwen3-4b", "model_O4", "w2v2"])
def test_other_names_claim_nothing(name):
    assert not list(name_contradicted("m", name, {Storage(3, False)}, "INT3"))
