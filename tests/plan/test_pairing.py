"""From paths to pairs, and choosing among the pairs."""

from pathlib import Path

import pytest

from tests.support import models
from tests.support.cli import commit_all, git, json_of, listed, quantvet, refusal, sound_pair, touch, write
from validator.api.run import find_pairs
from validator.plan.options import Options


@pytest.mark.parametrize(
    ("quantized", "source"),
    [
        *((f"model{tail}.onnx", "model.onnx") for tail in ("_quantized", "_int8", "_q4f16", ".quant", "-int8")),
        *((f"model_{tail}.onnx", "model.onnx") for tail in ("qint8_avx512_vnni", "quint8_avx2", "bnb4", "fp16")),
        ("quantized_model.onnx", "float_model.onnx"),
        ("onnx/decoder_merged_uint8.onnx", "onnx/decoder_merged.onnx"),
        ("resnet50-v1-12-qdq.onnx", "resnet50-v1-12.onnx"),
        ("My Modèle_INT8.ONNX", "My Modèle_FP32.onnx"),
        ("model_q4f16.onnx", "model_fp16.onnx"),
        ("int8/model.onnx", "fp32/model.onnx"),
        ("int8/model_quantized.onnx", "fp32/model.onnx"),
        ("m/quantized/onnx/encoder.onnx", "m/source/onnx/encoder.onnx"),
        ("bert-int8/model.onnx", "bert/model.onnx"),
        ("m/int8/model.onnx", "m/model.onnx"),
        ("quantized/model_quantized.onnx", "quantized/model.onnx"),
        ("big-Q4_K_M.gguf", "BF16/big-BF16-00001-of-00005.gguf"),
        ("Llama-3.2-1B-Instruct-Q4_K_M.gguf", "Llama-3.2-1B-Instruct-F16.gguf"),
        ("ggml-model-q4_0.gguf", "ggml-model-f32.gguf"),
        ("qwen2.5-0.5b.i1-IQ2_XXS.gguf", "qwen2.5-0.5b.gguf"),
        ("Q8_0/big-UD-Q4_K_XL-00001-of-00002.gguf", "BF16/big-BF16-00001-of-00005.gguf"),
    ],
)
def test_conventional_names_pair(quantized, source):
    touch(quantized, source)
    assert listed() == listed(quantized) == {quantized: source}


@pytest.mark.parametrize(
    ("quantized", "others"),
    [
        ("model_int8.onnx", ["model.onnx", "model_fp32.onnx"]),
        ("model_int8.onnx", ["model_fp16.onnx"]),
        ("model_int8.onnx", ["model.gguf", "model_v2.onnx"]),
        ("model_O3_int8.onnx", ["model.onnx"]),
        ("int8/model.onnx", ["fp32/model.onnx", "original/model.onnx"]),
        ("int8/model.onnx", ["resnet/model.onnx", "int4/model.onnx"]),
        ("m-Q4_K_M.gguf", ["m-F16.gguf", "m-BF16.gguf"]),
        ("m-Q4_K_M.gguf", ["m-Q8_0.gguf", "mmproj-m-F16.gguf"]),
    ],
)
def test_no_source_is_guessed(quantized, others):
    touch(quantized, *others)
    (pair,) = find_pairs(Options(paths=(quantized,)))
    assert (pair.source, pair.claimed) == (None, True)


def test_the_closest_name_and_full_precision_win():
    touch("m.onnx", "m_fp16.onnx", "m_q4f16.onnx", "m_dynamic.onnx", "m_dynamic_int8.onnx")
    assert listed() == {"m_fp16.onnx": "m.onnx", "m_q4f16.onnx": "m.onnx", "m_dynamic_int8.onnx": "m_dynamic.onnx"}


def test_a_plain_name_that_holds_quantized_tensors_is_no_candidate():
    sound_pair("model_fp32.onnx", "model.onnx")
    touch("model_int4.onnx")
    assert listed("model_int4.onnx") == {"model_int4.onnx": "model_fp32.onnx"}


@pytest.mark.parametrize(
    ("name", "claimed"),
    [
        ("model.onnx", False),
        ("model_fp16.onnx", False),
        ("m-F16.gguf", False),
        ("quant-research/model.onnx", False),
        ("quantum.onnx", False),
        ("int8/model_fp32.onnx", False),
        ("int8/model.onnx", True),
        ("model_int8.onnx", True),
    ],
)
def test_a_lone_model_is_claimed_by_its_name_or_by_a_source(name, claimed):
    touch(name, "../reference.onnx")
    assert find_pairs(Options(paths=(name,)))[0].claimed is claimed
    assert find_pairs(Options(paths=(name,), source="../reference.onnx"))[0].claimed
    assert find_pairs(Options(paths=(name,), quant_config="{}"))[0].claimed
    assert find_pairs(Options(contexts=(str(write("c.yaml", f"quantized_model_path: {name}")),)))[0].claimed


def test_a_split_model_counts_once_and_an_imatrix_is_no_model():
    shards = [f"m-Q4_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    files = [*shards[1:], "m-F16.gguf", "imatrix.gguf", "m-F16.imatrix.gguf", "notes.json"]
    touch(*files)
    assert listed() == listed(*files) == listed(*files, "--source", "m-F16.gguf") == {shards[0]: "m-F16.gguf"}


def test_folders_and_globs():
    touch("a/x.onnx", "a/b/y.ONNX", "a/b/y.onnx.data", "a/b/._y.onnx", "c[1]/z.onnx", ".hidden/h.onnx")
    touch("env/pyvenv.cfg", "env/lib/v.onnx", "node_modules/n.onnx", "../outside/o.onnx")
    Path("a/loop").symlink_to("..")
    Path("out").symlink_to("../outside")
    assert list(listed()) == ["a/b/y.ONNX", "a/x.onnx", "c[1]/z.onnx"]
    assert list(listed("a/*.onnx")) == list(listed("a\\x.onnx")) == ["a/x.onnx"]
    assert list(listed("**/b/*.onnx")) == list(listed("*/b")) == list(listed("**/" * 200 + "y.*")) == ["a/b/y.ONNX"]
    assert list(listed("c[1]/*.onnx", ".hidden")) == ["c[1]/z.onnx", ".hidden/h.onnx"]
    assert "matches no" in refusal("list", "*a" * 200 + "*.gguf")
    assert "holds no" in refusal("list", write("empty/file").parent)
    assert "does not exist" in refusal("list", "a/x.onnx", "gone.onnx")


def test_skip_leaves_out_what_is_found_but_not_what_is_named():
    touch("a.onnx", "tests/b.onnx")
    write("quantvet.toml", "skip = 'tests'")
    assert list(listed()) == list(listed(".")) == ["a.onnx"]
    assert list(listed("tests")) == list(listed("tests/b.onnx")) == ["tests/b.onnx"]


def test_a_source_folder_is_searched_by_name():
    touch("a/enc/model.onnx", "a/dec/model.onnx", "a/head.onnx", "b/enc/model.onnx", "b/dec/model.onnx")
    touch("b/head_int8.onnx", "b/new_int8.onnx")
    assert listed("b", "--source", "a") == {
        "b/dec/model.onnx": "a/dec/model.onnx",
        "b/enc/model.onnx": "a/enc/model.onnx",
        "b/head_int8.onnx": "a/head.onnx",
        "b/new_int8.onnx": None,
    }
    assert listed("b/new_int8.onnx", "--source", "a/enc") == {"b/new_int8.onnx": "a/enc/model.onnx"}
    assert "No source was found for b/new_int8.onnx" in refusal("list", "b/new_int8.onnx", "--source", "a")


def test_a_source_among_the_models_is_not_paired_with_itself():
    touch("m/net.onnx", "m/small.onnx")
    assert listed("m", "--source", "m/net.onnx") == {"m/small.onnx": "m/net.onnx"}


def test_list_says_why():
    touch("m.onnx", "m_fp32.onnx", "m_int8.onnx")
    assert "no source: it could be m.onnx or m_fp32.onnx; name one" in quantvet("list", "m_int8.onnx").stdout


def test_init_writes_a_config_that_gives_the_same_pairs():
    touch("fp32/größe [1].onnx", "int8/größe [1].onnx", "lone_int8.onnx", "float.onnx")
    before = listed()
    assert quantvet("init").exit_code == 0
    touch("added_int8.onnx")
    assert listed() == before
    assert "--force" in refusal("init")
    assert quantvet("init", "--force").exit_code == 0
    assert listed() == {**before, "added_int8.onnx": None}


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ("a/int8/model.onnx", "a"),
        ("a/fp32/model.onnx", "a"),
        ("a/int8/model.onnx.data", "a"),
        ("a/fp32/model.onnx.data", "a"),
        ("a/int8/deleted/tokenizer.json", "a"),
        ("a", "a"),
        ("plan.json", "b"),
        ("quantvet.toml", "ab"),
        ("a/int8/README.md", ""),
        ("a/int8/unrelated.bin", ""),
        ("b/train.py", ""),
        ("deleted_int8.onnx", ""),
    ],
)
def test_a_change_selects_the_pairs_that_it_touches(changed, expected):
    sound_pair("a/fp32/model.onnx", "a/int8/model.onnx", external=True)
    sound_pair("b/model.onnx", "b/model_int8.onnx")
    write("plan.json", "{}")
    entries = "[[models]]\nquantized = 'a'\n[[models]]\nquantized = 'b'\nquant-config = 'plan.json'"
    write("quantvet.toml", f"ignore = 'README*'\n{entries}")
    assert "".join(name[0] for name in listed("--changed", changed)) == expected


def test_no_changed_model_is_a_quiet_pass_even_with_a_stale_config():
    write("quantvet.toml", "[[models]]\nquantized = 'built/*.onnx'")
    result = quantvet("check", "--changed", "README.md")
    assert (result.exit_code, result.output) == (0, "")
    assert json_of("check", "--changed")["models"] == []
    assert "matches no model" in refusal("check", "--changed", "built/deleted.onnx")


def test_changes_come_from_git():
    for name in "abcd":
        sound_pair(f"{name}/model.onnx", f"{name}/model_int8.onnx", external=True)
    commit_all()
    git("tag", "base")
    assert listed("--changed-since", "base") == {}
    models.save(models.nbits(models.mlp()), Path("a/model_int8.onnx"))
    commit_all()
    git("rm", "-q", "b/model_int8.onnx.data")
    touch("c/model_int4.onnx")
    assert list(listed("--changed-since", "base")) == ["a/model_int8.onnx", "b/model_int8.onnx", "c/model_int4.onnx"]
    assert list(listed("--changed")) == ["b/model_int8.onnx"]
    assert "git cannot compare" in refusal("list", "--changed-since=--output=x")


def test_shards_split_by_size_and_cover_everything_once():
    for name, size in {"a": 10, "b": 100, "c": 40, "d": 30, "e": 20}.items():
        write(f"{name}_int8.onnx", b"\xff" * size)
    shares = [[name[0] for name in listed("--shard", f"{index}/2")] for index in (1, 2)]
    assert shares == [["b"], ["a", "c", "d", "e"]]
    empty = json_of("check", "--shard", "9/9")
    assert (empty["ok"], empty["models"], empty["shard"]["index"], empty["shard"]["count"]) == (True, [], 9, 9)
    assert all("I/N" in refusal("list", "--shard", wrong) for wrong in ("0/2", "3/2", "2"))


def test_external_data_counts_towards_a_shard():
    models.save(models.mlp(), Path("large.onnx"), external=True)
    write("small.onnx", b"\xff" * (2 * Path("large.onnx").stat().st_size))
    assert list(listed("--shard", "1/2")) == ["large.onnx"]


@pytest.mark.parametrize(("quantized", "claimed"), [("out/model.onnx", True), ("out", False), ("out/*.onnx", False)])
def test_a_file_that_the_config_names_is_called_quantized(quantized, claimed):
    touch("out/model.onnx")
    write("quantvet.toml", f"[[models]]\nquantized = '{quantized}'")
    assert [pair.claimed for pair in find_pairs(Options())] == [claimed]


def test_what_a_shell_glob_brings_along_is_no_model():
    names = ("model.onnx", "model_int8.onnx", "weights.bin", "config.json", "export.py")
    touch(*names)
    assert [pair.quantized.name for pair in find_pairs(Options(paths=names))] == ["model_int8.onnx"]


def test_init_does_not_call_a_lone_float_model_quantized():
    models.save(models.cnn(), Path("lone [1]/model.onnx"))
    before = quantvet("check").stdout
    quantvet("init")
    assert quantvet("check").stdout == before
    assert "PASSED" in before
