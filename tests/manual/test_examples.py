"""Every example of the user's pages works as it is written."""

import re
import shlex

import pytest

from tests.manual.pages import FOR_USERS, blocks, name_of
from tests.support.cli import ROOT, json_of, quantvet, write
from tests.support.tools import needs_llama

pytestmark = pytest.mark.usefixtures("workspace")


def examples(*languages):
    return [
        pytest.param(code, id=f"{name_of(page)}-{number}", marks=[needs_llama] if "gguf --run" in code else [])
        for page in FOR_USERS
        for number, code in enumerate(blocks(page, *languages), 1)
    ]


def run(line):
    program, *words = shlex.split(line, comments=True)
    assert program == "quantvet"
    return quantvet(*words)


@pytest.mark.parametrize("script", examples("sh"))
def test_each_command_succeeds(script):
    for line in script.splitlines():
        result = run(line)
        assert result.exit_code == 0 and "PARTIAL" not in result.stdout, f"{line}\n{result.output}"


@pytest.mark.parametrize("session", examples("console"))
def test_each_command_prints_what_is_shown(session, monkeypatch):
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", session.replace("\\\n", "")):
        if command.startswith("cd "):
            monkeypatch.chdir(ROOT / command.removeprefix("cd "))
        elif not command.startswith("pip "):
            result = run(command)
            # The manual wraps long lines, and writes ... for what it leaves out.
            pattern = ".*".join(re.escape(" ".join(piece.split())) for piece in shown.split("..."))
            assert re.fullmatch(pattern, " ".join(result.stdout.split())), result.output
            assert result.exit_code == ("FAILED" in shown)


@pytest.mark.parametrize("config", examples("toml"))
def test_each_config_is_taken(config):
    write("quantvet.toml", config)
    report = json_of("check", "int8", "Llama-W4A16")
    assert len(report["models"]) == 2
    # No tiny model divides among four GPUs.
    assert report["status"] == ("failed" if "tensor-parallel" in config else "success"), report["evidence"]


@pytest.mark.parametrize("program", examples("python"))
def test_each_program_runs(program):
    assert "assert " in program
    exec(program, {})
