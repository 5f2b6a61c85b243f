"""Step 1: side files."""

import os
import struct
from pathlib import Path

import onnx
import pytest

from tests.support import models
from tests.support.cli import LFS_POINTER, sound_pair, touch, write
from validator import check_auxiliary_files_copied
from validator.engine import check_pairs
from validator.registry import data_paths_of
from validator.settings import Pair, Settings
from validator.steps.auxiliary.step import compare_folders


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    for name in "fq":
        (tmp_path / "repo" / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "repo")


def compare(**settings):
    return compare_folders(Path("f"), Path("q"), Settings(**settings), data_paths_of)


def said(result):
    return {(finding.rule, finding.subject) for finding in result.findings}


def step(source, quantized, **settings):
    sound_pair(source, quantized)
    return (
        check_pairs([Pair(Path(quantized), Path(source), Settings(**settings))], only=["auxiliary"]).models[0].steps[0]
    )


def test_missing_changed_and_extra_files():
    touch("f/same.txt", "q/same.txt", "f/assets/deep/logo.svg", "q/log.csv")
    for name, old, new in (("size.txt", "a", "bb"), ("hash.model", b"\0a", b"\0b")):
        write(f"f/{name}", old)
        write(f"q/{name}", new)
    result = compare()
    assert said(result) == {
        ("side_file_missing", "assets/deep/logo.svg"),
        ("side_file_changed", "size.txt"),
        ("side_file_changed", "hash.model"),
        ("side_file_extra", "log.csv"),
    }
    assert result.facts["mismatched_files"] == [
        {"path": "hash.model", "reason": "hash_mismatch"},
        {"path": "size.txt", "reason": "size_mismatch"},
    ]
    assert result.facts["missing_dirs"] == result.facts["source_auxiliary_dirs"] == ["assets", "assets/deep"]
    assert (result.facts["source_auxiliary_file_count"], result.facts["output_auxiliary_file_count"]) == (4, 4)
    few = compare(max_examples=1).facts
    assert (len(few["mismatched_files"]), few["mismatched_file_count"]) == (1, 2)


@pytest.mark.parametrize(
    ("name", "old", "new", "matters", "words"),
    [
        ("vocab.txt", "a\nb\n", "\ufeffa\r\nb", False, "line ends"),
        ("labels.txt", "a\nb\n", "a\nb \n", True, "line 2"),
        ("t.model", b"\0\n", b"\0\r\n", True, "3 bytes"),
        ("c.json", '{"a": 1.0, "b": [NaN]}', '{\n "b": [NaN],\n "a": 1\n}', False, "layout"),
        ("c.json", '{"transformers_version": "4"}', '{"transformers_version": "5"}', False, "transformers_version"),
        ("c.json", "{}", '{"quantization_config": {"bits": 4}}', False, "(quantization_config)"),
        ("c.json", '{"__version__": 7}', '{"__version__": 8}', True, "__version__ is 8, but 7"),
        ("c.json", '{"a": {"b": [1, 2]}, "c": 1}', '{"a": {"b": [1, 3]}}', True, "a.b[1] is 3, but 2 in the source; c"),
        ("c.json", '{"lower": true}', '{"lower": 1}', True, "lower is 1, but true"),
        ("c.json", '{"a": 1}', '{"a": 1', True, "not valid JSON"),
        ("c.json", "[" * 9000 + "]" * 9000, "[" * 9000 + "1" + "]" * 9000, True, "line 1"),
        ("c.json", "{}", LFS_POINTER, True, "LFS pointer"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_which_differences_matter(name, old, new, matters, words):
    write(f"f/{name}", old)
    write(f"q/{name}", new)
    result = compare()
    assert said(result) == {("side_file_changed" if matters else "side_file_reformatted", name)}
    assert words in result.findings[0].message
    assert (result.ok, result.facts["mismatched_file_count"]) == (not matters, matters)


def test_weights_tools_and_ignored_files_are_left_out():
    touch("f/model.SAFETENSORS", "f/model.onnx_data_1", "f/.git/HEAD", "f/.cache/x", "f/.gitattributes")
    touch("f/README.md", "f/sub/README.md", "f/notes/a/b.txt", "f/logs/1.log")
    assert compare(ignore=("README*", ".\\notes\\", "**/*.log")).findings == ()
    assert compare().facts["missing_file_count"] == 4


def test_external_data_of_any_name_is_left_out():
    for name in ("encoder", "decoder"):
        onnx.save(models.mlp(), f"f/{name}.onnx", save_as_external_data=True, location=f"{name}-tensors")
    write("f/labels", "cat")
    assert said(compare()) == said(step("f/model.onnx", "q/model.onnx")) == {("side_file_missing", "labels")}


def test_shared_and_nested_folders_are_skipped_unless_named():
    write("f/config.json", "{}")
    assert "share one folder" in step("f/model.onnx", "f/model_int8.onnx").reason
    nested = step("f/model.onnx", "f/int8/model.onnx")
    assert (nested.status, nested.incomplete) == ("skipped", False)
    write("f/int8/config.json", "{}")
    named = step("f/model.onnx", "f/int8/model.onnx", source_model_dir=Path("f"))
    assert (named.status, named.findings, named.facts["source_auxiliary_file_count"]) == ("ok", (), 1)


def test_a_gguf_model_needs_no_side_files_unless_the_folders_are_named():
    write("f/tokenizer.json", "{}")
    for folder in "fq":
        write(f"{folder}/m.gguf", struct.pack("<4sIQQ8x", b"GGUF", 3, 0, 0))
    for settings, ok in ((Settings(), True), (Settings(source_model_dir=Path("f")), False)):
        (result,) = (
            check_pairs([Pair(Path("q/m.gguf"), Path("f/m.gguf"), settings)], only=["auxiliary"]).models[0].steps
        )
        assert (said(result), result.ok) == ({("side_file_missing", "tokenizer.json")}, ok)


def test_a_file_above_the_limit_is_not_passed_as_equal():
    write("f/big.txt", "aaaa")
    write("q/big.txt", "bbbb")
    result = compare(max_hash_bytes=3)
    assert said(result) == {("side_file_not_compared", "big.txt")}
    assert (result.incomplete, result.facts["hash_skipped_files"]) == (True, ["big.txt"])
    assert said(compare(max_hash_bytes=4)) == {("side_file_changed", "big.txt")}


def test_links_out_of_the_workspace_are_not_followed():
    write("../outside/private.json", '{"private_key": 1}')
    write("f/a.json", "{}")
    write("q/b.json", "{}")
    for link, target in (
        ("q/a.json", "outside/private.json"),
        ("f/b.json", "outside/private.json"),
        ("q/d", "outside"),
    ):
        Path(link).symlink_to(f"../../{target}")
    result = compare()
    assert said(result) == {
        ("side_file_changed", "a.json"),
        ("side_file_not_compared", "b.json"),
        ("side_file_extra", "d"),
    }
    assert "private" not in repr(result)
    Path("link").symlink_to("../outside")
    assert said(compare_folders(Path("link"), Path("q"), Settings(), data_paths_of)) == {("symlink_escapes", "link")}


def test_links_of_a_hub_cache_are_followed(tmp_path):
    snapshot = tmp_path / "hub/models--a--b/snapshots/abc"
    write(tmp_path / "hub/models--a--b/blobs/123", "{}")
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/123")
    write("q/config.json", "{}")
    result = check_auxiliary_files_copied(snapshot, "q")
    assert (result["ok"], result["warnings"], result["source_auxiliary_file_count"]) == (True, [], 1)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
def test_a_pipe_and_a_loop_do_not_hang():
    write("f/pipe", "x")
    os.mkfifo("q/pipe")
    Path("f/loop").symlink_to(".")
    assert said(compare()) == {("side_file_changed", "pipe")}
