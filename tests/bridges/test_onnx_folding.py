"""A BatchNorm that was folded into the layer before it."""

import numpy as np
import pytest

from tests.bridges.exports import export, outcome, weights_step
from tests.support import graphs
from tests.support.chains import normal
from tests.support.conversions import messages

KERNEL = normal(8, 8, 3)


def batch_norm(module="bn", channels=8, seed=0):
    parts = {"weight": 1 + normal(channels, seed=seed + 1), "bias": normal(channels, seed=seed + 2)}
    parts |= {"running_mean": normal(channels, seed=seed + 3), "running_var": np.linspace(0.001, 0.1, channels)}
    return {f"{module}.{name}": values for name, values in parts.items()}


def gain_and_shift(norm, epsilon=1e-5):
    weight, bias, mean, variance = norm.values()
    gain = weight / np.sqrt(variance + epsilon)
    return gain, bias - mean * gain


def folded(norm, epsilon=1e-5, kernel=KERNEL):
    gain, shift = gain_and_shift(norm, epsilon)
    return {"w": kernel * gain[:, None, None], "b": shift}


@pytest.mark.parametrize(
    ("op", "shape", "channels", "gains"),
    [
        ("Conv", (1, 8, 3), 1, lambda gain: gain),
        ("Conv<group=2>", (8, 2, 3), 8, lambda gain: gain[:, None, None]),
        ("ConvTranspose", (8, 8, 3), 8, lambda gain: gain[:, None]),
        ("ConvTranspose<group=2>", (8, 3, 3), 6, lambda gain: gain.reshape(2, 3, 1)[[0, 0, 0, 0, 1, 1, 1, 1]]),
        ("ConvTranspose<group=8>", (8, 1, 3), 8, lambda gain: gain[:, None, None]),
    ],
)
def test_the_gains_go_to_the_output_channels(tmp_path, op, shape, channels, gains):
    norm, kernel, inputs = (
        batch_norm(channels=channels),
        normal(*shape),
        "float[1, 4, 5] x" if shape[1] == 2 else "float[1, 8, 5] x",
    )
    gain, shift = gain_and_shift(norm)
    model = export(f"y = {op}(x, w, b)", {"w": kernel * gains(gain), "b": shift}, inputs=inputs)
    names = ", ".join(f'"{name}"' for name in norm)
    unfolded = export(f"h = {op}(x, w) y = BatchNormalization(h, {names})", {"w": kernel, **norm}, inputs=inputs)
    np.testing.assert_allclose(graphs.run(model), graphs.run(unfolded, optimize=False), atol=1e-4)
    assert outcome(weights_step(tmp_path, model, {"conv.weight": kernel, **norm})) == "verified"


@pytest.mark.parametrize(
    ("config", "epsilon", "is_sound"),
    [
        ({"model_type": "resnet"}, 1e-5, True),
        ({"model_type": "resnet"}, 1e-3, False),
        ({}, 1e-3, True),
        ({"model_type": "timm_wrapper"}, 1e-3, True),
        ({"model_type": "align", "layer_norm_eps": 1e-12, "vision_config": {"batch_norm_eps": 1e-2}}, 1e-2, True),
        ({"model_type": "other", "bn_eps": 1e-2}, 1e-5, True),
        ({"model_type": "other", "bn_eps": 1e-6, "layer_norm_eps": 1e-5}, 1e-6, True),
    ],
)
def test_the_epsilon_is_one_that_the_model_may_have(tmp_path, config, epsilon, is_sound):
    model = export("[/conv/Conv] y = Conv(x, w, b)", folded(batch_norm(), epsilon))
    report = weights_step(tmp_path, model, {"conv.weight": KERNEL, **batch_norm()}, **config)
    assert report.ok == is_sound
    assert is_sound or "folded with an epsilon of 0.001" in messages(report)


@pytest.mark.parametrize("number", [1, 2])
def test_a_kernel_that_fits_no_fold_is_held_to_the_norm_with_its_number(tmp_path, number):
    tensors = {f"conv{number}.weight": KERNEL, **batch_norm("bn1"), **batch_norm("bn2", seed=5)}
    tensors |= {f"bn{each}.weight": 3 + normal(8, seed=each) for each in (1, 2)}
    held = {"w": KERNEL * tensors[f"bn{number}.weight"][:, None, None], "b": normal(8)}
    report = weights_step(tmp_path, export(f"[/conv{number}/Conv] y = Conv(x, w, b)", held), tensors)
    assert f"folded with a variance of 1, not with bn{number}.running_var" in messages(report)


def test_a_named_kernel_of_one_row_is_no_guess(tmp_path):
    norm, kernel = batch_norm(channels=1), normal(1, 16, 1)
    model = export("[/conv/Conv] y = Conv(x, w, b)", folded(norm, kernel=kernel[:, ::-1]))
    assert outcome(weights_step(tmp_path, model, {"conv.weight": kernel, **norm})) == "tensor_changed conv.weight"


def test_a_number_that_is_added_to_all_channels_is_no_folded_bias(tmp_path):
    norm = batch_norm() | {"bn.weight": np.ones(8), "bn.running_var": np.full(8, 1.1)}
    model = export("h = Conv(x, w) y = Add(h, b)", {"w": KERNEL, "b": 3.0})
    assert outcome(weights_step(tmp_path, model, {"conv.weight": KERNEL, **norm})) == "unverified"


def test_past_the_limit_on_comparisons_an_anonymous_kernel_is_unverified(tmp_path, monkeypatch):
    monkeypatch.setattr("validator.bridges.onnx.search.MAX_COMPARISONS", 0)
    model = export("y = Conv(x, w, b)", folded(batch_norm()))
    assert outcome(weights_step(tmp_path, model, {"conv.weight": KERNEL, **batch_norm()})) == "unverified"


def test_an_anonymous_kernel_that_fits_no_fold_is_held_to_none(tmp_path):
    tensors = {"conv.weight": KERNEL, "other.weight": normal(8, 8, 3, seed=1), **batch_norm()}
    model = export("y = Conv(x, w, b)", {"w": normal(8, 8, 3, seed=2), "b": normal(8)})
    assert outcome(weights_step(tmp_path, model, tensors)) == "unverified"


def test_a_kernel_is_not_taken_for_folded_because_a_norm_is_near(tmp_path):
    norm = batch_norm()
    tensors = {"a.weight": KERNEL, "b.weight": normal(8, 8, 3, seed=1), "b.bias": normal(8), "c.weight": -KERNEL}
    body = "a = Conv(x, w, b) h = Conv(a, v, c) y = Conv(h, u)"
    model = export(body, folded(norm) | {"v": tensors["b.weight"], "c": tensors["b.bias"], "u": -KERNEL})
    assert outcome(weights_step(tmp_path, model, tensors | norm)) == "verified"


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_norm_that_changes_little_was_folded_only_if_the_layer_gained_a_bias(tmp_path, has_bias):
    """The kernel alone is the nearer match either way."""
    norm = {
        "bn.weight": np.full(8, 1.1),
        "bn.bias": normal(8),
        "bn.running_mean": np.zeros(8),
        "bn.running_var": np.ones(8),
    }
    tensors = {"conv.weight": KERNEL, "twin.weight": -KERNEL, **norm} | ({"conv.bias": normal(8)} if has_bias else {})
    model = export("y = Conv(x, w, b)", {"w": KERNEL, "b": normal(8)})
    assert outcome(weights_step(tmp_path, model, tensors)) == (
        "unverified" if has_bias else "tensor_changed conv.weight"
    )


def test_a_norm_that_only_shifts_is_folded_into_the_layers_own_bias(tmp_path):
    norm = batch_norm() | {"bn.weight": np.ones(8), "bn.running_var": np.full(8, 1 - 1e-5)}
    held = folded(norm)
    model = export("y = Conv(x, w, b)", {"w": KERNEL, "b": held["b"] + normal(8)})
    assert outcome(weights_step(tmp_path, model, {"conv.weight": KERNEL, "conv.bias": normal(8), **norm})) == "verified"


def test_matrices_make_no_batch_norm(tmp_path):
    tensors = {name: values.reshape(4, 2) for name, values in batch_norm().items()}
    model = export("y = Conv(x, w, b)", folded(batch_norm()))
    assert outcome(weights_step(tmp_path, model, {"conv.weight": KERNEL, **tensors})) == "tensor_changed conv.weight"


def test_a_layer_whose_norm_was_left_out(tmp_path):
    model = export("[/conv/Conv] y = Conv(x, w, b)", {"w": KERNEL, "b": normal(8)})
    assert outcome(weights_step(tmp_path, model, {"conv.weight": KERNEL, **batch_norm()})) == "unverified"


@pytest.mark.parametrize("change", [{"bn.weight": np.ones(4)}, {"bn.bias": None}])
def test_statistics_that_make_no_batch_norm(tmp_path, change):
    tensors = {name: values for name, values in (batch_norm() | change).items() if values is not None}
    model = export("y = Conv(x, w)", {"w": KERNEL})
    assert outcome(weights_step(tmp_path, model, {"conv.weight": KERNEL, **tensors})) == "unverified"
