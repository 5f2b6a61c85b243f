"""`quantvet check`, exit codes, streams, `explain` and the library."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import validator
from tests.support import models
from tests.support.cli import LFS_POINTER, ROOT, json_of, quantvet, refusal, sound_pair, write
from validator.cli import check
from validator.rules.catalogue import all_rules

COMMAND = [sys.executable, str(ROOT / "entrypoint.py")]
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal, a pipe or a device")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GITHUB_ACTIONS", "NO_COLOR", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    sound_pair("fp32/model.onnx", "int8/model.onnx")


def verdicts(report):
    return {step["step"]: step["status"] for step in report["models"][0]["steps"]}


def python(code, *words, **options):
    return subprocess.run([sys.executable, "-c", code, *words], text=True, check=False, **options)


def test_a_sound_pair_passes_and_nothing_is_written():
    before = set(Path().rglob("*"))
    result = quantvet("check", "int8/model.onnx", "--source", "fp32/model.onnx", "--format", "json")
    assert (result.exit_code, result.stderr, set(Path().rglob("*"))) == (0, "", before)
    report = json.loads(result.stdout)
    assert [step for step, status in verdicts(report).items() if status != "ok"] == ["md5", "target", "outputs"]
    assert report == json_of("check") == validator.validate("int8/model.onnx", Path("fp32")).to_dict()


def test_a_lone_float_model_gets_integrity_only_but_a_copy_of_the_source_fails():
    assert [step for step, status in verdicts(json_of("check", "fp32")).items() if status != "skipped"] == ["integrity"]
    models.save(models.mlp(), Path("int8/model.onnx"))
    assert verdicts(json_of("check"))["fuzzy"] == "fail"
    assert json_of("check", "--ignore-rule", "quantization_did_not_run")["ok"]


def test_one_damaged_model_does_not_stop_the_others():
    write("a_int8.onnx", LFS_POINTER)
    result = quantvet("check", "--format", "json", "--output", "out/report.json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "1 of 2 models failed" in result.stderr
    assert [model["ok"] for model in json.loads(Path("out/report.json").read_text())["models"]] == [False, True]


def test_severities_come_from_the_config_and_strict_fails_warnings():
    write("fp32/a.txt")
    write("fp32/b.txt")
    assert not json_of("check")["ok"]
    assert json_of("check", "--ignore", "a.txt", "--ignore", "b.*")["ok"]
    write("ci.toml", "[rules]\nside_file_missing = { '*' = 'warning', 'a.*' = 'off' }")
    report = validator.validate("int8", config="ci.toml")
    found = [(found.subject, found.severity) for found in report.models[0].step("auxiliary").findings]
    assert (report.ok, found) == (True, [("b.txt", "warning")])
    assert not json_of("check", "--config", "ci.toml", "--strict")["ok"]


def test_only_new_faults_fail_against_a_baseline():
    write("fp32/old.txt")
    quantvet("check", "--format", "json", "--output", "base.json")
    assert not json_of("check", "--baseline", "base.json")["ok"]
    assert json_of("check", "--baseline", "base.json", "--fail-on", "new")["ok"]
    write("fp32/new.txt")
    assert not json_of("check", "--baseline", "base.json", "--fail-on", "new")["ok"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["chek"], "chek"),
        (["check", "--sorce", "x"], "--source"),
        (["check", "--format", "xml"], "xml"),
        (["check", "gone.onnx"], "gone.onnx does not exist"),
        (["check", ""], "is empty"),
        (["check", "*.gguf"], "*.gguf matches no"),
        (["check", "--source", "gone.onnx"], "gone.onnx does not exist"),
        (["check", "--config", "gone.toml"], "gone.toml cannot be read"),
        (["check", "--context", "fp32"], "fp32 cannot be read"),
        (["check", "--quant-config", "gone.json"], "gone.json is neither"),
        (["check", "--quant-config", "{"], "not valid JSON"),
        (["check", "--source-model-dir", "fp32/model.onnx"], "is not a folder"),
        (["check", "--ignore-rule", "file_htm"], "did you mean `file_html`?"),
        (["check", "--run", "--inputs", "gone"], "--inputs is gone"),
        (["check", "--rtol", "nan"], "--rtol must be at least 0"),
        (["check", "--min-cosine", "2"], "between -1 and 1"),
        (["check", "--min-sqnr", "20"], "--min-sqnr has no effect without --run"),
        (["check", "--fail-on", "new"], "needs --baseline"),
        (["check", "--output", "int8/model.onnx"], "--output"),
        (["check", "--output", "int8/model.onnx/report"], "cannot be written"),
        (["explain", "file_htm"], "did you mean `file_html`?"),
        (["self-test", "--libggml", "gone.so"], "gone.so"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_wrong_call_gets_one_sentence(words, message):
    assert message in refusal(*words)


def test_the_library_takes_settings_as_a_mapping():
    models.save(
        models.edit(models.dynamic(models.mlp()), "dense1.bias", lambda bias: bias + 1), Path("int8/model.onnx")
    )
    quant_config = {"exclude": ["*.bias"]}
    for config in (quant_config, {"models": [{"quantized": Path("int8"), "quant-config": quant_config}]}):
        assert validator.validate("int8", config=config).models[0].step("md5").ok is False


def test_the_library_raises_value_error_for_a_wrong_call():
    with pytest.raises(ValueError, match="does not exist"):
        validator.validate("gone.onnx")


def test_no_arguments_give_the_help_outside_a_workflow():
    result = quantvet()
    assert (result.exit_code, "self-test" in result.stderr) == (2, True)
    assert quantvet("--version").stdout.startswith(f"quantvet {validator.__version__} (")


def test_names_cannot_send_escapes_or_workflow_commands():
    line = refusal("check", "a\n::error::x\x1b[2J##[group]\u202e.onnx")
    assert line.rstrip("\n").isprintable() and "##[" not in line


def test_a_bug_keeps_its_traceback_and_exits_with_3(monkeypatch):
    def broken(*_):
        raise KeyError("\n::error::x")

    monkeypatch.setattr(check, "run_check", broken)
    result = quantvet("check")
    assert (result.exit_code, result.stdout) == (3, "")
    assert "Traceback" in result.stderr and "\n::" not in result.stderr


def test_explain_prints_a_section_of_the_manual():
    manual, index = quantvet("explain", "--all").stdout, quantvet("explain").stdout
    section = quantvet("explain", "file_html").stdout
    assert section.startswith("### file_html\n\n**Error.** An HTML page") and section in manual
    assert [line.split()[0] for line in index.splitlines()] == list(all_rules())
    assert manual.count("\n### ") == len(all_rules())


def test_a_check_imports_little_and_only_the_command_limits_threads():
    code = (
        "import atexit, os, sys, validator\n"
        "heavy = {'onnx', 'ml_dtypes', 'rich', 'github', 'gguf', 'yaml', 'regex', 'onnxruntime'}\n"
        "atexit.register(lambda: print(heavy & set(sys.modules), os.environ.get('OPENBLAS_NUM_THREADS')))\n"
    )
    command = python(code + "from validator.cli import main; main()", "check", capture_output=True)
    library = python(code + "heavy -= {'onnx', 'ml_dtypes'}; assert validator.validate('int8').ok", capture_output=True)
    assert (command.returncode, command.stdout.splitlines()[-1]) == (0, "set() 1")
    assert (library.returncode, library.stdout) == (0, "set() None\n")


def test_a_model_without_side_files_loads_nothing_that_compares_them():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from validator.cli import main; main()"
    sound_pair("flat/model.onnx", "flat/model_int8.onnx")
    done = python(code, "check", "flat", capture_output=True)
    modules = set(done.stdout.splitlines()[-1].split())
    unneeded = {"text.compare", "text.child", "system.children", "loaders.transformers", "architectures.links"}
    assert (done.returncode, "validator.weights.step" in modules) == (0, True)
    assert modules.isdisjoint(f"validator.{name}" for name in unneeded)


def test_a_sound_model_in_its_own_folder_loads_no_tokenizer_and_evaluates_no_operator():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from validator.cli import main; main()"
    sound_pair("float/model.onnx", "int8/model.onnx")
    done = python(code, "check", "int8/model.onnx", "--source", "float/model.onnx", capture_output=True)
    modules = set(done.stdout.splitlines()[-1].split())
    needed = {"steps.auxiliary.meaning", "formats.onnx.equivalence.comparison"}
    unneeded = {"text.tokenizer", "loaders.transformers", "formats.onnx.equivalence.evaluation"}
    assert (done.returncode, {name for name in needed | unneeded if f"validator.{name}" in modules}) == (0, needed)


def test_an_ascii_locale_crashes_nothing():
    write("größe_int8.onnx")
    write("quantvet.toml", "[[models]]\nquantized = 'größe_int8.onnx'")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run([*COMMAND, "check"], env=ascii_only, capture_output=True, check=False)
    assert (done.returncode, done.stderr, b"file_empty" in done.stdout) == (1, b"", True)


@posix_only
def test_a_closed_pipe_leaves_the_verdict_alone():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "check"], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_gets_one_sentence():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "check"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n"), "No space left" in done.stderr) == (2, 1, True)


@posix_only
def test_ctrl_c_ends_cleanly_and_writes_no_report():
    os.mkfifo("slow.json")
    words = [*COMMAND, "check", "--quant-config", "slow.json", "--output", "report.txt"]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    # Opening the pipe returns once the command waits for its contents.
    with (
        subprocess.Popen(words, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process,
        open("slow.json", "w"),
    ):
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == ("quantvet: Interrupted.", 130)
    assert not os.path.exists("report.txt")


@posix_only
def test_a_terminal_gets_progress_while_work_is_long_and_then_colour():
    os.mkfifo("slow.json")
    screen, terminal = os.openpty()
    words = [*COMMAND, "check", "--quant-config", "slow.json"]
    with subprocess.Popen(words, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        while b"finding models" not in shown:
            shown += os.read(screen, 4096)
        Path("slow.json").write_text("{}")
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0
    assert b"\x1b[" in shown[shown.index(b"1 of 1 models passed") - 40 :]
    assert "\x1b" not in quantvet("check").stdout
