"""Pairing by content, when names fail."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import gguf_models as g
from tests.support import models
from tests.support.checkpoints import FIXTURES
from tests.support.cli import LFS_POINTER, json_of, listed, quantvet, write
from tests.support.layouts import checkpoint
from validator.plan import contents

QUANTIZERS = {
    "dynamic": models.dynamic,
    "static": models.static,
    "qoperator": lambda model: models.static(model, quant_format="QOperator", per_channel=True),
    "nbits": models.nbits,
    "bnb4": models.bnb4,
}


def save(model, name):
    return models.save(model, Path(name))


def moved(values, share, seed=0):
    noise = np.random.default_rng(seed).standard_normal(values.shape)
    return (values + share * values.std() * noise).astype(values.dtype)


def tuned(share, suffixes=("weight", "bias")):
    model = models.mlp()
    for name in [tensor.name for tensor in model.graph.initializer if tensor.name.endswith(suffixes)]:
        models.edit(model, name, lambda values: moved(values, share))
    return model


def reason(model):
    return json_of("list", model)["models"][0]["reason"]


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_the_source_is_found_among_models_of_the_same_shape(quantizer):
    save(QUANTIZERS[quantizer](models.mlp()), "out/small.onnx")
    save(models.mlp(), "a/net.onnx")
    save(models.mlp(seed=1), "a/other.onnx")
    save(tuned(0.02), "a/tuned.onnx")
    save(models.cnn(), "a/cnn.onnx")
    assert listed("out") == {"out/small.onnx": "a/net.onnx"}
    Path("a/net.onnx").unlink()
    assert listed("out") == {"out/small.onnx": None}


def test_the_report_says_so_and_init_writes_the_source():
    save(models.dynamic(models.mlp()), "x_int8.onnx")
    save(models.mlp(), "y.onnx")
    report = json_of("check")
    (model,) = report["models"]
    assert (report["status"], model["origin"]["source_found"].startswith("by its content")) == ("success", True)
    quantvet("init")
    assert 'source = "y.onnx"' in Path("quantvet.toml").read_text()


def test_a_model_with_a_damaged_tensor_still_finds_its_source_and_fails():
    quantized = models.edit(models.dynamic(models.mlp()), "dense2.weight_quantized", lambda codes: codes[::-1])
    save(quantized, "x_int8.onnx")
    save(models.mlp(), "renamed.onnx")
    (model,) = json_of("check")["models"]
    assert (model["source"], model["ok"]) == ("renamed.onnx", False)


def test_matrices_that_moved_by_more_than_rounding_are_another_model():
    save(models.dynamic(models.mlp()), "x_int8.onnx")
    save(tuned(0.1, suffixes="dense2.weight"), "merged_lora.onnx")
    assert listed("x_int8.onnx") == {"x_int8.onnx": None}


@pytest.mark.parametrize("quantizer", ["dynamic", "nbits"])
def test_a_model_whose_rows_and_columns_were_all_rescaled(quantizer):
    def deep(seed=0):
        return models.mlp(seed, widths=(64,) * 9)

    equalized = deep()
    for index, factor in enumerate(np.random.default_rng(0).uniform(0.5, 2, (7, 64)), 1):
        for name in (f"dense{index}.weight", f"dense{index}.bias"):
            models.edit(equalized, name, factor.__rmul__)
        models.edit(equalized, f"dense{index + 1}.weight", factor[:, None].__rtruediv__)
    save(QUANTIZERS[quantizer](equalized), "out/small.onnx")
    save(deep(), "a/net.onnx")
    save(deep(seed=1), "a/other.onnx")
    assert listed("out") == {"out/small.onnx": "a/net.onnx"}


@pytest.mark.parametrize(
    "name", ["cnn_quark_mxfp4", "cnn_quark_bf16", "transformer_nncf", "transformer_quark_smoothquant"]
)
def test_what_real_tools_equalized_or_smoothed(name):
    fixtures = FIXTURES.parent / "quantizers"
    shutil.copy(fixtures / f"{name}.onnx", "small_int8.onnx")
    shutil.copy(fixtures / f"{name.partition('_')[0]}.onnx", "net.onnx")
    assert listed("small_int8.onnx") == {"small_int8.onnx": "net.onnx"}


def test_equal_biases_alone_do_not_make_a_source():
    save(models.dynamic(models.mlp()), "x_int8.onnx")
    save(tuned(10, suffixes="weight"), "retrained.onnx")
    assert listed("x_int8.onnx") == {"x_int8.onnx": None}


def test_two_that_fit_are_both_named():
    save(models.nbits(models.mlp()), "x_q4.onnx")
    save(models.mlp(), "one.onnx")
    save(tuned(0.005, suffixes="weight"), "two.onnx")
    assert reason("x_q4.onnx") == "it could be one.onnx or two.onnx; name one with --source or in quantvet.toml"


def test_the_same_weights_behind_other_inputs_are_another_model():
    save(models.dynamic(models.mlp()), "x_int8.onnx")
    with_past = models.mlp()
    with_past.graph.input[0].name = with_past.graph.node[0].input[0] = "past"
    save(with_past, "with_past.onnx")
    save(models.mlp(), "plain.onnx")
    assert listed("x_int8.onnx") == {"x_int8.onnx": "plain.onnx"}


def test_of_float32_and_float16_the_finer_is_taken():
    save(models.dynamic(models.mlp()), "x_int8.onnx")
    save(models.float16(models.mlp()), "a.onnx")
    save(models.mlp(), "b.onnx")
    assert listed("x_int8.onnx") == {"x_int8.onnx": "b.onnx"}
    assert reason("x_int8.onnx").endswith("a.onnx holds the same values")


@pytest.mark.parametrize("name", ["m-Q4_0.gguf", "unrelated-Q4_0.gguf"])
def test_of_f16_and_bf16_one_is_taken(name):
    g.write(Path(name), g.weights(), "Q4_0")
    for kind in ("BF16", "F16"):
        g.write(Path(f"m-{kind}.gguf"), g.weights(), kind)
    assert listed(name) == {name: "m-F16.gguf"}


def test_namesakes_that_are_one_model_serve_even_a_ruined_file():
    g.write(Path("m-Q4_0.gguf"), g.weights(seed=1), "Q4_0")
    for kind in ("BF16", "F16"):
        g.write(Path(f"m-{kind}.gguf"), g.weights(), kind)
    assert not json_of("check", "m-Q4_0.gguf")["ok"]


def test_of_namesakes_that_differ_the_one_that_fits_is_taken():
    g.write(Path("m-Q8_0.gguf"), g.weights(), "Q8_0")
    g.write(Path("m-F16.gguf"), g.weights(seed=1))
    g.write(Path("m-F32.gguf"), g.weights(), "F32")
    assert listed("m-Q8_0.gguf") == {"m-Q8_0.gguf": "m-F32.gguf"}


def test_a_gguf_file_finds_a_checkpoint_despite_permuted_rows_and_shifted_norms():
    weights = g.weights()
    checkpoint("one", weights)
    checkpoint("two", g.weights(seed=1))
    interleaved = weights[g.UP].reshape(2, 16, -1).swapaxes(0, 1).reshape(32, -1)
    g.write(Path("x-Q4_0.gguf"), {**weights, g.UP: interleaved, g.NORM: weights[g.NORM] + 1}, "Q4_0")
    assert listed("x-Q4_0.gguf") == {"x-Q4_0.gguf": "one"}


def test_an_onnx_file_finds_a_checkpoint_but_prefers_its_own_format():
    save(models.nbits(models.mlp()), "x_q4.onnx")
    checkpoint("weights", shards=2)
    assert listed() == {"x_q4.onnx": "weights"}
    save(models.mlp(), "export/y.onnx")
    assert listed("x_q4.onnx") == {"x_q4.onnx": "export/y.onnx"}


def test_folded_batch_norm_does_not_hide_the_source():
    save(models.static(models.preprocessed(models.cnn(batch_norm=True)), per_channel=True), "x_int8.onnx")
    save(models.cnn(batch_norm=True), "y.onnx")
    assert listed() == {"x_int8.onnx": "y.onnx"}


@pytest.mark.parametrize("method", ["ct_w4a16", "ct_awq", "ct_smoothquant", "ct_nvfp4", "gptq", "awq", "bnb_nf4"])
def test_a_quantized_checkpoint_finds_its_float_one(method):
    shutil.copytree(FIXTURES / method, "small")
    shutil.copytree(FIXTURES / "source", "big")
    assert listed() == {"small": "big"}


def test_skipped_folders_hold_no_candidates_and_an_unreadable_one_is_named():
    save(models.dynamic(models.mlp()), "out/x_int8.onnx")
    save(models.mlp(), "tests/y.onnx")
    write("quantvet.toml", "skip = 'tests'")
    write("z.onnx", LFS_POINTER)
    assert reason("out").endswith("by name or by content, and z.onnx cannot be read")


def test_values_that_are_not_finite_fit_nothing_and_warn_of_nothing():
    g.write(Path("x-Q8_0.gguf"), g.weights(), "Q8_0")
    g.write(Path("y.gguf"), {name: values * np.float32("inf") for name, values in g.weights().items()}, "F32")
    result = quantvet("list", "x-Q8_0.gguf")
    assert ("no source" in result.stdout, result.stderr) == (True, "")


@pytest.mark.parametrize("quantizer", ["dynamic", "nbits", "bnb4"])
def test_among_many_candidates_each_model_is_fitted_to_its_own_only(quantizer, monkeypatch):
    for seed in range(8):
        save(models.mlp(seed=seed), f"floats/{seed}.onnx")
        save(QUANTIZERS[quantizer](models.mlp(seed=seed)), f"out/net{seed}.onnx")
    fits = []
    monkeypatch.setattr(contents, "fit", lambda *both, fit=contents.fit: fits.append(both) or fit(*both))
    assert listed("out") == {f"out/net{seed}.onnx": f"floats/{seed}.onnx" for seed in range(8)}
    assert len(fits) <= 2 * 8
