"""`--stream`, through the real client against a stand-in on loopback."""

import random
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.support import gguf_models as g
from tests.support.checkpoints import FIXTURES, split_in_two
from tests.support.cli import json_of, quantvet, refusal, sound_pair
from tests.support.hub_stand_in import LARGE, TOKEN
from validator.system import streaming
from validator.system.files import STREAMED

GGUF = ("check", "hf://org/m/m-Q8_0.gguf", "--source", "hf://org/m/m-F16.gguf")


def publish_gguf(hub, rows=32, damaged=(), access="public"):
    Path("../files").mkdir()
    weights = g.weights(rows=rows)
    g.write(Path("../files/m-F16.gguf"), weights)
    g.write(Path("../files/m-Q8_0.gguf"), weights, "Q8_0")
    for name in damaged:
        g.blocks(Path("../files/m-Q8_0.gguf"), name)[7, :2] = (0, 0x7E)  # a scale of NaN
    hub.publish("org/m", "../files", access=access)
    return GGUF


def publish_onnx(hub):
    sound_pair("../net/model.onnx", "../net/model_int8.onnx", external=True)
    hub.publish("org/net", "../net")
    return ("check", "hf://org/net")


def publish_checkpoints(hub):
    split_in_two(shutil.copytree(FIXTURES / "source", Path("../base")))
    hub.publish("org/base", "../base")
    hub.publish("org/w4a16", FIXTURES / "ct_w4a16")
    return ("check", "hf://org/w4a16", "--source", "hf://org/base")


@pytest.mark.parametrize("publish", [publish_gguf, publish_onnx, publish_checkpoints])
def test_the_report_is_that_of_a_download_and_no_weight_is_stored(hub, publish, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    check = publish(hub)
    streamed = json_of(*check, "--stream")
    assert not [name for name in hub.downloads if name.endswith(LARGE)]
    assert (list(tmp_path.glob("quantvet-*")), STREAMED) == ([], {})
    assert (streamed["status"], streamed) == ("success", json_of(*check))
    hub.sent.clear()
    assert (json_of(*check, "--stream"), hub.sent) == (streamed, {})  # the cache has it now


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
def test_what_would_not_fit_the_disk_is_streamed_unless_it_must_run(hub, monkeypatch):
    check = publish_onnx(hub)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    assert (json_of(*check)["status"], hub.downloads) == ("success", [])
    assert "excludes --stream" in refusal(*check, "--run", "--stream")
    assert (json_of(*check, "--run")["status"], len(hub.downloads)) == ("success", 4)


@pytest.mark.parametrize("damaged", [(), (g.UP, g.OUTPUT)])
def test_parts_fetch_their_own_tensors_and_merge_to_the_unsplit_report(hub, damaged):
    publish_gguf(hub, rows=4096, damaged=damaged)
    size = sum(file.stat().st_size for file in Path("../files").iterdir())
    whole = json_of(*GGUF, "--stream")
    assert hub.sent.total() <= size
    hub.sent.clear()
    for index in range(1, 5):
        quantvet(*GGUF, "--stream", "--tensor-shard", f"{index}/4", "--format", "json", "--output", f"{index}.json")
    assert damaged or hub.sent.total() <= 1.2 * size
    assert json_of("report", "*.json") == whole


@pytest.mark.parametrize("fault", [503, 429, "short", "whole", "stall"])
def test_a_failed_read_is_retried_and_then_is_no_verdict(hub, fault, monkeypatch):
    publish_gguf(hub, rows=256)
    report = json_of(*GGUF, "--stream")
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2 if fault == "stall" else 10)
    hub.faults = {"/storage/": [None, None, fault, fault]}
    assert fault == "stall" or json_of(*GGUF, "--stream") == report
    hub.faults = {"/storage/": [None, None, *[fault] * 1000]}
    assert refusal(*GGUF, "--stream").startswith("quantvet: hf://org/m ")


def test_the_token_goes_to_the_hub_only_and_an_expired_signature_is_renewed(hub, monkeypatch):
    publish_gguf(hub, rows=256, access="private")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.faults = {"/storage/": [*[None] * 6, 403]}
    assert (json_of(*GGUF, "--stream")["ok"], hub.tokens_at_storage, hub.faults) == (True, [], {"/storage/": []})


def test_any_reads_give_the_right_bytes_within_the_memory_allowed(monkeypatch):
    for name, value in {"PIECE": 64, "AHEAD": 256, "KEPT": 700, "PINNED": 128, "LEAST": 16, "NEAR": 4}.items():
        monkeypatch.setattr(streaming, name, value)
    chance = random.Random(0)
    data = chance.randbytes(5000)

    def fetch(start, out):
        out[:] = data[start : start + len(out)]

    def span(longest):
        start = chance.randrange(len(data))
        return streaming.Span(file, start, min(len(data), start + chance.randint(1, longest)))

    streams = streaming.Streams()
    file = streaming.RemoteFile(len(data), fetch, streams)
    for _ in range(20):
        streams.keep([span(20) for _ in range(5)])
        planned = [span(400) for _ in range(10)]
        with streams.expecting([each] for each in planned):
            for _, start, stop in [*planned, *(span(400) for _ in range(10))]:
                out = bytearray(stop - start)
                file.read_into(start, memoryview(out))
                assert out == data[start:stop]
                assert sum(len(piece.data) for piece in file.pieces) <= 700 + 128
    streams.close()


def test_a_look_at_the_middle_of_each_tensor_fetches_no_byte_twice(monkeypatch):
    for name, value in {"PIECE": 64, "AHEAD": 384, "KEPT": 640, "NEAR": 0}.items():
        monkeypatch.setattr(streaming, name, value)
    lengths = []
    streams = streaming.Streams()
    file = streaming.RemoteFile(5120, lambda start, out: lengths.append(len(out)), streams)
    tensors = [streaming.Span(file, start, start + 640) for start in range(0, file.size, 640)]
    with streams.expecting([each] for each in tensors):
        for _, start, stop in tensors:
            file.read_into(start + 320, memoryview(bytearray(2)))
            for at in range(start, stop, 16):
                file.read_into(at, memoryview(bytearray(16)))
    streams.close()
    assert sum(lengths) == file.size
