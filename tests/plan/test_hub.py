"""`hf://`, through the real client against a stand-in on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import validator
from tests.support import gguf_models as g
from tests.support.checkpoints import FIXTURES, split_in_two
from tests.support.cli import ROOT, json_of, listed, quantvet, refusal, sound_pair, write
from tests.support.conversions import edit_gguf, unpack
from tests.support.hub_stand_in import TOKEN
from tests.support.layouts import findings_of
from validator.api.run import run_check
from validator.plan.address import parse_address, repository_of, spelled
from validator.plan.options import Options

FLOAT = "hf://org/net/onnx/model.onnx"
QUANTIZED = "hf://org/net/onnx/model_int8.onnx"


pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def commit(hub):
    """A repository as optimum lays it out."""
    sound_pair("../net/onnx/model.onnx", "../net/onnx/model_int8.onnx", external=True)
    write("../net/config.json", "{}")
    write("../net/README.md", "---\nbase_model: org/base\n---\n")
    return hub.publish("org/net", "../net", **{"pytorch_model.bin": b"PK", "logo.png": b"png", "onnx/x_q4.onnx": b"x"})


def command(*words, **environment):
    words = [sys.executable, str(ROOT / "entrypoint.py"), *words]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("typed", "repo", "revision", "spelling"),
    [
        ("hf://org/net", "org/net", None, "hf://org/net"),
        ("HF://org/net/", "org/net", None, "hf://org/net"),
        ("hf:/org/net@v1.0/a/b.onnx", "org/net", "v1.0", "hf://org/net@v1.0/a/b.onnx"),
        ("hf://org/net@refs/pr/7/onnx", "org/net", "refs/pr/7", "hf://org/net@refs%2Fpr%2F7/onnx"),
        ("hf://models/org/net/a.onnx", "org/net", None, "hf://org/net/a.onnx"),
        ("hf://gpt2", "gpt2", None, "hf://gpt2"),
        ("hf://models/gpt2@main/onnx/a.onnx", "gpt2", "main", "hf://gpt2@main/onnx/a.onnx"),
        ("hf://org/net@a%2Fb/*.gguf", "org/net", "a/b", "hf://org/net@a%2Fb/*.gguf"),
    ],
)
def test_addresses(typed, repo, revision, spelling):
    address = parse_address(typed)
    assert (repository_of(address).id, repository_of(address).revision, spelled(address)) == (repo, revision, spelling)


@pytest.mark.parametrize(
    "typed", ["hf://models", "hf://org/net@", "hf://org/net/../x", "hf://../net", "hf://o/n@%2E%2E"]
)
def test_a_wrong_address_is_refused_before_any_request(typed, hub):
    assert "hf://ORG/REPO[@REVISION][/PATH]" in refusal("check", typed)
    assert "name the repository as hf://org/net" in refusal("check", "https://huggingface.co/org/net/tree/main")
    assert hub.requests == []


def test_both_sides_are_fetched_with_only_what_they_need_and_named_by_address(hub, commit, tmp_path):
    report = json_of("check", QUANTIZED, "--source", FLOAT)
    (model,) = report["models"]
    assert (report["status"], model["quantized"], model["source"]) == ("success", QUANTIZED, FLOAT)
    assert model["origin"] == {"quantized_commit": commit, "source_commit": commit}
    assert str(tmp_path) not in json.dumps(report)
    needed = ["config.json", *(f"onnx/model{kind}.onnx{data}" for kind in ("", "_int8") for data in ("", ".data"))]
    assert sorted(hub.downloads) == [f"org/net/{name}" for name in needed]
    assert validator.validate(QUANTIZED, FLOAT).to_dict() == report
    assert len(hub.downloads) == len(needed)


def test_nothing_is_fetched_that_was_not_named_even_if_the_cache_has_it(hub, commit):
    for _ in range(2):
        (finding,) = findings_of(json_of("check", QUANTIZED))
        assert (finding["subject"], "--source hf://org/base" in finding["hint"]) == (QUANTIZED, True)
        json_of("check", FLOAT)
    assert not [request for request in hub.requests if "org/base" in request]


def test_folders_and_globs_pair_by_name_from_the_listing(hub, commit):
    assert (
        listed("hf://org/net/onnx/model*.onnx") == listed(QUANTIZED, "--source", "hf://org/net") == {QUANTIZED: FLOAT}
    )
    assert listed("hf://org/net/*/*_int8.onnx", "--source", "hf://org/net/onnx") == {QUANTIZED: FLOAT}
    assert hub.downloads == []


def test_a_sharded_checkpoint_on_either_side(hub):
    split_in_two(shutil.copytree(FIXTURES / "source", Path("../base")))
    hub.publish(
        "org/base", "../base", **{"pytorch_model.bin": b"PK", "consolidated.safetensors": b"x", "onnx/model.onnx": b"x"}
    )
    hub.publish("org/base-W4A16", FIXTURES / "ct_w4a16")
    for model in (FIXTURES / "ct_w4a16", "hf://org/base-W4A16", "hf://org/base-W4A16/model.safetensors"):
        report = json_of("check", model, "--source", "hf://org/base")
        assert (report["status"], report["models"][0]["source"]) == ("success", "hf://org/base")
    assert {name.rpartition("/")[2] for name in hub.downloads} == {
        *("config.json", "recipe.yaml", "model.safetensors", "model.safetensors.index.json"),
        *("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"),
    }


def test_a_split_gguf_file_is_fetched_whole_and_a_shard_of_the_job_fetches_only_its_models(hub):
    Path("../files").mkdir()
    g.write(Path("../files/m-F16.gguf"), g.weights(), split_max_tensors=3)
    for kind in ("Q4_0", "Q8_0"):
        g.write(Path(f"../files/m-{kind}.gguf"), g.weights(), kind)
    hub.publish("org/m-GGUF", "../files")
    assert json_of("check", "hf://org/m-GGUF", "--shard", "2/2")["status"] == "success"
    names = ["m-F16-00001-of-00002.gguf", "m-F16-00002-of-00002.gguf", "m-Q8_0.gguf"]
    assert sorted(hub.downloads) == [f"org/m-GGUF/{name}" for name in names]


def test_side_files_are_compared_as_they_would_be_on_disk(hub):
    sound_pair("fp32/model.onnx", "int8/model.onnx")
    for folder in ("fp32", "int8"):
        write(f"{folder}/docs/labels.txt", folder)
        hub.publish(f"org/{folder}", folder)
    for model, source in (("hf://org/int8", "fp32"), ("int8", "hf://org/fp32"), ("hf://org/int8", "hf://org/fp32")):
        (finding,) = findings_of(json_of("check", model, "--source", source))
        assert (finding["rule"], finding["subject"]) == ("side_file_changed", "docs/labels.txt")


def test_a_revision_selects_a_commit(hub, commit):
    broken = hub.publish("org/net", "../net", "refs/pr/1", **{"onnx/model_int8.onnx": b""})
    for revision, expected in (("refs/pr/1", broken), (commit, commit)):
        (model,) = json_of("check", f"hf://org/net@{revision}/onnx/model_int8.onnx", "--source", FLOAT)["models"]
        assert (model["origin"]["quantized_commit"], model["ok"]) == (expected, expected == commit)


def test_the_config_and_the_hook_ask_the_hub_only_for_pairs_that_changed(hub, commit):
    shutil.copytree("../net/onnx", "onnx", ignore=shutil.ignore_patterns("model.onnx*"))
    assert quantvet("init", "onnx", QUANTIZED, "--source", FLOAT).exit_code == 0
    hub.requests.clear()
    assert (listed("--changed", "README.md", "train.py"), hub.requests) == ({}, [])
    assert listed("--changed", "onnx/model_int8.onnx") == {"onnx/model_int8.onnx": FLOAT}
    assert listed("--changed", "quantvet.toml") == listed() == {"onnx/model_int8.onnx": FLOAT, QUANTIZED: FLOAT}


def test_downloads_report_progress(commit):
    told = []
    run_check(Options(paths=(QUANTIZED,), source=FLOAT), lambda what, done: told.append((what, done)))
    assert (f"fetching {QUANTIZED}.data", 1.0) in told
    assert (f"{QUANTIZED}: weights", 0.0) in told


@pytest.mark.parametrize(
    ("address", "sentence"),
    [
        ("hf://org/absent", "hf://org/absent does not exist, or is private"),
        ("hf://org/private", "hf://org/private does not exist, or is private"),
        ("hf://org/gated/onnx/model.onnx", "hf://org/gated is gated; accept its terms"),
        ("hf://org/net@v9", "hf://org/net@v9 names a revision"),
        ("hf://org/net/onnx/absent.onnx", "hf://org/net/onnx/absent.onnx does not exist"),
        ("hf://org/net/pytorch_model.bin", "save_pretrained"),
        ("hf://org/pickled", "save_pretrained"),
    ],
)
def test_what_cannot_be_had_is_one_sentence_on_either_side(hub, commit, address, sentence):
    for access in ("private", "gated"):
        hub.publish(f"org/{access}", "../net", access=access)
    hub.publish("org/pickled", "../nothing", **{"config.json": b"{}", "pytorch_model.bin": b"PK"})
    assert sentence in refusal("check", address)
    assert sentence in refusal("check", "../net/onnx/model_int8.onnx", "--source", address)
    assert not [name for name in hub.downloads if name.endswith(".bin")]


def test_a_hub_that_fails_or_is_gone_is_never_a_pass_and_the_token_is_never_shown(hub, commit, monkeypatch):
    assert json_of("check", QUANTIZED, "--source", FLOAT)["ok"]
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for hub.status, sentence in ((403, "check HF_TOKEN"), (500, "HTTP 500")):
        said = refusal("check", QUANTIZED, "--source", FLOAT)
        assert (sentence in said, TOKEN in said) == (True, False)
    hub.close()
    assert "hf://org/net cannot be reached" in refusal("check", QUANTIZED, "--source", FLOAT)


def test_the_action_takes_addresses_and_a_token_and_then_works_offline(hub, commit, tmp_path):
    hub.publish("org/gated", "../net", access="gated")
    inputs = {"INPUT_QUANTIZED-MODEL-PATH": QUANTIZED, "INPUT_SOURCE-MODEL-PATH": "hf://org/gated/onnx/model.onnx"}
    action = {**inputs, "GITHUB_ACTIONS": "true", "INPUT_COMMENT": "never", "GITHUB_API_URL": hub.url}
    online = command(**action, HF_TOKEN=TOKEN)
    report = Path("validation_report.json").read_text()
    assert (online.returncode, json.loads(report)["status"]) == (0, "success"), online.stderr
    assert TOKEN not in online.stdout + online.stderr + report

    hub.requests.clear()
    assert command(**action, HF_HUB_OFFLINE="1").returncode == 0
    assert (Path("validation_report.json").read_text(), hub.requests) == (report, [])
    absent = command("check", "hf://org/other", HF_HUB_OFFLINE="1")
    assert (absent.returncode, "HF_HUB_OFFLINE forbids" in absent.stderr) == (2, True)


def test_without_the_extra_the_sentence_says_what_to_install(monkeypatch):
    monkeypatch.setattr("validator.plan.hub.fetching.find_spec", lambda name: None)
    assert "quantvet[hub]" in refusal("check", QUANTIZED)


def test_the_pooling_of_a_source_is_fetched(tmp_path, hub):
    checkpoint = unpack("gguf", "qwen3", tmp_path / "published")
    write(checkpoint / "modules.json", json.dumps([{"path": "1_Pooling", "type": "x.Pooling"}]))
    write(checkpoint / "1_Pooling/config.json", json.dumps({"pooling_mode": "lasttoken"}))
    model = Path(shutil.move(checkpoint / "model.gguf", "model.gguf"))
    hub.publish("org/embedder", checkpoint)
    for stored, is_right in ((3, True), (1, False)):
        edit_gguf(model, keys={"qwen3.pooling_type": stored})
        assert validator.validate(model, "hf://org/embedder").ok is is_right
