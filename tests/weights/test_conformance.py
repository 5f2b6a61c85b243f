"""The same source, scales and codes get the same verdict as ONNX, GGUF and safetensors."""

import numpy as np
import pytest

from tests.support import models
from tests.support.same_codes import LAYERS, WIDTH, WRITERS, judge, quantize, source_weights

BITS = pytest.mark.parametrize("bits", [4, 8])


def nearest(steps):
    return np.rint(steps)


def adaround(steps):
    """Either neighbour."""
    return np.rint(steps + np.random.default_rng(0).uniform(-0.45, 0.45, steps.shape))


def gptq(steps):
    """Round one input at a time, and let the later ones make up for its error on correlated samples."""
    rng = np.random.default_rng(0)
    samples = rng.standard_normal((512, WIDTH)) @ (np.eye(WIDTH) + 0.08 * rng.standard_normal((WIDTH, WIDTH)))
    hessian = samples.T @ samples
    hessian += 0.01 * np.diag(hessian).mean() * np.eye(WIDTH)
    upper = np.linalg.cholesky(np.linalg.inv(hessian)).T
    steps = steps.astype(np.float64)
    for column in range(WIDTH):
        error = steps[:, column] - np.rint(steps[:, column])
        steps[:, column:] -= np.outer(error / upper[column, column], upper[column, column:])
    return np.rint(steps)


def gptq_with_dead_inputs(steps):
    codes = gptq(steps)
    codes[:, [5, 70]] = 0
    return codes


def zeroed_block(layers):
    layers["up"].codes[3, 32:64] = 0


def code_off_by_one(layers):
    codes = layers["up"].codes
    codes[3, 40] += 1 if codes[3, 40] < 0 else -1


def transposed_codes(layers):
    layers["up"].codes[:] = layers["up"].codes.T.copy()


def other_layer(layers):
    layers["up"] = layers["gate"]


def doubled_scales(layers):
    layers["up"].scales[:] *= 2


def reversed_scales(layers):
    layers["up"].scales[:] = layers["up"].scales[::-1].copy()


def nan_scale(layers):
    layers["up"].scales[3, 1] = np.nan


def infinite_scale(layers):
    layers["up"].scales[3, 1] = np.inf


def quantized(bits, choose_codes=nearest, drift=0.0):
    """`drift` moves the weights away from the source first, by this share of their size."""
    moved = source_weights(seed=9)
    weights = {name: weight + np.float32(drift) * moved[name] for name, weight in source_weights().items()}
    return {name: quantize(weight, bits, choose_codes) for name, weight in weights.items()}


def verdicts(folder, layers, *, signed=False):
    """For each format, the ledger's classes of the three layers, and the rules raised."""
    found = {}
    for format_name, step in judge(folder, layers, signed=signed).items():
        classes = [row["verdict"] for name in LAYERS for row in step.facts["tensors"] if name in row["name"]]
        found[format_name] = (classes, models.rules(step))
    return found


SOUND = (["quantized"] * 3, set())
UNVERIFIED = (["unverified"] * 3, {"weight_unexplained", "weights_unverified"})
ALL_WRONG = (["wrong"] * 3, {"weight_mismatch"})
UP_IS_WRONG = (["quantized", "wrong", "quantized"], {"weight_mismatch"})


def everywhere(verdict):
    return dict.fromkeys(WRITERS, verdict)


@BITS
@pytest.mark.parametrize(
    ("choose_codes", "signed"), [(nearest, True), (nearest, False), (adaround, False), (gptq, False)]
)
def test_sound_codes_pass(tmp_path, bits, choose_codes, signed):
    assert verdicts(tmp_path, quantized(bits, choose_codes), signed=signed) == everywhere(SOUND)


@pytest.mark.parametrize(("bits", "verdict"), [(4, SOUND), (8, UNVERIFIED)])
def test_the_dead_inputs_of_gptq_are_no_error(tmp_path, bits, verdict):
    assert verdicts(tmp_path, quantized(bits, gptq_with_dead_inputs)) == everywhere(verdict)


@pytest.mark.parametrize(
    ("bits", "choose_codes", "signed"),
    [(8, nearest, True), (4, nearest, False), (8, adaround, False), (4, gptq, False)],
)
@pytest.mark.parametrize(
    "damage", [zeroed_block, transposed_codes, other_layer, doubled_scales, reversed_scales, nan_scale, infinite_scale]
)
def test_damage_fails_in_that_layer_alone(tmp_path, bits, choose_codes, signed, damage):
    layers = quantized(bits, choose_codes)
    damage(layers)
    assert verdicts(tmp_path, layers, signed=signed) == everywhere(UP_IS_WRONG)


@pytest.mark.parametrize(("choose_codes", "verdict"), [(nearest, UP_IS_WRONG), (gptq, SOUND)])
def test_one_code_off_by_one_shows_only_among_nearest_codes(tmp_path, choose_codes, verdict):
    layers = quantized(4, choose_codes)
    code_off_by_one(layers)
    assert verdicts(tmp_path, layers) == everywhere(verdict)


@pytest.mark.parametrize(
    ("bits", "drift", "signed", "verdict"),
    [(8, 0.02, False, ALL_WRONG), (4, 0.12, True, ALL_WRONG), (4, 0.02, True, UNVERIFIED)],
)
def test_another_checkpoint_does_not_pass(tmp_path, bits, drift, signed, verdict):
    assert verdicts(tmp_path, quantized(bits, drift=drift), signed=signed) == everywhere(verdict)


def test_neighbouring_codes_break_a_promise_to_round_to_nearest(tmp_path):
    """ONNX cannot make that promise, since tools that tune keep onnxruntime's marks."""
    found = verdicts(tmp_path, quantized(4, adaround), signed=True)
    assert found == {"onnx": SOUND, "gguf": UNVERIFIED, "safetensors": UNVERIFIED}


class TestGgufIsStricterWhereItsEncodersAreKnown:
    def test_far_codes_in_a_file_that_llama_quantize_signed(self, tmp_path):
        found = verdicts(tmp_path, quantized(4, gptq), signed=True)
        assert found == {"onnx": SOUND, "gguf": ALL_WRONG, "safetensors": UNVERIFIED}

    def test_one_tuned_tensor_among_nearest_ones(self, tmp_path):
        layers = quantized(4) | {"up": quantized(4, gptq)["up"]}
        assert verdicts(tmp_path, layers) == everywhere(SOUND) | {"gguf": UP_IS_WRONG}

    def test_a_drift_that_looks_like_rounding_twice(self, tmp_path):
        assert verdicts(tmp_path, quantized(4, drift=0.12)) == everywhere(SOUND) | {"gguf": ALL_WRONG}
