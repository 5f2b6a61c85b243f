"""`quantvet torch` and `quant_validation`: Quark's flags, arguments and keys, with our verdicts."""

import json
import shutil
from pathlib import Path

import pytest

import quant_validation as functions
from tests.support.checkpoints import FIXTURES, edit_config, edit_tensors
from tests.support.cli import quantvet

CONFIGS = ("--original-config", "source/config.json", "--quantized-config", "model/config.json")
MD5 = ("md5", "--source-model-dir", "source", "--output-model-dir", "model", "--quant-config")
AUXILIARY = ("auxiliary", "--source-model-dir", "source", "--quantized-model-dir", "model")


@pytest.fixture(autouse=True)
def pair(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "source", tmp_path / "source")
    shutil.copytree(FIXTURES / "quark_int4", tmp_path / "model")
    monkeypatch.chdir(tmp_path)


def run(*words):
    result = quantvet("torch", *words)
    assert all(line.startswith("[quant-validation][") for line in result.stderr.splitlines())
    return result.exit_code, json.loads(result.stdout)


def test_fuzzy_prints_a_list_of_patterns():
    code, printed = run("fuzzy", "--model-path", "model")
    assert code == 0
    assert {"pattern": "model.layers.*.mlp.up_proj.weight", "dtype_counts": {"I32": 1}} in printed
    assert printed == functions.get_fuzzy_tensor_names("model/model.safetensors")


def test_fuzzy_fails_a_float_checkpoint_and_still_lists_it():
    code, printed = run("fuzzy", "--model-path", "source")
    assert code == 1
    assert printed == functions.get_fuzzy_tensor_names("source")


def test_fuzzy_raises_where_it_has_no_list():
    Path("model/model.safetensors").write_bytes(b"broken")
    for path in ("model", "absent"):
        with pytest.raises(ValueError, match=path):
            functions.get_fuzzy_tensor_names(path)
    assert run("fuzzy", "--model-path", "model") == (1, [])
    assert run("fuzzy", "--model-path", "absent") == (2, [])


def test_auxiliary():
    Path("source/tokenization.py").write_text("one")
    Path("model/tokenization.py").write_text("another")
    code, printed = run(*AUXILIARY)
    assert printed == functions.check_auxiliary_files_copied("source", "model")
    assert (code, printed["mismatched_files"]) == (1, [{"path": "tokenization.py", "reason": "size_mismatch"}])
    assert run(*AUXILIARY, "--ignore", "*.md", "*.py")[0] == 0


def test_config_compares_by_meaning():
    edit_config("model", transformers_version="4.0.0", torch_dtype="float16")
    code, printed = run("config", *CONFIGS)
    assert printed == functions.check_config_json_equal_except_quantization("source/config.json", "model/config.json")
    assert (code, printed["ignored_key_names"], printed["mismatches"]) == (0, ["quantization_config"], [])
    assert (printed["original_config_path"], printed["quantized_config_path"]) == CONFIGS[1::2]


def test_config_takes_keys_to_ignore():
    edit_config("model", rms_norm_eps=0.1)
    code, printed = run("config", *CONFIGS)
    assert (code, printed["mismatch_count"]) == (1, 1)
    assert "rms_norm_eps" in printed["mismatches"][0]
    assert run("config", *CONFIGS, "--ignore-key-name", "rms_norm_eps")[0] == 0
    code, printed = run("config", *CONFIGS, "--ignore-key-name", "rms_norm_eps", "--replace-default-ignores")
    assert (code, printed["ignored_key_names"]) == (1, ["rms_norm_eps"])


def test_config_reports_a_file_that_does_not_parse():
    Path("model/config.json").write_text("{")
    code, printed = run("config", *CONFIGS)
    assert (code, printed["ok"]) == (1, False)


@pytest.mark.parametrize("config", [{"exclude": ["lm_head"]}, {"exclude_layers_name": ["*head*"]}, {}])
def test_md5(config):
    code, printed = run(*MD5, json.dumps(config))
    assert printed == functions.check_non_quantized_tensors_md5_unchanged("source", "model", config)
    assert (code, printed["matched_samples"]) == (0, ["lm_head.weight"])

    with edit_tensors("model") as tensors:
        tensors["lm_head.weight"][0, 0] = 1
    code, printed = run(*MD5, json.dumps(config))
    assert (code, [row["reason"] for row in printed["mismatches"]]) == (1, ["md5_mismatch"])


def test_md5_fails_rules_that_match_nothing():
    assert run(*MD5, '{"exclude": ["nothing"]}')[0] == 1


def test_self_test(capsys):
    result = quantvet("torch", "self-test")
    assert (result.exit_code, result.stdout) == (0, "exported symbols self-test (__all__): ok\n")
    assert functions.run_selftest() == 0
