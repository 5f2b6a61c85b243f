"""What the Hub and its cache can do to a check, none of which is a verdict on the model."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.checkpoints import FIXTURES, split_in_two
from tests.support.cli import json_of, refusal, write
from tests.support.layouts import findings_of
from validator.system.errors import ReadError
from validator.system.files import resolve

PAIR = ("check", "hf://org/w4a16", "--source", "hf://org/base")


@pytest.fixture(autouse=True)
def commits(hub):
    extra = {"generation_config.json": b'{"max_length": 9}'}
    split_in_two(shutil.copytree(FIXTURES / "source", Path("../base")))
    return {
        "base": hub.publish("org/base", "../base", **extra),
        "w4a16": hub.publish("org/w4a16", FIXTURES / "ct_w4a16", **extra),
    }


@pytest.fixture(params=["Xet", "HTTP"])
def route(request, monkeypatch):
    """Gives the part of a path from which weights come."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", request.param == "HTTP")
    return {"Xet": "/xorbs/", "HTTP": "/storage/"}[request.param]


def cached(repo, name="*"):
    return sorted(Path(constants.HF_HUB_CACHE).glob(f"models--org--{repo}/snapshots/*/{name}"))


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_sound_pair_passes_by_address_and_by_its_place_in_the_cache(hub, route):
    assert json_of(*PAIR)["status"] == "success"
    assert any(route in request for request in hub.requests)
    model, source = (cached(repo)[0].parent for repo in ("w4a16", "base"))
    assert json_of("check", model, "--source", source)["status"] == "success"


def test_the_cache_may_be_named_from_the_workspace(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "../cache")
    assert json_of(*PAIR)["status"] == "success"


def test_a_cache_without_links_serves(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    assert json_of(*PAIR)["status"] == "success"
    assert not any(file.is_symlink() for file in cached("base"))


@pytest.mark.parametrize(
    ("first", "second", "is_followed"),
    [
        ("models--a--b/blobs/etag", f"blobs/ab/{'ab' * 32}", True),
        ("models--a--b/blobs/etag", "blobs/secret", False),
        ("models--a--b/blobs/etag", "token", False),
        ("models--c--d/blobs/etag", f"blobs/ab/{'ab' * 32}", False),
    ],
)
def test_only_the_links_that_the_client_writes_are_followed(tmp_path, first, second, is_followed):
    link = tmp_path / "cache/models--a--b/snapshots/c0/snapshots/1/model.onnx"
    target = write(tmp_path / "cache" / second)
    for path, leads_to in ((tmp_path / "cache" / first, target), (link, tmp_path / "cache" / first)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(leads_to)
    if is_followed:
        assert resolve(link, link.parent, Path()) == target.resolve()
    else:
        with pytest.raises(ReadError, match="symlink"):
            resolve(link, link.parent, Path())


def test_a_repository_of_one_name(hub):
    hub.publish("gpt2", FIXTURES / "source")
    (model,) = json_of("check", "hf://models/org/w4a16", "--source", "hf://gpt2")["models"]
    assert (model["quantized"], model["source"], model["ok"]) == ("hf://org/w4a16", "hf://gpt2", True)
    assert "only its models" in refusal("check", "hf://datasets/org/w4a16")


def test_passing_failures_are_retried_and_lasting_ones_are_not_for_ever(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    hub.faults = {"/api/models/org/base": [429, 503], "/storage/": [502]}
    assert json_of(*PAIR)["status"] == "success"
    hub.status, hub.requests = 429, []
    assert ("HTTP 429" in refusal(*PAIR), len(hub.requests)) == (True, 6)


def test_a_pinned_and_cached_commit_needs_no_network(hub, commits):
    pinned = ("check", f"hf://org/w4a16@{commits['w4a16']}", "--source", f"hf://org/base@{commits['base']}")
    report = json_of(*pinned)
    hub.requests.clear()
    assert (json_of(*pinned), hub.requests) == (report, [])


def test_a_damaged_download_is_our_failure_and_is_not_kept(hub, route):
    hub.faults = {route: ["damaged"] * 2}
    assert "hf://org/base " in refusal(*PAIR)
    hub.faults = {}
    assert json_of(*PAIR)["status"] == "success"


def test_a_damaged_cache_is_not_blamed_on_the_model():
    json_of(*PAIR)
    blob = cached("w4a16", "model.safetensors")[0].resolve()
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:-9000] + bytes(9000))
    assert f"delete {blob}" in refusal(*PAIR)


def test_a_download_that_stalls_ends(hub, route, monkeypatch):
    json_of(*PAIR)
    monkeypatch.setattr("validator.plan.hub.requests.TIMEOUTS_IN_A_STALL", 0.1)
    hub.publish("org/w4a16", FIXTURES / "ct_awq")
    hub.faults = {route: ["stall"]}
    assert "stalled for 1 s" in refusal(*PAIR)
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("repo", "name"), [("base", "generation_config.json"), ("w4a16", "generation_config.json"), ("base", "*2-of-*")]
)
def test_offline_a_file_that_was_never_fetched_stops_the_call(monkeypatch, repo, name):
    report = json_of(*PAIR)
    go_offline(monkeypatch)
    assert json_of(*PAIR) == report
    (file,) = cached(repo, name)
    file.unlink()
    assert f"hf://org/{repo}/{file.name} is not in the Hub's cache" in refusal(*PAIR)


def test_offline_a_cache_that_another_program_filled_is_no_pass_and_no_fault(hub, monkeypatch):
    for repo in ("org/base", "org/w4a16"):
        for name in hub.repositories[repo].revisions["main"][1]:
            huggingface_hub.hf_hub_download(repo, name)
    go_offline(monkeypatch)
    report = json_of(*PAIR)
    assert (report["status"], "never fetched" in json.dumps(report)) == ("partial", True)
    assert not [finding for finding in findings_of(report) if finding["severity"] != "note"]
    for repo, name in (("w4a16", "generation_config.json"), ("base", "*2-of-*")):
        cached(repo, name)[0].unlink()
        assert f"hf://org/{repo}/" in refusal(*PAIR)
