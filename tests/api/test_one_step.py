"""The commands and functions that run one step, under Quark's names."""

import json
from pathlib import Path

import pytest

import quant_validation_onnx as functions
from tests.support import models
from tests.support.cli import json_of, quantvet, sound_pair, touch, write

SOURCE, MODEL, CONFIG = "fp32/model.onnx", "int8/model.onnx", {"exclude": ["*.bias"]}
CALLS = {
    "fuzzy": (functions.get_fuzzy_node_op_summary, {"model_path": MODEL}),
    "auxiliary": (functions.check_auxiliary_files_copied, {"source_model_dir": "fp32", "quantized_model_dir": "int8"}),
    "metadata": (
        functions.check_model_metadata_equal_except_quantization,
        {"source_model_path": SOURCE, "quantized_model_path": MODEL},
    ),
    "md5": (
        functions.check_non_quantized_initializers_md5_unchanged,
        {"source_model_path": SOURCE, "output_model_path": MODEL, "quant_config": CONFIG},
    ),
}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sound_pair(SOURCE, MODEL)


def both(step, **changes):
    """Call the command and the function, see that they agree, and return the exit code and the object."""
    function, arguments = CALLS[step]
    arguments = arguments | changes
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    result = quantvet(step, *(f"--{key.replace('_', '-')}={text}" for key, text in texts.items()))
    printed = json.loads(result.stdout)
    assert printed == function(**arguments)
    assert printed.keys() >= function(**CALLS[step][1] | {next(iter(arguments)): "gone"}).keys()
    assert result.stderr and all(line.startswith("[quant-validation-onnx][") for line in result.stderr.splitlines())
    return result.exit_code, printed


def in_check(step):
    steps = json_of("check", "--quant-config", json.dumps(CONFIG))["models"][0]["steps"]
    return next(each for each in steps if each["step"] == step)


@pytest.mark.parametrize("step", CALLS)
def test_a_step_is_a_view_of_check(step):
    code, printed = both(step)
    assert (code, printed["ok"], printed["errors"]) == (0, True, [])
    facts = in_check(step)["facts"]
    assert facts.items() <= printed.items()

    broken = models.edit(models.mlp(), "dense1.bias", lambda bias: bias + 1)
    broken.graph.output[0].name = broken.graph.node[-1].output[0] = "renamed"
    models.save(broken, Path(MODEL))
    write("fp32/tokenizer.json", "{}")
    code, printed = both(step)
    assert (code, printed["ok"], bool(printed["errors"]), in_check(step)["ok"]) == (1, False, True, False)


@pytest.mark.parametrize("step", CALLS)
def test_a_wrong_path_is_reported_in_the_object_too(step):
    code, printed = both(step, **{next(iter(CALLS[step][1])): "gone"})
    assert (code, printed["ok"], "gone" in printed["errors"][0]) == (2, False, True)


@pytest.mark.parametrize("step", ["fuzzy", "metadata", "md5"])
def test_an_unreadable_model_fails_and_is_not_called_skipped(step):
    write(MODEL)
    code, printed = both(step)
    assert (code, "skipped" in printed, printed["errors"][0].split(":")[0]) == (1, False, "file_empty")


def test_a_skipped_step_says_why():
    for step, changes in (("md5", {"quant_config": {}}), ("auxiliary", {"source_model_dir": "int8"})):
        code, printed = both(step, **changes)
        assert (code, printed["ok"], printed["skipped"], bool(printed["reason"])) == (0, True, True, True)


def test_ignore_takes_any_number_of_globs():
    touch("fp32/a.md", "fp32/b.txt", "fp32/c.csv")
    folders = ["--source-model-dir", "fp32", "--quantized-model-dir", "int8"]
    for words, missing in ((["--ignore"], 3), (["--ignore", "*.md", "b.*"], 1), (["--ignore=a*", "--ignore", "c*"], 1)):
        assert json.loads(quantvet("auxiliary", *words, *folders).stdout)["missing_file_count"] == missing


def test_a_missing_flag_is_tagged():
    result = quantvet("fuzzy")
    assert (result.exit_code, result.stderr) == (2, "[quant-validation-onnx][usage] Missing option '--model-path'.\n")


def test_self_test_passes():
    result = quantvet("self-test")
    assert (result.exit_code, result.stdout) == (0, "exported symbols self-test (__all__): ok\n"), result.stderr


def test_self_test_notices_a_step_that_catches_nothing(monkeypatch):
    monkeypatch.setattr("validator.steps.auxiliary.contents.same_bytes", lambda *_: True)
    monkeypatch.setattr("validator.cli.selftest.find_spec", lambda _: None)
    result = quantvet("self-test")
    assert (result.exit_code, result.stdout) == (1, "exported symbols self-test (__all__): FAIL\n")
    assert "outputs was not tested" in result.stderr
