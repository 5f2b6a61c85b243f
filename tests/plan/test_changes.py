"""Nothing that a change concerns drops out of the selection."""

import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

from tests.support import gguf_models as g
from tests.support import models
from tests.support.cli import LFS_POINTER, commit_all, git, json_of, listed, quantvet, refusal, sound_pair, touch, write
from tests.support.layouts import checkpoint, verdict
from validator.plan import globs

PAIR = {"model_int8.onnx": "model.onnx"}
SINCE_HEAD = ("--changed-since", "HEAD")


def requantize(path):
    models.save(models.nbits(models.mlp()), Path(path))


@pytest.mark.parametrize("source", ["model.onnx", "elsewhere/found_by_content.onnx"])
@pytest.mark.parametrize("words", [["--changed"], SINCE_HEAD])
def test_deleting_a_source_selects_its_model(source, words):
    sound_pair(source)
    models.save(models.cnn(), Path("lone/net.onnx"))
    commit_all()
    git("rm", "-q", source)
    assert listed(*words) == {"model_int8.onnx": None}


def test_deleting_one_of_two_sources_selects_the_model():
    sound_pair("model.onnx")
    checkpoint(".")
    assert listed("--changed", "model_fp32.onnx") == PAIR


def test_a_source_that_was_found_by_content_selects_its_model_when_it_changes():
    sound_pair("a/net.onnx", "b/small.onnx")
    models.save(models.cnn(), Path("c/model.onnx"))
    touch("c/model_int8.onnx")
    assert listed("--changed", "a/net.onnx") == listed("--changed", "a/labels.txt") == {"b/small.onnx": "a/net.onnx"}
    assert listed("--changed", "c/model.onnx") == {"c/model_int8.onnx": "c/model.onnx"}
    models.save(models.mlp(seed=1), Path("a/net.onnx"))
    assert listed("--changed", "a/net.onnx") == {"a/net.onnx": None, "b/small.onnx": None}


def test_a_commit_of_other_files_opens_no_model(monkeypatch):
    sound_pair("a/net.onnx", "b/small.onnx")
    sound_pair(external=True)
    monkeypatch.setattr("validator.registry.format_of", None)
    assert listed("--changed", "README.md", "src/train.py") == {}


@pytest.mark.parametrize("words", [["--changed", "pyproject.toml"], SINCE_HEAD])
def test_taking_settings_away_selects_every_pair(words):
    sound_pair()
    write("pyproject.toml", "[tool.quantvet]\nstrict = false")
    commit_all()
    write("pyproject.toml", "[project]")
    assert listed(*words) == PAIR
    write("quantvet.toml", "strict = false")
    commit_all()
    write("pyproject.toml", "[project]\nname = 'x'")
    assert listed(*words) == {}
    git("rm", "-q", "quantvet.toml")
    assert listed(*words) == PAIR


def test_a_typo_in_the_config_stops_its_own_commit_and_those_of_a_model_that_it_misses():
    sound_pair()
    write("quantvet.toml", "[[models]]\nquantized = 'model_8int.onnx'")
    for changed in ("quantvet.toml", "model_int8.onnx"):
        assert "model_8int.onnx, which matches no model" in refusal("list", "--changed", changed)
    assert listed("--changed", "README.md") == {}


def test_a_change_to_the_target_of_a_link_selects_the_pair():
    sound_pair("fp32/model.onnx", "int8/model.onnx", external=True)
    touch("blobs/tokenizer.json", "blobs/other", "fp32/nested/keep.txt")
    shutil.move("int8/model.onnx.data", "blobs/data")
    Path("blobs/latest").symlink_to("data")
    Path("int8/model.onnx.data").symlink_to("../blobs/latest")
    Path("fp32/nested/tokenizer.json").symlink_to("../../blobs/tokenizer.json")
    for changed in ("blobs/data", "blobs/latest", "blobs/tokenizer.json"):
        assert list(listed("--changed", changed)) == ["int8/model.onnx"], changed
    assert listed("--changed", "blobs/other") == {}


def test_a_source_above_the_working_directory_counts():
    sound_pair("fp32/model.onnx", "int8/model.onnx")
    commit_all()
    git("config", "diff.relative", "true")
    models.save(models.mlp(seed=1), Path("fp32/model.onnx"))
    with chdir("int8"):
        assert list(listed("model.onnx", "--source", "../fp32/model.onnx", *SINCE_HEAD)) == ["model.onnx"]


def test_a_model_that_git_ignores_is_checked_unless_dvc_says_that_it_is_unchanged():
    sound_pair()
    write(".gitignore", "*.onnx")
    commit_all()
    assert (listed(*SINCE_HEAD), listed("--changed", "README.md"), listed("--changed", "dvc.lock")) == (PAIR, {}, PAIR)
    touch("model.onnx.dvc", "model_int8.onnx.dvc")
    commit_all()
    assert listed(*SINCE_HEAD) == {}
    write("model_int8.onnx.dvc", "md5: b")
    assert listed(*SINCE_HEAD) == listed("--changed", "model_int8.onnx.dvc") == PAIR


def test_a_model_that_dvc_has_not_fetched_is_reported():
    sound_pair()
    touch("other_int8.onnx.dvc")
    assert verdict() == verdict("--changed", "other_int8.onnx.dvc") == ("partial", {"path_not_checked": "warning"})


def test_a_submodule_that_moves_selects_its_models(tmp_path):
    (tmp_path / "models").mkdir()
    with chdir(tmp_path / "models"):
        sound_pair()
        commit_all()
    git("init", "-q")
    git("-c", "protocol.file.allow=always", "submodule", "-q", "add", str(tmp_path / "models"), "models")
    commit_all()
    with chdir("models"):
        requantize("model_int8.onnx")
        commit_all()
    git("add", "models")
    git("config", "-f", ".gitmodules", "submodule.models.ignore", "all")
    assert list(listed("--changed")) == list(listed(*SINCE_HEAD)) == ["models/model_int8.onnx"]


def test_a_pushed_range_brings_its_deletions(monkeypatch):
    sound_pair(external=True)
    commit_all()
    git("rm", "-q", "model_int8.onnx.data")
    commit_all()
    assert listed("--changed") == {}
    monkeypatch.setenv("PRE_COMMIT_FROM_REF", "HEAD~1")
    monkeypatch.setenv("PRE_COMMIT_TO_REF", "HEAD")
    assert listed("--changed") == PAIR


@pytest.mark.parametrize("name", ["ggml-model-q4_0.bin", "m-imatrix.gguf"])
def test_a_model_that_is_named_is_checked_whatever_its_name_suggests(name):
    quantized, source = g.pair(Path())
    shutil.copy(quantized, name)
    g.write_imatrix(Path("imatrix.gguf"), {g.UP: g.weights()[g.NORM]})
    assert list(listed(quantized, name, "imatrix.gguf", "--source", source)) == [quantized.name, name]


def test_a_named_file_that_is_left_out_gets_a_note():
    sound_pair()
    result = quantvet("check", "model_int8.onnx", write("weights.pt", "x"))
    assert (result.exit_code, "note[path_not_checked] weights.pt" in result.stdout) == (0, True)


def test_skip_does_not_drop_what_the_config_names():
    touch("tests/a_int8.onnx", "tests/b_int8.onnx")
    write("quantvet.toml", "skip = 'tests'\n[[models]]\nquantized = ['tests/a_int8.onnx', '**/*.onnx']")
    assert list(listed()) == ["tests/a_int8.onnx"]


def test_a_folder_that_cannot_be_listed_is_reported(monkeypatch):
    sound_pair()
    touch("locked/model_int8.onnx")

    def refusing(listing):  # root may list any folder, whatever its permissions
        def list_unless_locked(path):
            if Path(path).name == "locked":
                raise PermissionError(13, "Permission denied")
            return listing(path)

        return list_unless_locked

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing(os.scandir))
        patch.setattr(os, "listdir", refusing(os.listdir))
        assert verdict() == verdict("**/*.onnx") == ("partial", {"path_not_checked": "warning"})
        assert verdict("--strict")[0] == "failed"
        write("quantvet.toml", "skip = 'locked'")
        assert verdict() == ("success", {})


def test_shards_dealt_from_different_lists_do_not_merge_to_success():
    sound_pair("a.onnx", "a_int8.onnx")
    sound_pair("b.onnx", "b_int8.onnx")
    for index in (1, 2):
        quantvet("check", "--shard", f"{index}/2", "--format", "json", "--output", f"r/{index}.json")
    assert json_of("report", "r")["status"] == "success"
    quantvet("check", "--shard", "2/2", "--changed", "b_int8.onnx", "--format", "json", "--output", "r/2.json")
    assert json_of("report", "r")["status"] == "failed"


def files_of(*words):
    return quantvet("list", *words, "--format", "files").stdout.splitlines()


def test_the_files_of_changed_pairs_are_listed_while_they_are_pointers():
    wanted = ["a/model.onnx", "a/model.onnx_data", "a/model_int8.onnx", "a/tokenizer.json", "a/weights.bin"]
    split = ["b/m-F16-00001-of-00002.gguf", "b/m-F16-00002-of-00002.gguf", "b/m-Q4_0.gguf"]
    folder = ["c-W4A16/config.json", "c-W4A16/model.safetensors", "c/config.json", "c/model.safetensors"]
    others = ["a/model_q4.onnx", "a/model_q4.onnx_data", "a/model.pt", "b/m-Q8_0.gguf", "c/pytorch_model.bin"]
    for name in (*wanted, *split, *folder, *others):
        write(name, LFS_POINTER)
    assert files_of("--changed", "a/model_int8.onnx") == wanted
    assert files_of("--changed", "b/m-Q4_0.gguf") == split
    assert sorted(files_of("--changed", "c-W4A16/model.safetensors")) == folder
    assert files_of("--changed", "README.md") == []


def test_fetching_only_the_listed_files_gives_the_same_report():
    sound_pair("a/net.onnx", "b/small_int8.onnx", external=True)
    sound_pair("fp32/enc.onnx", "int8/enc.onnx", external=True)
    models.save(models.cnn(), Path("fp32/enc.onnx"))
    words = ("--changed", "b/small_int8.onnx")
    expected = json_of("check", *words)
    contents = {file.as_posix(): file.read_bytes() for file in Path().rglob("*.onnx*")}
    for name in contents:
        write(name, LFS_POINTER)
    fetched = files_of(*words)
    for name in fetched:
        write(name, contents[name])
    assert (json_of("check", *words), "int8/enc.onnx" in fetched) == (expected, False)


@pytest.mark.parametrize("pattern", ["m{}_int8.onnx", "m{}_*8.onnx", "m{}-int8", "m{}-int8/*.onnx"])
def test_a_model_is_tried_on_a_few_patterns_only(pattern, monkeypatch):
    count = 60
    for number in range(count):
        touch(f"m{number}-int8/model.onnx" if "-" in pattern else f"m{number}_int8.onnx")
    write("quantvet.toml", "".join(f"[[models]]\nquantized = '{pattern.format(n)}'\n" for n in range(count)))
    tries = []
    covers = globs.Pattern.covers
    monkeypatch.setattr(globs.Pattern, "covers", lambda *both: tries.append(1) or covers(*both))
    assert len(listed()) == count
    assert len(tries) <= 3 * count
