"""The three comparisons of the `outputs` step, under the real onnxruntime."""

import json
import os
import platform
import shutil
import subprocess

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support import models
from tests.support.running import chain, insert_after, message, outputs, verdict
from tests.support.specimens import fixture
from validator.formats.onnx.runtime import optimized
from validator.formats.onnx.runtime.process import open_runtime
from validator.runners.metrics import Difference, Tolerance
from validator.settings import RunSettings

QOPERATOR = {"quant_format": "QOperator", "activation_type": "QUInt8", "reduce_range": True}
# Weights of seven bits keep these models off the kernels that saturate on some CPUs.
QDQ = {"activation_type": "QUInt8", "reduce_range": True}


def two_bits(model):
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, algo_config=DefaultWeightOnlyQuantConfig(block_size=32, bits=2))
    quantizer.process()
    return quantizer.model.model


SOUND = {
    "qdq": (models.cnn, lambda model: models.static(model, per_channel=True, **QDQ)),
    "qoperator": (models.cnn, lambda model: models.static(model, **QOPERATOR)),
    "qoperator attention": (models.transformer, lambda model: models.static(model, **QOPERATOR)),
    "dynamic conv": (models.cnn, lambda model: models.dynamic(model, weight_type="QUInt8")),
    "dynamic": (models.transformer, lambda model: models.dynamic(model, per_channel=True, reduce_range=True)),
    "int8 compute": (models.transformer, lambda model: models.nbits(model, accuracy_level=4)),
    "2 bits": (models.transformer, two_bits),
    "float16": (models.mlp, lambda model: models.float16(model, keep_io_types=False)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_equals_its_twin_once_unrounded(tmp_path, name):
    build, quantize = SOUND[name]
    result = outputs(tmp_path, quantize(build()), build())
    (details,) = result.facts["output_details"]
    assert (result.findings, result.incomplete, result.facts["caveats"]) == ((), False, [])
    assert (result.facts["is_valid"], result.facts["error_message"], details["is_close"]) == (True, None, True)
    assert details["unexplained_sqnr_db"] > 60
    assert 3 < details["sqnr_db"] < 80


def test_calibration_that_clips_is_sound(tmp_path):
    options = {"calibrate_method": "Percentile", "extra_options": {"CalibPercentile": 99.0}, **QDQ}
    result = outputs(tmp_path, models.static(models.mlp(), **options), models.mlp())
    assert result.ok
    assert result.facts["output_details"][0]["activations_sqnr_db"] < 30


@pytest.mark.parametrize("quantize", [models.nbits, two_bits, models.dynamic])
def test_a_bias_added_twice_is_named(tmp_path, quantize):
    source = models.edit(models.mlp(), "dense2.bias", lambda bias: 4 * bias)
    broken = insert_after(
        quantize(type(source).FromString(source.SerializeToString())), "/dense2/Add", "Add", "dense2.bias"
    )
    result = outputs(tmp_path, broken, source)
    assert verdict(result).items() >= {("output_diverges", "error")}
    assert "first diverge at /dense2/Add" in message(result, "output_diverges")
    assert not result.facts["is_valid"] and not result.facts["output_details"][0]["is_close"]
    assert result.facts["error_message"].startswith("y: it is")


def test_bias_correction_is_no_fault_and_excuses_no_other(tmp_path):
    source, quantized = fixture("unet"), fixture("unet_nncf")
    in_range = [{"image": sample["image"] / 2} for sample in models.samples(source, 4)]
    result = outputs(tmp_path, quantized, source, in_range)
    assert (result.status, result.incomplete, verdict(result)) == ("ok", False, {})
    assert "corrected the biases" in message(result, "output_unexplained")
    models.node(quantized, "/Concat_1").input.reverse()
    assert verdict(outputs(tmp_path, quantized, source, in_range))["output_diverges"] == "error"


def test_a_saturated_bias_stays_out_of_the_twin(tmp_path):
    broken = models.static(models.cnn(), **QDQ)
    models.replace(
        broken, "conv2.bias_quantized", models.values(broken, "conv2.bias_quantized").clip(-127, 127).astype("i1")
    )
    models.replace(broken, "conv2.bias_quantized_zero_point", np.int8(0))
    assert verdict(outputs(tmp_path, broken, models.cnn()))["output_diverges"] == "error"


def test_a_relu_that_no_range_replaces(tmp_path):
    broken = models.static(models.cnn(), **QDQ)
    models.edit(broken, "/conv2/Relu_out_zero_point", lambda zero: zero + 128)
    models.edit(broken, "/conv2/Relu_out_scale", lambda scale: scale * 2)
    result = outputs(tmp_path, broken, models.cnn())
    assert verdict(result)["output_diverges"] == "error"
    assert "first diverge at /conv2/Conv" in message(result, "output_diverges")


def test_a_slight_fault_on_made_up_inputs_is_a_warning(tmp_path):
    broken = insert_after(models.nbits(models.mlp(), bits=8), "/dense3/Add", "Mul", "gain")
    broken.graph.initializer.append(helper.make_tensor("gain", TensorProto.FLOAT, [], [1.04]))
    assert verdict(outputs(tmp_path, broken, models.mlp())) == {"output_diverges": "error"}
    result = outputs(tmp_path, broken, models.mlp(), samples=None)
    assert verdict(result) == {"output_unexplained": "warning"}
    assert "generated inputs" in message(result, "inputs_generated")


def rescaled(options, factor):
    """The scale of an activation that no bias depends on."""
    return models.edit(models.static(models.mlp(), **options), "/dense2/MatMul_out_scale", lambda scale: scale * factor)


@pytest.mark.parametrize("options", [QDQ, QOPERATOR], ids=["qdq", "qoperator"])
@pytest.mark.parametrize(("factor", "rule"), [(0.1, "activation_range_clips"), (100, "activation_range_too_wide")])
def test_a_wrong_range_is_named(tmp_path, options, factor, rule):
    result = outputs(tmp_path, rescaled(options, factor), models.mlp())
    assert verdict(result) == {rule: "error"}
    assert result.findings[0].subject == "/dense2/MatMul_out"


@pytest.mark.parametrize(("factor", "severity"), [(0.01, "error"), (0.25, "warning")])
def test_on_made_up_inputs_only_a_grossly_wrong_range_fails(tmp_path, factor, severity):
    result = outputs(tmp_path, rescaled(QDQ, factor), models.mlp(), samples=None)
    assert verdict(result) == {"activation_range_clips": severity}


def test_a_few_values_past_a_range_from_little_data_are_no_error(tmp_path):
    source = models.mlp(widths=(64, 1))
    quantized = models.edit(models.static(source, **QDQ), "y_scale", lambda scale: scale / 2)
    assert outputs(tmp_path, quantized, source, samples=2).ok


def test_a_range_with_room_to_spare_is_sound(tmp_path):
    assert verdict(outputs(tmp_path, rescaled(QDQ, 3), models.mlp())) == {}


def detector():
    b = models.Builder()
    boxes = b.node("Sigmoid", [b.linear("x", "box", 64, 4)], "box")
    boxes = b.node("Mul", [boxes, b.constant("side", np.float32(640))], "box")
    b.node("Concat", [boxes, b.node("Sigmoid", [b.linear("x", "score", 64, 3)], "score")], "head", axis=1)
    return b.model({"x": (TensorProto.FLOAT, ["batch", 64])}, "detections", ["batch", 7])


def test_scores_that_share_a_scale_with_boxes(tmp_path):
    result = outputs(tmp_path, models.static(detector(), **QDQ), detector())
    assert verdict(result) == {"output_slice_collapsed": "error"}
    assert "(4, 5, 6)" in result.findings[0].message and result.facts["sqnr_db"] > 30
    sound = models.static(detector(), op_types_to_quantize=["MatMul"], **QDQ)
    assert verdict(outputs(tmp_path, sound, detector())) == {}


def test_a_format_too_coarse_is_a_warning(tmp_path):
    def deep():
        return models.mlp(widths=(64,) * 9)

    source = deep()
    for index in range(1, 9):
        models.edit(source, f"dense{index}.bias", np.zeros_like)
    quantized = two_bits(type(source).FromString(source.SerializeToString()))
    assert verdict(outputs(tmp_path, quantized, source)) == {"output_ruined": "warning"}


def test_a_gemm_whose_bias_is_on_the_wrong_scale_fails_only_when_fused(tmp_path):
    source = models.edit(models.cnn(), "fc.bias", lambda bias: 5 * bias)
    quantized = models.static(source, **QDQ)
    sound = outputs(tmp_path, quantized, source)
    assert verdict(sound) == {} and sound.facts["fusions"]["QGemm"] == 1
    models.edit(quantized, "fc.bias_quantized", lambda codes: np.rint(codes / 2))
    models.edit(quantized, "fc.bias_quantized_scale", lambda scale: scale * 2)
    result = outputs(tmp_path, quantized, source)
    assert verdict(result) == {"optimization_changes_output": "error"}
    assert "1 QGemm" in result.findings[0].message and "first diverge at /fc/Gemm (QGemm)" in result.findings[0].message
    assert result.facts["sqnr_db"] == pytest.approx(sound.facts["sqnr_db"], abs=1)


def saturating_pair():
    """Large positive codes on both sides."""
    source = models.edit(models.mlp(widths=(64, 16)), "dense1.weight", lambda weight: 1 + weight / 4)
    return models.dynamic(source), source


def test_saturation_is_reported_exactly_where_the_kernels_saturate(tmp_path):
    with open_runtime(RunSettings()) as runtime:
        saturates = optimized.kernels_saturate(runtime)
    result = outputs(tmp_path, *saturating_pair())
    assert verdict(result) == ({"integer_kernel_saturates": "warning"} if saturates else {})


@pytest.mark.skipif(
    not (os.environ.get("QUANTVET_SLOW_TESTS") and shutil.which("valgrind") and platform.machine() == "x86_64"),
    reason="takes half a minute: set QUANTVET_SLOW_TESTS=1, on x86 with valgrind",
)
def test_saturation_on_an_emulated_cpu_without_vnni(tmp_path, monkeypatch):
    """valgrind's CPU has AVX2 and no VNNI, so onnxruntime picks the kernels that saturate."""
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda words, **more: start(["valgrind", "--tool=none", *words], **more))
    assert verdict(outputs(tmp_path, *saturating_pair())) == {"integer_kernel_saturates": "warning"}


def test_the_users_bounds(tmp_path):
    quantized = models.dynamic(models.mlp(), reduce_range=True)
    result = outputs(tmp_path, quantized, models.mlp(), rtol=1e-3, min_sqnr=60, min_cosine=0.999999)
    assert verdict(result) == {"output_out_of_bounds": "error"}
    for part in ("rtol 0.001 and atol 1e-05", "bound of 60 dB", "bound of 0.999999", "first diverge at /dense1/MatMul"):
        assert part in result.findings[0].message
    assert verdict(outputs(tmp_path, quantized, models.mlp(), atol=1.0, min_sqnr=20, min_cosine=0.99)) == {}


def test_the_users_bounds_replace_the_default_verdict(tmp_path):
    result = outputs(tmp_path, rescaled(QDQ, 0.1), models.mlp(), atol=100.0)
    assert verdict(result) == {"activation_range_clips": "warning"} and result.facts["is_valid"]


def test_new_nans_fail_under_any_bounds(tmp_path):
    result = outputs(tmp_path, chain("Identity", "Sqrt", "Neg"), chain("Abs", "Sqrt", "Neg"), atol=1e9)
    assert verdict(result) == {"output_not_finite": "error"}
    assert "first diverge at /step1/Sqrt" in result.findings[0].message
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["facts"]["max_diff"] is None
    assert verdict(outputs(tmp_path, chain("Sqrt"), chain("Sqrt"))) == {}


def test_a_changed_shape_fails_under_any_bounds(tmp_path):
    result = outputs(tmp_path, chain("Transpose", "Neg"), chain("Identity", "Neg"), atol=1e9)
    assert verdict(result) == {"output_shape_changed": "error"}
    assert "[8, 4], but the source's is [4, 8]" in result.findings[0].message


def test_faulty_weights_do_not_pass_for_being_in_the_twin(tmp_path):
    broken = models.edit(models.dynamic(models.mlp()), "dense2.weight_quantized", lambda codes: codes[::-1])
    report = models.check(tmp_path, broken, models.mlp(), ["weights", "outputs"], run=RunSettings(True))
    assert verdict(report.step("outputs")).items() >= {("output_ruined", "error")}


def test_measures_agree_with_numpy():
    rng, difference = np.random.default_rng(0), Difference(Tolerance(rtol=0.1, atol=0.1))
    reference = rng.standard_normal((2, 300, 500))
    other = reference + 0.1 * rng.standard_normal(reference.shape)
    for pair in zip(reference, other, strict=True):
        difference.add(*pair)
    diff = np.abs(other - reference)
    assert (difference.max_diff, difference.mean_diff) == pytest.approx((diff.max(), diff.mean()))
    assert difference.sqnr == pytest.approx(20 * np.log10(np.linalg.norm(reference) / np.linalg.norm(diff)))
    assert difference.cosine == pytest.approx(
        np.vdot(reference, other) / np.linalg.norm(reference) / np.linalg.norm(other)
    )
    assert difference.top1 == np.mean(reference.argmax(-1) == other.argmax(-1))
    assert difference.not_close == np.count_nonzero(~np.isclose(other, reference, 0.1, 0.1))
