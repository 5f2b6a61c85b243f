"""`fuzzy`, `metadata`, `md5` and `invariants` on GGUF files."""

import gguf
import numpy as np
import pytest

from tests.support import gguf_models as g
from validator.settings import QuantConfig


def test_fuzzy_gives_types_by_pattern_and_bits(tmp_path):
    tensors = g.weights()
    tensors["blk.1.ffn_up.weight"] = (gguf.quantize(tensors[g.UP], g.Type.Q8_0), "Q8_0")
    del tensors[g.NORM]
    facts = g.facts(g.check(g.write(tmp_path / "q.gguf", tensors, "Q4_0", {"general.file_type": 2})), "fuzzy")
    assert facts["scheme"] == "GGUF Q4_0 (80% Q4_0, 20% Q8_0)"
    assert facts["initializer_patterns_mixed_dtype"] == 1


def test_a_copy_of_the_source_is_not_quantized(tmp_path):
    path, source = g.pair(tmp_path, "F16")
    assert g.said(g.check(path, source)) == {("quantization_did_not_run", path.as_posix())}
    assert g.said(g.check(path)) == set()
    path, _ = g.pair(tmp_path, "F16", {"general.file_type": 15})
    assert "Q4_K_M" in g.message(g.check(path), "quantization_did_not_run")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("llama.attention.layer_norm_rms_epsilon", 0.5, "it is 0.5, but 9.99999975e-06"),
        ("llama.context_length", 64.0, "FLOAT32, but UINT32"),
    ],
)
def test_a_key_that_runtimes_act_on_must_stay(tmp_path, key, value, words):
    report = g.check(*g.pair(tmp_path, keys={key: value}))
    assert g.said(report) == {("gguf_metadata_changed", key)}
    assert words in g.message(report, "gguf_metadata_changed")
    assert g.facts(report, "metadata")["mismatch_count"] == 1


def test_keys_that_tools_and_publishers_add_are_fine(tmp_path):
    keys = {"general.file_type": 7, "general.quantization_version": 2, "quantize.imatrix.file": "i", "split.count": 0}
    assert g.said(g.check(*g.pair(tmp_path, keys={**keys, "general.quantized_by": "someone"}))) == set()
    report = g.check(*g.pair(tmp_path, keys={"general.name": "other"}))
    assert (report.ok, g.said(report)) == (True, {("gguf_description_changed", "general.name")})


def excluding(*globs):
    return {"quant_config": QuantConfig(exclude=globs)}


def test_md5_follows_the_exclude_globs(tmp_path):
    path, source = g.pair(tmp_path)
    report = g.check(path, source, **excluding("*_norm"))
    assert (g.said(report), g.facts(report, "md5")["matched_samples"]) == (set(), [g.NORM])
    assert g.said(g.check(path, source, **excluding("output", "lm_head"))) == {
        ("excluded_tensor_quantized", g.OUTPUT),
        ("exclude_rule_unused", "lm_head"),
    }
    assert g.said(g.check(path, source, **excluding("lm_head"))) == {("exclude_rules_match_nothing", "quant config")}
    g.blocks(path, g.NORM)[5, 0] ^= 1
    report = g.check(path, source, **excluding("*_norm"))
    assert g.said(report) == {("excluded_tensor_changed", g.NORM), ("tensor_changed", g.NORM)}
    assert g.facts(report, "md5")["mismatches"][0]["reason"] == "md5_mismatch"


def test_md5_of_a_tensor_that_is_gone_or_cut_off(tmp_path):
    path, source = g.pair(tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    assert ("excluded_tensor_unreadable", g.NORM) in g.said(g.check(path, source, **excluding("*_norm")))
    g.write(path, {name: values for name, values in g.weights().items() if name != g.NORM}, "Q8_0")
    assert g.said(g.check(path, source, **excluding("*_norm"))) == {
        ("excluded_tensor_missing", g.NORM),
        ("tensor_missing", g.NORM),
    }


def test_a_scale_that_is_not_finite_needs_no_source(tmp_path):
    path, _ = g.pair(tmp_path, "Q4_1")
    g.blocks(path, g.UP)[9, 2:4] = (0x00, 0x7C)
    report = g.check(path)
    assert g.said(report) == {("gguf_scale_not_finite", g.UP)}
    assert "block 9 (row 1, columns 32 to 63)" in g.message(report, "gguf_scale_not_finite")


def test_overflow_in_a_conversion_and_any_nan_are_errors_but_an_inherited_infinity_is_not(tmp_path):
    tensors = g.weights()
    tensors[g.UP][0, 0] = 1e6
    tensors[g.NORM][3] = -np.inf
    tensors[g.GATE][1, 1] = np.nan
    report = g.check(g.write(tmp_path / "q.gguf", tensors), g.write(tmp_path / "source.gguf", tensors, "F32"))
    assert {(f.rule, f.subject, f.severity) for f in report.models[0].findings} == {
        ("gguf_value_not_finite", g.UP, "error"),
        ("gguf_value_not_finite", g.GATE, "error"),
        ("gguf_value_not_finite", g.NORM, "warning"),
    }
