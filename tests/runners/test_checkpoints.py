"""Quantized checkpoints and GGUF files against one checkpoint, which transformers runs once for all of them."""

import shutil

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support import language_models as lm
from tests.support.running import message, verdict
from tests.support.tools import LLAMA, needs_llama, needs_torch
from validator.runners import worker

pytestmark = [needs_torch, needs_llama]
FITTING_SCALE = 8 / 127
VICTIM = "model.layers.2.mlp.down_proj"


def with_weight(name, factor):
    tensors = lm.weights()
    tensors[name] = (tensors[name] * np.float32(factor)).astype(checkpoints.BF16)
    return tensors


def off_by(factor):
    return lambda module: FITTING_SCALE * (factor if module == VICTIM else 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def results(folder):
    """Every config names code of its own, which would leave a file behind."""
    hooked = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    huge = with_weight(f"{VICTIM}.weight", 1e5)
    variants = {
        "8 bits": lm.quantized(folder / "8", **hooked),
        "4 bits": lm.quantized(folder / "4", 4),
        "own code": lm.quantized(folder / "own", model_type="own", architectures=["Model"], **hooked),
        "wrong block": lm.quantized(folder / "block", tensors=with_weight(f"{VICTIM}.weight", -8)),
        "float16": lm.quantized(folder / "half", dtype="float16"),
        "overflow": lm.quantized(folder / "overflow", tensors=huge, dtype="float16"),
        "calibrated": lm.quantized(folder / "calibrated", input_scale=off_by(1)),
        "narrow": lm.quantized(folder / "narrow", input_scale=off_by(1 / 100)),
        "wide": lm.quantized(folder / "wide", input_scale=off_by(100)),
        "Q4_0": lm.gguf(folder / "Q4_0.gguf", "Q4_0"),
        "rope": lm.gguf(folder / "rope.gguf", "Q4_0", {"llama.rope.freq_base": 9000.0}),
        "merges": lm.gguf(folder / "merges.gguf", keys={"tokenizer.ggml.merges": ["i n"]}),
        "plain turn": lm.gguf(folder / "turn.gguf", keys={"tokenizer.ggml.token_type": [3, 3] + [1] * 261}),
    }
    variants["no llama.cpp"] = (variants["Q4_0"], {"llama_cpp": folder / "8"})
    (folder / "fewer").mkdir()
    for name in ("llama-results", "llama-tokenize", "llama-server"):
        (folder / "fewer" / name).symlink_to(LLAMA / "bin" / name)
    far_off = lm.gguf(folder / "far.gguf", "Q4_0", {"llama.rope.freq_base": 1000.0})
    variants["no float copy"] = (far_off, {"llama_cpp": folder / "fewer"})
    source = lm.checkpoint(folder / "source", **hooked)
    (source / "own.py").write_text(f"open({str(folder / 'code ran')!r}, 'w')")
    for name in ("8", "own"):
        shutil.copy(source / "own.py", folder / name)
    return lm.run(variants, source)


@pytest.mark.parametrize("name", ["8 bits", "4 bits", "float16", "calibrated", "Q4_0"])
def test_a_sound_model_passes_with_its_figures(results, name):
    result = results[name]
    assert (verdict(result), result.reason) == ({}, None)
    assert 0 < result.facts["kl_standard_error"] < result.facts["kl_divergence"] / 4
    assert result.facts.get("first_departing_layer") is None


@pytest.mark.parametrize(
    ("name", "rule", "words"),
    [
        ("overflow", "output_not_finite", "declares float16, and a value in model.layers.2 passes 65,504"),
        ("narrow", "activation_range_clips", "without this range"),
        ("wide", "activation_range_too_wide", "without this range"),
        ("rope", "output_diverges", "transformers on the same weights"),
        ("no float copy", "output_diverges", "8-bit arithmetic"),
        ("merges", "runtime_tokens_differ", "the given text"),
        ("plain turn", "runtime_tokens_differ", "<|turn|>"),
    ],
)
def test_a_fault_fails_by_itself(results, name, rule, words):
    assert verdict(results[name]) == {rule: "error"}
    assert words in message(results[name], rule)


def test_a_wrong_range_is_named(results):
    assert [finding.subject for finding in results["narrow"].findings] == [f"{VICTIM}.input_scale"]


def test_the_block_that_departs_is_named(results):
    assert results["wrong block"].facts["first_departing_layer"] == "model.layers.2"
    assert verdict(results["wrong block"]) == {"output_ruined": "warning"}


def test_only_the_runtime_term_tells_a_small_fault_from_rounding(results):
    sound, faulty = results["Q4_0"].facts, results["rope"].facts
    assert faulty["kl_divergence"] == pytest.approx(sound["kl_divergence"], rel=0.3)
    assert faulty["runtime_kl_divergence"] > 1000 * sound["runtime_kl_divergence"]


def test_without_llama_cpp_the_weights_are_measured_and_the_step_is_not_done(results):
    result = results["no llama.cpp"]
    assert result.incomplete
    assert result.facts["kl_divergence"] == pytest.approx(results["Q4_0"].facts["kl_divergence"], rel=0.1)


def test_a_model_never_runs_its_own_code(results, folder):
    assert not (folder / "code ran").exists()
    assert results["own code"].skipped
    assert results["own code"].incomplete


def test_without_torch_nothing_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "find_spec", lambda name: None)
    variants = {"checkpoint": lm.quantized(tmp_path / "model"), "GGUF": lm.gguf(tmp_path / "model.gguf")}
    for result in lm.run(variants, lm.checkpoint(tmp_path / "source")).values():
        assert (result.ok, result.incomplete) == (None, True)
        assert "quantvet[torch]" in result.reason
