"""The same source, scales and codes get the same verdict on all five routes."""

import numpy as np
import pytest

from tests.support import checkpoints, models
from tests.support.same_codes import (
    LAYERS,
    ROUTES,
    WIDTH,
    classes,
    judge,
    quantize,
    rounded,
    source,
    source_vectors,
    source_weights,
    write,
)

BITS = pytest.mark.parametrize("bits", [4, 8])
# A GGUF file is signed by naming an importance matrix, which these codes do not show.
SIGNATURE = {"gguf_imatrix_unused"}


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
    """For each route, the ledger's classes of the three matrices, and the rules raised."""
    steps = {route: judge(folder, route, layers | source_vectors(), signed=signed) for route in ROUTES}
    return {
        route: ([classes(step)[name] for name in LAYERS], models.rules(step) - SIGNATURE)
        for route, step in steps.items()
    }


SOUND = (["quantized"] * 3, set())
UNVERIFIED = (["unverified"] * 3, {"weight_unexplained", "weights_unverified"})
ALL_WRONG = (["wrong"] * 3, {"weight_mismatch"})
UP_IS_WRONG = (["quantized", "wrong", "quantized"], {"weight_mismatch"})


def everywhere(verdict):
    return dict.fromkeys(ROUTES, verdict)


def by_format(onnx, gguf, safetensors):
    return {"onnx": onnx, "export": onnx, "gguf": gguf, "conversion": gguf, "safetensors": safetensors}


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


@pytest.mark.parametrize("factor", [-1, 3])
@pytest.mark.parametrize("channel", [np.s_[:, 40], np.s_[40]], ids=["input", "output"])
@pytest.mark.parametrize("route", ROUTES)
def test_tuning_does_not_hide_a_channel_that_was_multiplied(tmp_path, route, channel, factor):
    weight = source_weights()["up"].copy()
    weight[channel] *= factor
    layers = quantized(4, gptq) | {"up": quantize(weight, 4, gptq)}
    assert classes(judge(tmp_path, route, layers | source_vectors()))["up"] in {"wrong", "unverified"}


@pytest.mark.parametrize(
    ("bits", "drift", "signed", "verdict"),
    [(8, 0.02, False, ALL_WRONG), (4, 0.12, True, ALL_WRONG), (4, 0.02, True, UNVERIFIED)],
)
def test_another_checkpoint_does_not_pass(tmp_path, bits, drift, signed, verdict):
    assert verdicts(tmp_path, quantized(bits, drift=drift), signed=signed) == everywhere(verdict)


def test_neighbouring_codes_break_a_promise_to_round_to_nearest(tmp_path):
    """ONNX cannot make that promise, since tools that tune keep onnxruntime's marks."""
    found = verdicts(tmp_path, quantized(4, adaround), signed=True)
    assert found == by_format(SOUND, UNVERIFIED, UNVERIFIED)


class TestGgufIsStricterWhereItsEncodersAreKnown:
    def test_far_codes_in_a_file_that_llama_quantize_signed(self, tmp_path):
        found = verdicts(tmp_path, quantized(4, gptq), signed=True)
        assert found == by_format(SOUND, ALL_WRONG, UNVERIFIED)

    def test_one_tuned_tensor_among_nearest_ones(self, tmp_path):
        layers = quantized(4) | {"up": quantized(4, gptq)["up"]}
        assert verdicts(tmp_path, layers) == by_format(SOUND, UP_IS_WRONG, SOUND)

    def test_a_drift_that_looks_like_rounding_twice(self, tmp_path):
        assert verdicts(tmp_path, quantized(4, drift=0.12)) == by_format(SOUND, ALL_WRONG, SOUND) | {
            "export": ALL_WRONG
        }


RNG = np.random.default_rng(2)
FACTOR = RNG.uniform(0.3, 3, WIDTH).astype(np.float32)
ROTATION = np.linalg.qr(RNG.standard_normal((WIDTH, WIDTH)))[0]
NOISE = RNG.normal(0, 0.025, (WIDTH, WIDTH))
ORDER = RNG.permutation(WIDTH)
S = source()

SMOOTHED = {"norm": S["norm"] / FACTOR, "gate": S["gate"] * FACTOR, "up": S["up"] * FACTOR}
EQUALIZED = {"up": S["up"] / FACTOR[:, None], "up_bias": S["up_bias"] / FACTOR, "down": S["down"] * FACTOR}
ROTATED = {
    **{name: np.ones(WIDTH) for name in ("norm", "last_norm")},
    **{name: S[name] * S["norm"] @ ROTATION for name in ("gate", "up")},
    **{name: ROTATION.T @ S[name] for name in ("down", "down_bias")},
}


def changed(changes):
    """None drops a tensor."""
    return {name: values for name, values in (S | changes).items() if values is not None}


def named(step, kind):
    return {name for name, found in classes(step).items() if found == kind}


@pytest.mark.parametrize("route", ROUTES)
class TestExcuses:
    @BITS
    @pytest.mark.parametrize(
        "changes",
        [SMOOTHED, EQUALIZED, SMOOTHED | EQUALIZED | {"up": EQUALIZED["up"] * FACTOR}],
        ids=["norm", "up", "both"],
    )
    def test_a_rescale_that_cancels_is_proven(self, tmp_path, route, bits, changes):
        step = judge(tmp_path, route, rounded(changed(changes), bits))
        assert (named(step, "explained"), models.rules(step), step.incomplete) == (set(changes), set(), False)

    @pytest.mark.parametrize(
        ("changes", "left_out"),
        [(each, name) for each in (SMOOTHED, EQUALIZED) for name in each],
        ids=lambda each: str(each)[:7],
    )
    def test_one_that_leaves_out_a_tensor_fails(self, tmp_path, route, changes, left_out):
        assert judge(tmp_path, route, rounded(changed(changes | {left_out: S[left_out]}))).failed

    @pytest.mark.parametrize(("changes", "reader"), [(SMOOTHED, "up"), (EQUALIZED, "down")], ids=["norm", "up"])
    def test_so_does_one_that_overshoots_in_one_channel(self, tmp_path, route, changes, reader):
        grown = changes[reader] * np.where(np.arange(WIDTH) == FACTOR.argmax(), 1.5, 1)
        step = judge(tmp_path, route, rounded(changed(changes | {reader: grown}), 8))
        assert "rescaling_does_not_cancel" in models.rules(step)

    def test_no_factor_passes_the_gate(self, tmp_path, route):
        assert judge(
            tmp_path, route, rounded(changed({"gate": S["gate"] / FACTOR[:, None], "down": EQUALIZED["down"]}))
        ).failed

    @pytest.mark.parametrize("excused", [SMOOTHED, ROTATED], ids=["rescale", "rotation"])
    def test_an_excuse_covers_no_other_tensor(self, tmp_path, route, excused):
        step = judge(tmp_path, route, rounded(changed(excused | {"last_norm": 100 * NOISE[0]})))
        assert named(step, "wrong") == {"last_norm"}

    def test_the_error_of_a_rescale_counts_in_the_scale_of_the_source(self, tmp_path, route):
        spike = np.where(np.arange(WIDTH) % 32, 1, 5000).astype(np.float32)
        spiked = {"norm": S["norm"] / spike, "gate": S["gate"] * spike, "up": S["up"] * spike}
        assert models.rules(judge(tmp_path, route, rounded(changed(spiked)))) & {"weight_ruined", "weight_mismatch"}

    @BITS
    def test_a_rotation_is_unverified(self, tmp_path, route, bits):
        step = judge(tmp_path, route, rounded(changed(ROTATED), bits))
        assert (named(step, "unverified"), step.failed, step.incomplete) == (set(ROTATED), False, True)

    @pytest.mark.parametrize(
        "change",
        [
            np.negative,
            lambda each: each[:, ORDER],
            lambda each: -each[ORDER],
            lambda each: NOISE,
            lambda each: 3 * each @ ROTATION,
        ],
        ids=["negated", "columns", "rows", "noise", "grown"],
    )
    def test_what_only_looks_like_one_fails(self, tmp_path, route, change):
        step = judge(tmp_path, route, rounded(changed({name: change(S[name]) for name in LAYERS})))
        assert named(step, "wrong") == set(LAYERS)

    @pytest.mark.parametrize(
        "bias",
        [None, 0 * S["up_bias"], -S["up_bias"], S["down_bias"], 4 * NOISE[0]],
        ids=["dropped", "zero", "negated", "other", "noise"],
    )
    def test_a_bias_of_a_model_that_was_not_calibrated_stays(self, tmp_path, route, bias):
        assert named(judge(tmp_path, route, rounded(changed({"up_bias": bias}))), "wrong") == {"up_bias"}

    def test_an_added_bias_is_accounted_for_only_if_it_is_zero(self, tmp_path, route):
        zero = judge(tmp_path / "zero", route, rounded(changed({"gate_bias": np.zeros(WIDTH)})))
        assert (zero.failed, zero.incomplete) == (False, False)
        step = judge(tmp_path, route, rounded(changed({"gate_bias": 4 * NOISE[0]})))
        assert step.failed or (
            step.incomplete and route == "safetensors"
        )  # transformers ignores it, and others may not


def padded(fill=0.0, names=("gate", "up", "up_bias", "down")):
    extra = {"down": [(0, 0), (0, 32)], "up_bias": [(0, 32)]}
    return {name: np.pad(S[name], extra.get(name, [(0, 32), (0, 0)]), constant_values=fill) for name in names}


@pytest.mark.parametrize("route", ["gguf", "conversion", "safetensors"])
class TestPadding:
    @BITS
    def test_zeros_are_proven(self, tmp_path, route, bits):
        step = judge(tmp_path, route, rounded(changed(padded()), bits))
        assert (named(step, "explained"), models.rules(step), step.incomplete) == (set(padded()), set(), False)

    def test_with_a_rescale(self, tmp_path, route):
        wide = padded()
        both = wide | {"norm": SMOOTHED["norm"], "gate": wide["gate"] * FACTOR, "up": wide["up"] * FACTOR}
        step = judge(tmp_path, route, rounded(changed(both)))
        assert (named(step, "explained"), models.rules(step)) == (set(both), set())

    def test_other_values_fail(self, tmp_path, route):
        assert named(judge(tmp_path, route, rounded(changed(padded(0.05)))), "wrong") == set(padded())

    def test_every_tensor_of_the_layer_needs_it(self, tmp_path, route):
        assert judge(tmp_path, route, rounded(changed(padded(names=("up", "up_bias", "down"))))).failed


@pytest.mark.parametrize(
    ("changes", "declared", "errors"),
    [(padded(), 160, set()), (padded(), 128, {"weight_mismatch"}), ({}, 160, {"config_changed"})],
)
def test_a_checkpoint_declares_the_width_that_it_has(tmp_path, changes, declared, errors):
    model, reference = write(tmp_path, "safetensors", rounded(changed(changes)))
    checkpoints.edit_config(model, intermediate_size=declared)
    checked = checkpoints.Checked(model, reference)
    assert {
        found.rule
        for step in ("metadata", "weights")
        for found in checked.steps[step].findings
        if found.severity == "error"
    } == errors
