"""The hook, under the real pre-commit."""

import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import chdir
from pathlib import Path

import pytest
import yaml

from tests.support import models
from tests.support.cli import LFS_POINTER, ROOT, commit_all, git, sound_pair, write

SHIPPED = (
    ".pre-commit-hooks.yaml",
    "hatch_build.py",
    "pyproject.toml",
    "README.md",
    "LICENSE",
    "quant_validation.py",
    "quant_validation_onnx.py",
)


@pytest.fixture(scope="module")
def hook_repository(tmp_path_factory):
    """What a user's pre-commit would clone, with any uncommitted work in it."""
    folder = tmp_path_factory.mktemp("quantvet")
    shutil.copytree(ROOT / "validator", folder / "validator", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in SHIPPED:
        shutil.copy(ROOT / name, folder)
    with chdir(folder):
        commit_all()
    return folder


@pytest.fixture(scope="module")
def pre_commit(tmp_path_factory):
    # pre-commit installs quantvet itself, but borrows the dependencies from here, so no test needs a network.
    environment = os.environ | {
        "PRE_COMMIT_HOME": str(tmp_path_factory.mktemp("pre-commit")),
        "PYTHONPATH": sysconfig.get_path("purelib"),
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
        "PIP_NO_COMPILE": "0",
        "PIP_NO_DEPS": "1",
    }

    def run(*words):
        command = [sys.executable, "-m", "pre_commit", *map(str, words)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    return run


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch, hook_repository):
    monkeypatch.chdir(tmp_path)
    revision = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=hook_repository, text=True).strip()
    config = {"repos": [{"repo": str(hook_repository), "rev": revision, "hooks": [{"id": "quantvet"}]}]}
    write(".pre-commit-config.yaml", yaml.safe_dump(config))
    commit_all()


def stage_sound_models():
    models.save(models.cnn(), Path("lone/model.onnx"))
    sound_pair("pair/model.onnx", "pair/model_int8.onnx", external=True)
    git("add", "-A")


def damage_external_data():
    data = Path("pair/model_int8.onnx.data")
    data.write_bytes(bytes(2048) + data.read_bytes()[2048:])
    git("add", "-A")


def test_try_repo_passes_a_lone_float_model_and_a_sound_pair(pre_commit, hook_repository):
    stage_sound_models()
    done = pre_commit("try-repo", hook_repository, "quantvet", "--verbose")
    assert done.returncode == 0, done.stdout
    assert "1 of 1 models passed" in done.stdout


def test_try_repo_blocks_a_broken_pair_a_pointer_and_damaged_external_data(pre_commit, hook_repository):
    stage_sound_models()
    commit_all()
    write("pointer/model.onnx", LFS_POINTER)
    for name in ("copy/model.onnx", "copy/model_quantized.onnx"):
        models.save(models.mlp(), Path(name))
    damage_external_data()
    done = pre_commit("try-repo", hook_repository, "quantvet")
    assert done.returncode == 1
    for words in ("3 of 3 models failed", "file_lfs_pointer", "quantization_did_not_run", "weight_mismatch"):
        assert words in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (damage_external_data, "weight_mismatch"),
        (lambda: git("rm", "-q", "pair/model_int8.onnx.data"), "external_data_missing"),
        (lambda: (write("--strict_int8.onnx"), git("add", "-A")), "file_empty"),
    ],
    ids=["damaged data", "deleted data", "a name like a flag"],
)
def test_a_commit_of_one_file_is_blocked(pre_commit, change, rule):
    stage_sound_models()
    commit_all()
    change()
    done = pre_commit("run")
    assert (done.returncode, rule in done.stdout) == (1, True), done.stdout


def test_an_old_fault_does_not_block_other_commits(pre_commit):
    write("model_int8.onnx", LFS_POINTER)
    commit_all()
    write("README.md", "Models")
    git("add", "-A")
    assert pre_commit("run").returncode == 0
    assert pre_commit("run", "--all-files").returncode == 1


def test_both_hooks_are_valid_and_run_the_same_command(pre_commit):
    assert pre_commit("validate-manifest", ROOT / ".pre-commit-hooks.yaml").returncode == 0
    python, docker = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    differing = {key for key in python | docker if python.get(key) != docker.get(key)}
    assert differing == {"id", "description", "language", "additional_dependencies"}
