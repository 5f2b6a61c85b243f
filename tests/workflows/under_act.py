"""The example workflows under `act`. Each job installs the Action, so only `make test-workflows` runs them.

An example is changed in two ways: it uses the composite variant, which needs no Docker, and runs one job at a time.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.plan.conftest import in_a_workspace  # noqa: F401
from tests.support import gguf_models as g
from tests.support.cli import ROOT, commit_all, json_of, quantvet, sound_pair, write
from tests.support.github_stand_in import TOKEN, StandIn
from tests.support.tools import LLAMA

ACTIONS = Path(__file__).with_name("actions")
PULL_REQUEST = {"pull_request": {"number": 7, "base": {"sha": "b2" * 20}, "head": {"sha": "a1" * 20}}}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The folder that the stand-ins share. It has the project as git would give it."""
    folder = tmp_path_factory.mktemp("stand-ins")
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard", ":!tests"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.splitlines()):
        write(folder / "quantvet" / name, (ROOT / name).read_bytes())
    return folder


@pytest.fixture
def github():
    with closing(StandIn()) as stand_in:
        yield stand_in


@pytest.fixture
def act(stand_ins, github, hub, tmp_path):
    shutil.rmtree(stand_ins / "artifacts", ignore_errors=True)

    def run(example, event, payload):
        text = (ROOT / "examples/workflows" / example).read_text()
        text = re.sub(r"quantvet@\S+", "quantvet/composite@main", text)
        text = text.replace("fail-fast: false", "fail-fast: false\n      max-parallel: 1")
        write(".github/workflows/example.yml", text)
        commit_all()
        used = {*re.findall(r"actions/([\w-]+)@(v\d+)", text + (ROOT / "composite/action.yml").read_text())}
        places = [f"actions/{name}@{version}={ACTIONS / name}" for name, version in used if name != "checkout"]
        variables = {"STAND_INS": stand_ins, "REAL_PYTHON": sys.executable, "GITHUB_REPOSITORY": "team/models"}
        variables |= {"GITHUB_API_URL": github.url, "HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "home"}
        variables["CC"] = "false"  # compiling the kernels in each job would take longer than the rest
        words = [
            *(LLAMA / "bin/act", event, "--eventpath", write(tmp_path / "event.json", json.dumps(payload))),
            *("--platform", "ubuntu-latest=-self-hosted", "--container-daemon-socket", "-"),
            *("--action-offline-mode", "--no-cache-server", "--action-cache-path", tmp_path / "act"),
            *("--github-instance", github.url.partition("//")[2], "--secret", f"GITHUB_TOKEN={TOKEN}"),
            *(f"--local-repository={place}" for place in (*places, f"OWNER/quantvet@main={stand_ins / 'quantvet'}")),
            *(f"--env={name}={value}" for name, value in variables.items()),
        ]
        own = {"ACT_DISABLE_VERSION_CHECK": "1", "XDG_CONFIG_HOME": str(tmp_path / "config")}
        done = subprocess.run(words, env=os.environ | own, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(done.stdout)
        return done

    return run


def test_matrix(act, github, stand_ins):
    for name in "ab":
        sound_pair(f"{name}/model.onnx", f"{name}/model_int8.onnx")
    write("c/model.onnx", (ROOT / "examples/demo/fp32/model.onnx").read_bytes())
    write("c/model_int8.onnx", (ROOT / "examples/demo/broken/model.onnx").read_bytes())
    assert act("matrix.yml", "pull_request", PULL_REQUEST).returncode == 1
    assert len(list(stand_ins.glob("artifacts/*/validation_report.json"))) == 3
    (comment,) = github.bodies
    assert ("1 of 3 models failed" in comment, "weight_mismatch" in comment) == (True, True)


def test_large_model(act, hub, stand_ins, tmp_path):
    (tmp_path / "files").mkdir()
    for kind in ("F16", "Q4_0"):
        g.write(tmp_path / f"files/m-{kind}.gguf", g.weights(), kind)
    hub.publish("org/m", tmp_path / "files")
    model, source = "hf://org/m/m-Q4_0.gguf", "hf://org/m/m-F16.gguf"
    done = act("large-model.yml", "workflow_dispatch", {"inputs": {"model": model, "source": source}})
    assert (done.returncode, "quantvet PASS: 1 of 1 models passed" in done.stdout, hub.downloads) == (0, True, [])
    assert json_of("report", stand_ins / "artifacts") == json_of("check", model, "--source", source)


def test_receipt(act, stand_ins):
    sound_pair("fp32/model.onnx", "int8/model.onnx")
    assert act("receipt.yml", "push", {"ref": "refs/heads/main"}).returncode == 0
    model = stand_ins / "artifacts/int8"
    assert quantvet("verify", model / "receipt.json").exit_code == 0
    subprocess.run(["sha256sum", "--check", "--strict", "../signed/checksums.txt"], cwd=model, check=True)
