"""Sound exports that look like faults, each beside the fault: what they hold is not, or not only, in the checkpoint."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import models
from tests.support.chains import chain, normal, saved
from tests.support.conversions import check, errors, verified, warnings


def test_the_bias_tells_which_epsilon_a_batch_norm_was_folded_with(tmp_path):
    rng = np.random.default_rng(0)
    tensors, steps = {}, []
    for index in range(24):
        kernel = rng.normal(0, 0.02, (8, 8, 1, 1))
        gain, shift, mean, variance = rng.uniform(0.9, 1.1, 8), rng.normal(0, 0.1, 8), rng.random(8) / 99, np.ones(8)
        norm = {"weight": gain, "bias": shift, "running_mean": mean, "running_var": variance}
        tensors |= {f"layer.{index}.norm.{name}": values for name, values in norm.items()}
        tensors[f"layer.{index}.conv.weight"] = kernel
        factor = gain / np.sqrt(variance + 1e-3)
        folded = {f"w{index}": kernel * factor.reshape(8, 1, 1, 1), f"b{index}": shift - mean * factor}
        steps.append(("Conv", folded, {}))
    pair = saved(tmp_path, models.dynamic(chain(steps)), tensors, model_type="mobilenet_v2", layer_norm_eps=1e-3)
    report = check(*pair, only=["weights"])
    assert (errors(report), warnings(report), verified(report)) == (set(), set(), 1)


def test_a_computed_table_is_not_taken_for_a_matrix_of_another_tower(tmp_path):
    rng = np.random.default_rng(0)
    names = [f"model.{tower}.layers.{index}.fc.weight" for tower in ("encoder", "decoder") for index in range(2)]
    tensors = {name: rng.normal(0, 0.02, (32, 32)) for name in names}
    sinusoids = np.sin(np.outer(np.arange(32), 10_000 ** -np.linspace(0, 1, 32)))
    steps = [("Gather", {"embed_positions.weight": sinusoids}, {})]
    steps += [("MatMul", {f"onnx::MatMul_{index}": tensors[names[index]].T}, {}) for index in range(2)]
    encoder = models.dynamic(chain(steps, TensorProto.INT64))
    report = check(*saved(tmp_path, encoder, tensors, model_type="marian"), only=["weights"])
    assert (errors(report), warnings(report)) == (set(), {"weights_unverified"})


@pytest.mark.parametrize(
    ("model_type", "epsilon", "severity"),
    [("segformer", 1e-5, "warning"), ("segformer", 1e-3, "error"), ("bert", 1e-5, "error")],
)
def test_a_model_may_never_read_its_epsilon(tmp_path, model_type, epsilon, severity):
    tensors = {"norm.weight": np.linspace(1, 2, 8)}
    model = chain([("LayerNormalization", tensors, {"epsilon": epsilon})])
    report = check(*saved(tmp_path, model, tensors, model_type=model_type, layer_norm_eps=1e-6), only=["metadata"])
    assert [(found.rule, found.severity) for found in report.findings] == [("hyperparameter_changed", severity)]


@pytest.mark.parametrize("with_statistics", [True, False])
def test_a_frozen_batch_norm_is_a_mul_and_an_add(tmp_path, with_statistics):
    gain, shift, mean, variance = 1 + normal(32), normal(32, seed=1), normal(32, seed=2), 4 + normal(32, seed=3)
    norm = {"weight": gain, "bias": shift, "running_mean": mean, "running_var": variance}
    tensors = {"conv.weight": normal(32, 4, 3, 3), **{f"bn.{name}": values for name, values in norm.items()}}
    if with_statistics:
        gain = gain / np.sqrt(variance + 1e-5)
        shift = shift - mean * gain
    steps = [
        ("Conv", {"conv.weight": tensors["conv.weight"]}, {}),
        ("Mul", {"a": gain.reshape(1, -1, 1, 1)}, {"name": "/bn/Mul"}),
        ("Add", {"b": shift.reshape(1, -1, 1, 1)}, {"name": "/bn/Add"}),
    ]
    report = check(*saved(tmp_path, chain(steps), tensors, model_type="detr"), only=["weights"])
    lost = set() if with_statistics else {("tensor_missing", "bn.running_mean"), ("tensor_missing", "bn.running_var")}
    assert (errors(report), report.incomplete) == (lost, False)


@pytest.mark.parametrize("outputs", [1, 8])
@pytest.mark.parametrize(("op", "power", "is_sound"), [("Mul", 1, True), ("Div", -1, True), ("Mul", -1, False)])
def test_smoothing_before_a_head(tmp_path, outputs, op, power, is_sound):
    weight, factors = normal(outputs, 64), np.linspace(0.5, 2, 64)
    steps = [(op, {"smooth": factors**power}, {}), ("Gemm", {"classifier.weight": weight / factors}, {"transB": 1})]
    report = check(*saved(tmp_path, chain(steps), {"classifier.weight": weight}, model_type="bert"), only=["weights"])
    assert (errors(report), report.incomplete) == (
        set() if is_sound else {("tensor_changed", "classifier.weight")},
        False,
    )


def test_a_bias_that_is_fused_and_added_again(tmp_path):
    tensors = {"fc.weight": normal(8, 32), "fc.bias": normal(8)}
    model = chain([("Gemm", tensors, {"transB": 1}), ("Add", {}, {})])
    model.graph.node[1].input.append("fc.bias")
    assert errors(check(*saved(tmp_path, model, tensors), only=["weights"])) == {("weight_misplaced", "fc.bias")}


@pytest.mark.parametrize(
    ("name", "has_head", "modules", "is_error"),
    [
        ("fc.weight", False, False, True),
        ("onnx::MatMul_7", True, False, True),
        ("mel_filters", False, False, False),
        ("linear.weight", False, True, False),
    ],
)
def test_a_layer_that_the_checkpoint_lacks(tmp_path, name, has_head, modules, is_error):
    tensors = {"body.weight": normal(32, 32)} | ({"classifier.weight": normal(3, 32, seed=1)} if has_head else {})
    steps = [("MatMul", {"body.weight": tensors["body.weight"].T}, {}), ("MatMul", {name: normal(32, 3, seed=2)}, {})]
    path, checkpoint = saved(tmp_path, chain(steps), tensors)
    if modules:
        (checkpoint / "modules.json").write_text("[]")
    report = check(path, checkpoint, only=["weights"])
    assert errors(report) == ({("weight_not_in_checkpoint", name)} if is_error else set())
    assert is_error or report.incomplete


@pytest.mark.parametrize(
    "unused",
    [
        {"layernorm.weight": (32,)},
        {"layer.0.cross_norm.weight": (32,), "layer.0.cross.query.weight": (32, 16)},
    ],
)
def test_a_norm_that_the_model_may_never_reach_is_no_error(tmp_path, unused):
    tensors = {"layer.0.fc.weight": normal(32, 32), **{name: normal(*shape, seed=1) for name, shape in unused.items()}}
    model = chain([("MatMul", {"layer.0.fc.weight": tensors["layer.0.fc.weight"].T}, {})])
    report = check(*saved(tmp_path, model, tensors, model_type="convnext"), only=["weights"])
    assert (errors(report), report.incomplete) == (set(), True)


@pytest.mark.parametrize(("model_type", "is_conv1d"), [("gpt2", True), ("gpt_bigcode", False)])
def test_the_family_tells_how_a_square_feed_forward_weight_lies(tmp_path, model_type, is_conv1d):
    tensors = {"h.0.mlp.c_fc.weight": normal(32, 32)}
    report = check(*saved(tmp_path, chain([("Gemm", tensors, {})]), tensors, model_type=model_type), only=["weights"])
    assert report.ok == is_conv1d


@pytest.mark.parametrize(
    ("config", "odd", "severity"),
    [
        ({"model_type": "bert", "layer_norm_eps": 1e-6}, 1e-5, "note"),
        ({"model_type": "bert", "layer_norm_eps": 1e-6}, 1e-2, "error"),
        ({"model_type": "segformer", "layer_norm_eps": 1e-6}, 1e-2, "warning"),
        ({"model_type": "llama"}, 1e-5, "error"),
        ({"model_type": "llama"}, 1e-6, None),
    ],
)
def test_one_norm_with_another_epsilon(tmp_path, config, odd, severity):
    tensors = {"norm.weight": np.linspace(1, 2, 8)}
    model = chain(
        [("LayerNormalization", {name: np.ones(8)}, {"epsilon": eps}) for name, eps in (("a", 1e-6), ("b", odd))]
    )
    report = check(*saved(tmp_path, model, tensors, **config), only=["metadata"])
    assert [(found.subject, found.severity) for found in report.findings] == (
        [("node_1", severity)] if severity else []
    )
