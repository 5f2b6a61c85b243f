"""Headers, shards and the `integrity` step."""

import json
import random
import struct
import subprocess
import sys
from contextlib import closing

import gguf
import numpy as np
import pytest

from benchmarks.gguf_header import write_vocabulary
from tests.support import gguf_models as g
from validator.formats.gguf.file import cursor, header
from validator.registry import open_model
from validator.settings import QuantConfig


def text(value):
    return struct.pack("<Q", len(value)) + value


def raw(tmp_path, keys=(), tensors=(), version=3, counts=None):
    path = tmp_path / "raw.gguf"
    counts = counts or (len(tensors), len(keys))
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join((*keys, *tensors)))
    return path


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def info(name, dims, code=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, code, offset)


def ids(report):
    return {rule for rule, _ in g.said(report)}


def split(folder, kind="Q8_0", name="q"):
    g.write(folder / f"{name}.gguf", g.weights(), kind, split_max_tensors=2)
    return sorted(folder.glob(f"{name}-*"))


def test_header_agrees_with_the_package(tmp_path):
    path, _ = g.pair(tmp_path, keys={"general.alignment": 256})
    model, theirs = open_model(path), gguf.GGUFReader(path)
    assert [(t.name, t.start, t.nbytes, t.type.name) for t in model.tensors.values()] == [
        (t.name, t.data_offset, t.n_bytes, t.tensor_type.name) for t in theirs.tensors
    ]
    assert list(model.metadata) == [name for name in theirs.fields if not name.startswith("GGUF.")]
    assert [t.shape for t in model.tensors.values()] == [tuple(t.shape[::-1]) for t in theirs.tensors]
    model.close()
    assert g.check(path, tmp_path / "source.gguf").status == "success"


@pytest.mark.parametrize("endianess", gguf.GGUFEndian)
def test_values_are_read_by_their_type(tmp_path, endianess):
    keys = {"tokenizer.ggml.scores": [0.5, -2.0], "flag": False, "long": "x" * 100_000}
    with closing(open_model(g.write(tmp_path / "m.gguf", g.weights(), keys=keys, endianess=endianess))) as model:
        metadata = model.metadata
        assert metadata.architecture == "llama"
        assert metadata.integer("llama.context_length") == metadata.number("llama.context_length") == 64
        assert metadata.number("llama.attention.layer_norm_rms_epsilon") == np.float32(1e-5)
        assert metadata.boolean("flag") is False
        assert metadata.text("long") == keys["long"]
        assert metadata.texts("tokenizer.ggml.tokens") == g.KEYS["tokenizer.ggml.tokens"]
        assert metadata.numbers("tokenizer.ggml.scores").tolist() == [0.5, -2.0]
        assert metadata.length("tokenizer.ggml.merges") == 2
        of_another_type = [metadata.integer("flag"), metadata.text("tokenizer.ggml.tokens"), metadata.length("long")]
        assert [*of_another_type, metadata.numbers("absent")] == [None] * 4


def test_a_vocabulary_longer_than_the_window_is_walked(tmp_path):
    write_vocabulary(tmp_path / "v.gguf", 20_000)
    model = open_model(tmp_path / "v.gguf")
    assert model.metadata.texts("tokenizer.ggml.merges")[-1] == "to ken4e1f"
    assert model.tensors["output_norm.weight"].data.array().tobytes() == np.ones(256, np.float32).tobytes()
    model.close()


NESTED = struct.pack("<IQ", 9, 1) * 40 + struct.pack("<IQ", 0, 0)


@pytest.mark.parametrize(
    ("parts", "rule", "words"),
    [
        ({"version": 1}, "file_malformed", "version is 1"),
        ({"version": 99}, "file_malformed", "version is 99"),
        ({"counts": (2**60, 0)}, "limit_exceeded", "number of tensors"),
        ({"counts": (0, 2**60)}, "limit_exceeded", "metadata keys"),
        ({"counts": (0, 1)}, "file_truncated", "header needs"),
        ({"keys": [struct.pack("<Q", 2**50)]}, "limit_exceeded", "length of a name"),
        ({"keys": [key(b"k", 13, b"")]}, "file_malformed", "13 is not a type"),
        ({"keys": [key(b"k", 8, struct.pack("<Q", 2**63))]}, "file_truncated", "value of k"),
        ({"keys": [key(b"k", 9, struct.pack("<IQ", 4, 2**62))]}, "file_truncated", "value of k"),
        ({"keys": [key(b"k", 9, struct.pack("<IQ", 8, 2**62))]}, "limit_exceeded", "number of strings"),
        ({"keys": [key(b"k", 9, struct.pack("<IQQQ", 8, 3, 0, 2**64 - 1))]}, "file_truncated", "value of k"),
        ({"keys": [key(b"k", 9, NESTED)]}, "limit_exceeded", "nesting"),
        ({"keys": [key(b"general.alignment", 4, struct.pack("<I", 0))]}, "file_malformed", "power of two"),
        ({"keys": [key(b"general.alignment", 4, struct.pack("<I", 48))]}, "file_malformed", "UINT32 48"),
        ({"keys": [key(b"general.alignment", 8, text(b"32"))]}, "file_malformed", "is STRING"),
        ({"tensors": [info(b"t", [1] * 33)]}, "limit_exceeded", "rank of t"),
        ({"tensors": [info(b"t", [2**40, 2**40, 0])]}, "file_malformed", "64 bits"),
        ({"tensors": [info(b"t", [2**30, 2**30], 8)]}, "file_truncated", "raw.gguf is truncated"),
    ],
)
def test_a_bad_header_is_refused_by_name(tmp_path, parts, rule, words):
    report = g.check(raw(tmp_path, **parts))
    assert ids(report) == {rule}
    assert words in g.message(report, rule)


def test_wrong_magic(tmp_path):
    path, _ = g.pair(tmp_path)
    path.write_bytes(b"lmgg" + path.read_bytes()[4:])
    assert "magic" in g.message(g.check(path), "file_malformed")


def test_truncation_names_the_tensors_and_the_rest_is_still_checked(tmp_path):
    path, source = g.pair(tmp_path)
    path.write_bytes(path.read_bytes()[:-1100])
    report = g.check(path, source)
    assert g.said(report) == {
        ("file_truncated", g.OUTPUT),
        ("file_truncated", g.NORM),
        ("weights_unverified", g.OUTPUT),
    }
    assert g.facts(report)["classes"]["quantized"]["count"] == 3


def test_a_truncated_source_is_named_as_such(tmp_path):
    path, source = g.pair(tmp_path)
    source.write_bytes(source.read_bytes()[:-1])
    assert g.message(g.check(path, source), "file_truncated").startswith("in the source")


def test_misplaced_tensors(tmp_path):
    path, _ = g.pair(tmp_path)
    g.patch_info(path, g.UP, offset=g.offset(path, g.GATE))
    report = g.check(path)
    assert g.said(report) == {("gguf_tensor_misplaced", g.UP)}
    assert g.facts(report, "invariants")["unchecked_count"] == 1
    g.patch_info(path, g.UP, offset=g.offset(path, g.GATE) + 34)
    assert "alignment" in g.message(g.check(path), "gguf_tensor_misplaced")


def test_rows_that_are_no_whole_blocks(tmp_path):
    path, _ = g.pair(tmp_path)
    g.patch_info(path, g.UP, width=250)
    assert g.said(g.check(path)) == {("payload_size_mismatch", g.UP)}


def test_what_only_llama_cpp_refuses_is_a_warning(tmp_path):
    path, _ = g.pair(tmp_path)
    up, gate = g.offset(path, g.UP), g.offset(path, g.GATE)
    g.patch_info(path, g.UP, offset=gate)
    g.patch_info(path, g.GATE, offset=up)
    assert g.said(g.check(path)) == {("gguf_not_loadable", g.GATE)}
    matrix = g.weights(rows=2, width=32)[g.UP]
    tensors = {"x" * 64: matrix, "y" * 63: matrix.reshape(1, 1, 1, 2, 32)}
    report = g.check(g.write(path, tensors, "Q8_0", {"nested": [[1], [2]]}))
    assert g.said(report) == {("gguf_not_loadable", name) for name in (*tensors, "nested")}
    assert report.ok


def test_trailing_bytes_but_not_padding(tmp_path):
    path = g.write(tmp_path / "q.gguf", {g.UP: np.ones((1, 32), np.float32)}, "Q8_0")
    whole = path.read_bytes()
    path.write_bytes(whole[:-30])
    assert g.said(g.check(path)) == set()
    path.write_bytes(whole + b"x")
    assert g.said(g.check(path)) == {("gguf_trailing_bytes", "q.gguf")}


def test_repeated_names(tmp_path):
    path = g.write(tmp_path / "q.gguf", dict.fromkeys(("t1", "t2"), np.ones((1, 32))), "Q8_0", {"k.1": 1, "k.2": 2})
    path.write_bytes(path.read_bytes().replace(text(b"t2"), text(b"t1")).replace(b"k.2", b"k.1"))
    assert g.said(g.check(path)) == {("gguf_name_repeated", "t1"), ("gguf_name_repeated", "k.1")}


def test_what_is_too_new_is_unverified_not_wrong(tmp_path):
    path, source = g.pair(tmp_path)
    g.patch_info(path, g.UP, code=45)
    report = g.check(path, source)
    assert report.status == "partial"
    assert g.said(report) == {("gguf_unsupported", g.UP), ("weights_unverified", g.UP)}
    report = g.check(raw(tmp_path, version=header.FUTURE_VERSIONS[0]), source)
    assert (report.status, ids(report)) == ("partial", {"gguf_unsupported", "weights_unverified"})


def test_big_endian_has_its_metadata_compared_and_its_weights_unverified(tmp_path):
    path, source = g.pair(tmp_path, endianess=gguf.GGUFEndian.BIG)
    report = g.check(path, source, quant_config=QuantConfig(exclude=("*norm*",)))
    assert (report.status, ids(report)) == ("partial", {"gguf_unsupported", "weights_unverified"})
    assert report.models[0].step("metadata").ok
    path, _ = g.pair(tmp_path, keys={"llama.context_length": 65}, endianess=gguf.GGUFEndian.BIG)
    assert ("gguf_metadata_changed", "llama.context_length") in g.said(g.check(path, source))


def test_without_the_gguf_package_the_run_is_partial(tmp_path):
    path, source = g.pair(tmp_path)
    script = "import sys; sys.modules['gguf'] = None; from validator.cli import main; main()"
    command = [sys.executable, "-c", script, "check", path, "--source", source, "--format", "json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    steps = {step["step"]: step for step in report["models"][0]["steps"]}
    assert (report["status"], steps["metadata"]["status"], steps["weights"]["status"]) == ("partial", "ok", "skipped")
    assert "quantvet[gguf]" in steps["weights"]["reason"]


def test_shards_are_followed_from_any_of_them(tmp_path):
    shards, sources = split(tmp_path), split(tmp_path, "F16", "source")
    for shard in shards:
        report = g.check(shard, sources[0])
        assert (report.status, g.said(report), g.facts(report, "integrity")["shard_count"]) == ("success", set(), 3)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_missing_shard_is_named_and_its_tensors_are_not_called_missing(tmp_path, lost):
    shards = split(tmp_path)
    shards[lost].unlink()
    report = g.check(shards[2], g.write(tmp_path / "source.gguf", g.weights()))
    assert ids(report) == {"gguf_shard_missing", "weights_unverified"}
    assert ("gguf_shard_missing", shards[lost].name) in g.said(report)


def test_limits_hold_for_all_shards_together(tmp_path, monkeypatch):
    shards = split(tmp_path)
    monkeypatch.setitem(cursor.LIMITS, cursor.Counted.TENSORS, 4)
    assert g.said(g.check(shards[0])) == {("limit_exceeded", shards[2].name)}


def test_a_renamed_shard(tmp_path):
    path = split(tmp_path)[0].rename(tmp_path / "model.gguf")
    assert g.said(g.check(path)) == {("gguf_shard_missing", "model.gguf")}


def test_shards_that_do_not_belong_together(tmp_path):
    first, second, third = split(tmp_path)
    third.write_bytes(second.read_bytes())
    assert ids(g.check(first)) == {"gguf_shard_mismatch", "gguf_name_repeated"}


def test_a_shard_that_is_a_stand_in_or_leads_away(tmp_path):
    (folder := tmp_path / "repo").mkdir()
    first, second, third = split(folder)
    second.write_text("version https://git-lfs.github.com/spec/v1\n")
    third.symlink_to(third.rename(tmp_path / "elsewhere.gguf"))
    assert g.said(g.check(first, workspace=folder)) == {
        ("file_lfs_pointer", second.name),
        ("symlink_escapes", third.name),
    }


@pytest.mark.filterwarnings("error")
def test_truncations_and_flipped_bytes_always_give_a_report(tmp_path):
    tensors = g.weights(rows=1)
    sound, source = g.write(tmp_path / "q.gguf", tensors, "Q4_1"), g.write(tmp_path / "source.gguf", tensors)
    rng, mutant = random.Random(0), tmp_path / "mutant.gguf"
    for trial in range(450):
        data = bytearray((source if trial % 3 == 2 else sound).read_bytes())
        if trial % 3 == 0:
            del data[rng.randrange(len(data)) :]
        for _ in range(rng.randint(1, 3) if trial % 3 else 0):
            data[rng.randrange(min(len(data), rng.choice((1300, 9999))))] = rng.choice((0, 1, 8, 9, 124, 255))
        mutant.write_bytes(data)
        paths = (sound, mutant) if trial % 3 == 2 else (mutant, source)
        report = g.check(*paths, quant_config=QuantConfig(exclude=("*norm*",)))
        json.dumps(report.to_dict(), allow_nan=False)
        assert trial % 3 or not report.ok
