"""What the judge is told of each weight of an export: its rounding, its precision and its size."""

import numpy as np
import pytest

from tests.bridges.exports import export, outcome, weights_step
from tests.support import checkpoints
from tests.support.chains import normal, saved
from tests.support.conversions import check
from validator.settings import RunSettings

WEIGHT = normal(64, 64)
FACTORS = np.linspace(0.5, 2, 64)
DECODED = "w = DequantizeLinear(codes, step)"


def rounded(weight, largest=127, dtype=np.float32):
    step = dtype(np.abs(weight).max() / largest)
    return {"codes": np.rint(weight.T / step).astype(np.int8), "step": step}


@pytest.mark.parametrize(("producer", "expected"), [("quark.onnx", "verified"), ("pytorch", "unverified")])
def test_only_quark_is_expected_to_tune_its_rounding(tmp_path, producer, expected):
    model = export(f"{DECODED} y = MatMul(x, w)", rounded(WEIGHT + 0.05 * normal(64, 64, seed=1), 7))
    model.producer_name = producer
    assert outcome(weights_step(tmp_path, model, {"fc.weight": WEIGHT})) == expected


@pytest.mark.parametrize(
    ("factors", "steps", "is_sound"),
    [(None, np.float32, True), (FACTORS, np.float32, False), (FACTORS, np.float16, True), (FACTORS, None, True)],
)
def test_an_export_with_float32_scales_was_smoothed_in_float32(tmp_path, factors, steps, is_sound):
    """Each weight is off by what a product in the checkpoint's bfloat16 may lose."""
    weight = np.sign(WEIGHT) * (1 + WEIGHT / 9)
    source = (weight if factors is None else weight * factors).astype(checkpoints.BF16)
    held = source.astype(np.float32) / (1 if factors is None else factors)
    held[0, 0] *= 1 + 2**-8
    constants = rounded(held, dtype=steps) if steps else {"w": held.T}
    if steps:
        exact = held.T / steps(constants["step"])
        place = np.unravel_index(np.abs(np.abs(exact - constants["codes"]) - 0.3).argmin(), exact.shape)
        constants["codes"][place] += np.sign(exact - constants["codes"])[place]
    before = "Tanh(x)" if factors is None else "Mul(x, factors)"
    model = export(f"{DECODED if steps else ''} h = {before} y = MatMul(h, w)", constants | {"factors": FACTORS})
    path, checkpoint = saved(tmp_path, model, {"fc.weight": source})
    checkpoints.save(checkpoint, {"fc.weight": source})
    assert check(path, checkpoint, only=["weights"]).ok == is_sound


def test_a_weight_that_two_layers_share_is_judged_behind_the_smoothing_of_each(tmp_path):
    body = "a = Mul(x, f) b = MatMul(a, w) t = Tanh(b) c = Mul(t, g) y = MatMul(c, w)"
    constants = {"w": (WEIGHT / FACTORS).T, "f": FACTORS, "g": FACTORS[::-1]}
    model = export(body.replace(" w)", ' "fc.weight")'), constants | {"fc.weight": constants["w"]})
    assert outcome(weights_step(tmp_path, model, {"fc.weight": WEIGHT})) == "tensor_changed fc.weight"


@pytest.mark.parametrize(("power", "is_sound"), [(1, True), (0, False)])
def test_a_norm_that_was_smoothed_has_its_bias_rescaled_too(tmp_path, power, is_sound):
    tensors = {"norm.weight": 1 + WEIGHT[0], "norm.bias": WEIGHT[1], "fc.weight": WEIGHT}
    held = {"norm.weight": tensors["norm.weight"] / FACTORS, "norm.bias": WEIGHT[1] / FACTORS**power}
    body = 'h = LayerNormalization(x, "norm.weight", "norm.bias") y = Gemm<transB=1>(h, "fc.weight")'
    report = weights_step(tmp_path, export(body, held | {"fc.weight": WEIGHT * FACTORS}), tensors)
    assert (report.ok, report.incomplete) == (is_sound, False)


@pytest.mark.parametrize(
    ("before", "is_sound"),
    [("q = QuantizeLinear(x, one, zero) h = DequantizeLinear(q, one, zero)", True), ("h = Tanh(x)", False)],
)
def test_a_calibrated_quantizer_may_correct_a_bias_for_the_rounding_of_its_weight(tmp_path, before, is_sound):
    weight, bias = rounded(WEIGHT), normal(64, seed=1)
    error = weight["codes"] * weight["step"] - WEIGHT.T
    held = weight | {"b": bias - np.full(64, 9.0) @ error, "one": 0.1, "zero": np.uint8(0)}
    model = export(f"{DECODED} {before} y = Gemm(h, w, b)", held)
    report = weights_step(tmp_path, model, {"fc.weight": WEIGHT, "fc.bias": bias})
    assert outcome(report) == ("verified" if is_sound else "tensor_changed fc.bias")


def test_only_a_matrix_undoes_a_factor_on_its_input(tmp_path):
    model = export('a = Mul(x, f) y = Add(a, "table")', {"f": FACTORS, "table": WEIGHT})
    assert outcome(weights_step(tmp_path, model, {"table": WEIGHT})) == "verified"


@pytest.mark.parametrize(
    ("body", "constants", "bits"),
    [
        ("y = com.microsoft.Attention<num_heads=2>(x, w)", {"w": normal(48, 16).T}, 32),
        (f"{DECODED} y = MatMul(x, w)", rounded(normal(48, 16)), 8.042),
    ],
)
def test_the_bits_of_a_weight_count_its_scale_and_no_part_twice(tmp_path, body, constants, bits):
    report = weights_step(tmp_path, export(body, constants), {"qkv.weight": normal(48, 16)})
    assert report.step("weights").facts["bits_per_weight"] == bits


def test_a_joined_matrix_goes_by_the_names_of_all_its_parts(tmp_path):
    tensors = {"gate_proj.weight": WEIGHT[:32], "up_proj.weight": WEIGHT[32:], "lm_head.weight": normal(4, 64)}
    report = weights_step(tmp_path, export("y = MatMul(x, w)", {"w": WEIGHT.T}), tensors)
    rows = {row["name"]: row["verdict"] for row in report.step("weights").facts["tensors"]}
    assert rows == {"gate_proj.weight + up_proj.weight": "explained", "lm_head.weight": "removed"}


@pytest.mark.parametrize("source", ["float", "quantized", "with an adapter"])
def test_transformers_is_run_only_on_files_that_hold_the_model_as_it_is_meant(tmp_path, source):
    tensors = {"q_proj.weight": WEIGHT.astype(np.float32)}
    path, checkpoint = saved(tmp_path, export("y = MatMul(x, w)", {"w": WEIGHT.T}), tensors)
    (checkpoint / "config.json").unlink()
    if source == "quantized":
        config = {"quantization_config": checkpoints.compressed_tensors_config(8)}
        checkpoints.save(checkpoint, checkpoints.round_to_nearest(tensors, 8), config)
    elif source == "with an adapter":
        checkpoints.write_adapter(checkpoint, tensors, 0.1)
    step = check(path, checkpoint, only=["outputs"], run=RunSettings(enabled=True)).step("outputs")
    assert ("quantized or lack its adapter" in step.reason) == (source != "float")
