"""Calling the command in this process, and laying out files for it."""

import json
import subprocess
from pathlib import Path

from click.testing import CliRunner

from tests.support import models
from validator.cli import main

ROOT = Path(__file__).parents[2]
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 123456\n"


def quantvet(*words):
    """The result has `exit_code`, `stdout` and `stderr`."""
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def json_of(*words):
    result = quantvet(*words, "--format", "json")
    assert result.exit_code in (0, 1), result.stderr
    return json.loads(result.stdout)


def refusal(*words):
    """The one line that a wrong call prints."""
    result = quantvet(*words)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.output
    return result.stderr


def listed(*words):
    return {model["quantized"]: model["source"] for model in json_of("list", *words)["models"]}


def write(name, content=""):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def touch(*names):
    for name in names:
        write(name)


def sound_pair(source="model.onnx", quantized="model_int8.onnx", external=False):
    models.save(models.mlp(), Path(source), external)
    models.save(models.dynamic(models.mlp()), Path(quantized), external)


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *words], check=True, capture_output=True)


def commit_all():
    git("init", "-q")
    git("add", "-A")
    git("commit", "-qm", "Add files", "--no-verify")
