"""What exporters make of a checkpoint's tensors, and what they may leave out. Each case has its nearest fault."""

import numpy as np
import pytest

from tests.bridges import exports
from tests.support import models
from tests.support.chains import chain, normal, saved
from tests.support.conversions import check, errors, verified
from validator.settings import QuantConfig

Q, K, V = (normal(rows, 32, seed=seed) for seed, rows in enumerate((32, 16, 16)))
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def weights_step(tmp_path, steps, tensors, **config):
    return exports.weights_step(tmp_path, chain(steps), tensors, **config)


def assert_verdict(report, is_sound):
    assert report.ok == is_sound
    assert not is_sound or (verified(report), report.incomplete) == (1, False)


def linear(name, weight):
    return "MatMul", {name: weight.T}, {}


@pytest.mark.parametrize(("parts", "is_sound"), [((Q, K, V), True), ((Q, V, K), False)])
def test_joined_projections_keep_their_order(tmp_path, parts, is_sound):
    tensors = {f"attn.{name}_proj.weight": weight for name, weight in zip("qkv", (Q, K, V), strict=True)}
    assert_verdict(weights_step(tmp_path, [linear("attn.qkv_proj.weight", np.vstack(parts))], tensors), is_sound)


@pytest.mark.parametrize(("key_bias", "is_sound"), [(np.zeros(32), True), (normal(32), False)])
def test_a_joined_bias_has_zeros_for_a_projection_without_one(tmp_path, key_bias, is_sound):
    tensors = {"attn.q_proj.bias": normal(32), "attn.v_proj.bias": normal(32, seed=1)}
    joined = np.concatenate([tensors["attn.q_proj.bias"], key_bias, tensors["attn.v_proj.bias"]])
    assert_verdict(weights_step(tmp_path, [("Add", {"attn.qkv_proj.bias": joined}, {})], tensors), is_sound)


def test_the_projection_without_a_bias_may_come_first(tmp_path):
    steps = [("Add", {"attn.kv_proj.bias": np.r_[np.zeros(32), normal(32)]}, {})]
    assert_verdict(weights_step(tmp_path, steps, {"attn.v_proj.bias": normal(32)}), is_sound=True)


@pytest.mark.parametrize("is_sound", [True, False])
@pytest.mark.parametrize(
    ("fused", "parts"),
    [("qkv_proj", {"q_proj": Q, "k_proj": K, "v_proj": V}), ("gate_up_proj", {"gate_proj": K, "up_proj": V})],
)
def test_a_split_weight_gives_each_part_its_own_rows(tmp_path, fused, parts, is_sound):
    *first, one, other = parts.values()
    held = [*first, one, other] if is_sound else [*first, other, one]
    steps = [linear(f"block.{name}.weight", weight) for name, weight in zip(parts, held, strict=True)]
    tensors = {f"block.{fused}.weight": np.vstack(list(parts.values()))}
    assert_verdict(weights_step(tmp_path, steps, tensors, **HEADS), is_sound)


@pytest.mark.parametrize(("power", "is_sound"), [(1, True), (2, False)])
def test_weight_normalization_is_folded(tmp_path, power, is_sound):
    direction, magnitude = normal(16, 8, 3), 1 + normal(16, 1, 1, seed=1)
    kernel = magnitude * direction / np.linalg.norm(direction.reshape(16, -1), axis=1).reshape(16, 1, 1) ** power
    tensors = {"conv.weight_g": magnitude, "conv.weight_v": direction}
    assert_verdict(weights_step(tmp_path, [("Conv", {"conv.weight": kernel}, {})], tensors), is_sound)


@pytest.mark.parametrize("shape", [(8, 1, 1), (16, 1)])
def test_a_magnitude_of_another_shape_normalizes_nothing(tmp_path, shape):
    tensors = {"conv.weight_g": normal(*shape), "conv.weight_v": normal(16, 8, 3)}
    report = weights_step(tmp_path, [("Conv", {"w": tensors["conv.weight_v"]}, {})], tensors)
    assert exports.outcome(report) == "unverified"


def test_projections_of_other_inputs_are_not_joined(tmp_path):
    tensors = {"q_proj.weight": Q, "k_proj.weight": K[:, :8], "v_proj.weight": V[:, :8]}
    report = weights_step(tmp_path, [linear("qkv_proj.weight", normal(64, 32, seed=9))], tensors)
    assert exports.outcome(report) == "unverified"


@pytest.mark.parametrize(
    ("model_type", "name", "shape", "is_sound"),
    [
        ("gemma", "norm.weight", (32,), True),
        ("llama", "norm.weight", (32,), False),
        ("unheard_of", "norm.weight", (32,), True),
        ("unheard_of", "scale.weight", (32,), False),
        ("gemma", "norm.weight", (32, 2), True),
    ],
)
def test_a_one_may_be_folded_only_into_a_norm_that_may_add_it(tmp_path, model_type, name, shape, is_sound):
    steps = [("Mul", {name: normal(*shape) + 1}, {})]
    assert_verdict(weights_step(tmp_path, steps, {name: normal(*shape)}, model_type=model_type), is_sound)


@pytest.mark.parametrize(
    ("model_type", "shape", "is_conv1d"),
    [
        ("unheard_of", (32, 64), True),
        ("unheard_of", (64, 32), False),
        ("unheard_of", (32, 32), False),
        ("gpt_bigcode", (32, 64), False),
    ],
)
def test_an_unknown_family_shows_its_conv1d_by_a_matrix_that_widens(tmp_path, model_type, shape, is_conv1d):
    tensors = {"mlp.c_fc.weight": normal(*shape), "mlp.c_fc.bias": np.zeros(64), "attn.c_proj.weight": Q}
    steps = [("MatMul", {"attn.c_proj.weight": Q}, {})]
    assert weights_step(tmp_path, steps, tensors, model_type=model_type).ok == is_conv1d


def with_batch_norm():
    norm = {"weight": 1 + normal(16), "bias": normal(16, seed=1), "running_mean": normal(16, seed=2)}
    norm["running_var"] = 4 + normal(16, seed=3)
    tensors = {"conv.weight": normal(16, 8, 3), "conv.bias": normal(16, seed=4)}
    gain = norm["weight"] / np.sqrt(norm["running_var"] + 1e-5)
    return tensors | {f"bn.{name}": values for name, values in norm.items()}, gain


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_convolutions_own_bias_goes_through_its_batch_norm(tmp_path, is_sound):
    tensors, gain = with_batch_norm()
    bias = tensors["conv.bias"] * (gain if is_sound else 1) - tensors["bn.running_mean"] * gain + tensors["bn.bias"]
    folded = {"w": tensors["conv.weight"] * gain.reshape(16, 1, 1), "b": bias}
    assert_verdict(weights_step(tmp_path, [("Conv", folded, {})], tensors, model_type="resnet"), is_sound)


def test_a_kernel_is_not_taken_for_folded_because_its_norm_changes_little(tmp_path):
    tensors = {"conv.weight": normal(16, 8, 3), "bn.weight": np.full(16, 1.02), "bn.bias": normal(16)}
    tensors |= {"bn.running_mean": np.zeros(16), "bn.running_var": np.ones(16)}
    norm = {name: values for name, values in tensors.items() if name.startswith("bn.")}
    steps = [("Conv", {"w": tensors["conv.weight"]}, {}), ("Relu", {}, {}), ("BatchNormalization", norm, {})]
    assert_verdict(weights_step(tmp_path, steps, tensors, model_type="resnet"), is_sound=True)


@pytest.mark.parametrize(("start", "is_sound"), [(0, True), (1, False)])
def test_a_position_table_is_cut_from_its_start(tmp_path, start, is_sound):
    table = normal(32, 16)
    steps = [("Add", {"wpe.weight": table[start : start + 8]}, {})]
    assert_verdict(weights_step(tmp_path, steps, {"wpe.weight": table}), is_sound)


@pytest.mark.parametrize(("name", "is_sound"), [("visual.proj", True), ("visual.proj.weight", False)])
def test_only_a_bare_parameter_may_be_used_either_way_round(tmp_path, name, is_sound):
    assert_verdict(weights_step(tmp_path, [("MatMul", {"val_1": Q}, {})], {name: Q}), is_sound)


def test_older_checkpoints_call_a_norms_tensors_gamma_and_beta(tmp_path):
    tensors = {f"layer.{index}.LayerNorm.gamma": 1 + normal(32, seed=index) for index in range(2)}
    gains = list(tensors.values())
    for order in (1, -1):
        steps = [("Mul", {f"layer.{index}.LayerNorm.weight": gain}, {}) for index, gain in enumerate(gains[::order])]
        steps.insert(1, ("Tanh", {}, {}))
        (tmp_path / str(order)).mkdir()
        assert_verdict(weights_step(tmp_path / str(order), steps, tensors), is_sound=order == 1)


def test_a_layers_number_is_no_wrapper_to_drop_from_its_name(tmp_path):
    tensors = {"encoder.0.weight": Q, "0.weight": normal(32, 32, seed=9)}
    report = weights_step(tmp_path, [linear("body.0.weight", Q)], tensors)
    assert errors(report) == set()


def nearly(values):
    changed = values.copy()
    changed[0, 0] += 1
    return changed


@pytest.mark.parametrize(
    ("name", "values", "outcome"),
    [
        ("model.encoder.layers.0.fc.bias", np.zeros(32), "unneeded"),
        ("model.encoder.layers.0.fc.bias", np.ones(32), "lost"),
        ("model.encoder.layers.0.norm.weight", np.ones(32), "unneeded"),
        ("model.encoder.layers.0.norm.weight", np.zeros(32), "lost"),
        ("model.encoder.layers.1.fc.weight", Q, "unneeded"),
        ("model.encoder.layers.1.fc.weight", nearly(Q), "lost"),
        ("model.decoder.layers.0.fc.weight", -Q, "unneeded"),
        ("model.encoder.layers.0.encoder_attn.k_proj.weight", -Q, "unneeded"),
        ("model.encoder.layers.0.encoder_attn.q_proj.weight", -Q, "unknown"),
        ("classifier.bias", np.ones(16), "lost"),
        ("pooler.dense.bias", np.ones(16), "unneeded"),
    ],
)
def test_a_tensor_that_no_node_holds(tmp_path, name, values, outcome):
    held = {"model.encoder.layers.0.fc.weight": Q, "classifier.weight": K}
    report = weights_step(tmp_path, [linear(*each) for each in held.items()], {**held, name: values})
    assert errors(report) == ({("tensor_missing", name)} if outcome == "lost" else set())
    assert report.incomplete == (outcome == "unknown")


@pytest.mark.parametrize(("spare", "is_error"), [(1, True), (2, False)])
def test_an_anonymous_weight_is_wrong_only_if_one_tensor_is_left_for_it(tmp_path, spare, is_error):
    tensors = {f"branch_{index}.weight": normal(32, 32, seed=index + 5) for index in range(spare)}
    report = weights_step(tmp_path, [linear("fc.weight", K), linear("val_1", Q)], {"fc.weight": K, **tensors})
    assert (report.ok, report.incomplete) == (not is_error, not is_error)


def is_wrongly_quantized(tmp_path, model, tensors, **rules):
    report = check(*saved(tmp_path, model, tensors), only=["md5"], quant_config=QuantConfig(**rules))
    return "excluded_tensor_quantized" in {finding.rule for finding in report.findings}


@pytest.mark.parametrize(
    ("rules", "is_excluded"),
    [
        ({"exclude": ("*.v_proj",)}, True),
        ({"exclude": ("*.o_proj",)}, False),
        ({"nodes_to_exclude": ("node_0",)}, True),
    ],
)
def test_a_joined_matrix_is_excluded_by_the_name_of_a_part(tmp_path, rules, is_excluded):
    tensors = {"attn.k_proj.weight": K, "attn.v_proj.weight": V}
    model = models.dynamic(chain([("Gemm", {"w": np.vstack([K, V])}, {"transB": 1})]))
    assert is_wrongly_quantized(tmp_path, model, tensors, **rules) == is_excluded


def test_a_kernel_is_not_excluded_by_the_name_of_its_norm(tmp_path):
    tensors, gain = with_batch_norm()
    model = models.dynamic(chain([("Conv", {"w": tensors["conv.weight"] * gain.reshape(16, 1, 1)}, {})]))
    assert not is_wrongly_quantized(tmp_path, model, tensors, exclude=("bn",))


@pytest.mark.parametrize("exclude", [(), ("fc",)])
def test_a_rule_by_operator_cannot_be_checked_against_a_checkpoint(tmp_path, exclude):
    pair = saved(tmp_path, chain([linear("fc.weight", Q)]), {"fc.weight": Q})
    step = check(*pair, only=["md5"], quant_config=QuantConfig(exclude=exclude, op_types_to_quantize=("Conv",))).step(
        "md5"
    )
    assert (step.incomplete, step.reason) == (True, "op_types_to_quantize needs a float ONNX source")


def test_an_excluded_matrix_that_stayed_float_passes_beside_a_quantized_one(tmp_path):
    tensors = {"a.weight": Q, "b.weight": K}
    model = models.dynamic(chain([linear(*each) for each in tensors.items()]), nodes_to_exclude=["node_1"])
    pair = saved(tmp_path, model, tensors)
    verdicts = [check(*pair, only=["md5"], quant_config=QuantConfig(exclude=(name,))).ok for name in "ab"]
    assert verdicts == [False, True]
