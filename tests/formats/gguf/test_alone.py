"""What a GGUF file shows without a source."""

import subprocess

import numpy as np
import pytest

from tests.support import gguf_models as g

VALUE = "blk.0.attn_v.weight"
MISMATCH = "declared_size_mismatch"


def found(path):
    """The rule, subject and severity of every error and warning, but for the one about the missing source."""
    findings = g.check(path).models[0].findings
    return {(f.rule, f.subject, f.severity) for f in findings if f.severity != "note" and f.rule != "source_not_found"}


def write(tmp_path, keys, tensors=None, **options):
    return g.write(tmp_path / "q.gguf", tensors or g.whole_weights(), "Q8_0", {**g.WHOLE_KEYS, **keys}, **options)


@pytest.mark.parametrize("kind", ["F16", "Q4_0", "Q8_0"])
@pytest.mark.parametrize("value", [0, 0.25])
def test_a_model_whose_matrices_are_constant_fails(tmp_path, kind, value):
    tensors = {name: np.full_like(values, value) for name, values in g.weights().items()}
    assert found(g.write(tmp_path / "q.gguf", tensors, kind)) == {("weights_constant", g.EMBEDDING, "error")}


def test_blocks_that_lost_their_scales_are_constant_whatever_their_codes(tmp_path):
    path = g.write(tmp_path / "q.gguf", g.weights(), "Q4_0")
    for name in (g.EMBEDDING, g.GATE, g.UP):
        g.blocks(path, name)[:, :2] = 0
    assert found(path) == {("weights_constant", g.EMBEDDING, "error")}


def test_one_blank_matrix_warns_and_sparse_ones_and_zero_biases_do_not(tmp_path):
    tensors = {**g.weights(), "blk.0.ffn_up.bias": np.zeros(256, np.float32)}
    tensors[g.GATE][:-1] = 0
    assert found(g.write(tmp_path / "q.gguf", tensors, "Q8_0")) == set()
    tensors[g.UP][:] = 0
    assert found(g.write(tmp_path / "q.gguf", tensors, "Q8_0")) == {("weights_constant", g.UP, "warning")}


def test_a_source_decides_whether_a_matrix_should_be_blank(tmp_path):
    tensors = {**g.weights(), g.UP: np.zeros((32, 256), np.float32)}
    assert (
        g.said(g.check(g.write(tmp_path / "q.gguf", tensors, "Q8_0"), g.write(tmp_path / "s.gguf", tensors))) == set()
    )


@pytest.mark.parametrize(
    ("keys", "subject", "words"),
    [
        ({"llama.block_count": 4}, "llama.block_count", "it is 4, but blk.1 has no tensors"),
        ({"llama.block_count": 2**32 - 1}, "llama.block_count", "tensors for 1 of the layers"),
        ({"llama.block_count": 0}, "llama.block_count", "there are also tensors of blk.0"),
        ({"llama.attention.head_count": 8}, "llama.attention.head_count_kv", "is [64, 256], but llama.cpp needs [32,"),
        ({"llama.attention.head_count_kv": 2}, "llama.attention.head_count_kv", "attention.head_count_kv is 2"),
        ({"llama.attention.head_count_kv": None}, "llama.attention.head_count_kv", "head_count_kv is absent"),
        ({"llama.attention.value_length": 32}, "llama.attention.head_count_kv", f"{VALUE} is [64, 256]"),
        ({"llama.feed_forward_length": 64}, "llama.feed_forward_length", "needs [64, 256]"),
        ({"llama.feed_forward_length": None}, "llama.feed_forward_length", "feed_forward_length is absent"),
        ({"tokenizer.ggml.tokens": list("abc")}, "tokenizer.ggml.tokens", "there are 3 tokens"),
        ({"tokenizer.ggml.scores": [0.0] * 31}, "tokenizer.ggml.scores", "it has 31 items"),
    ],
)
def test_a_size_that_the_tensors_contradict(tmp_path, keys, subject, words):
    path = write(tmp_path, keys)
    assert found(path) == {(MISMATCH, subject, "error")}
    assert words in g.message(g.check(path), MISMATCH)


def test_a_layer_that_is_missing_in_the_middle_and_a_head_of_another_size(tmp_path):
    tensors = {name: values for name, values in g.whole_weights(3).items() if not name.startswith("blk.1.")}
    assert found(write(tmp_path, {"llama.block_count": 3}, tensors)) == {(MISMATCH, "llama.block_count", "error")}
    tensors = {**g.whole_weights(), g.OUTPUT: g.weights(rows=31)[g.UP]}
    assert found(write(tmp_path, {}, tensors)) == {(MISMATCH, "tokenizer.ggml.tokens", "error")}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"llama.attention.head_count": 8, "llama.attention.head_count_kv": 2},
        {"llama.attention.head_count": [4], "llama.attention.head_count_kv": [1]},
        {"llama.vocab_size": 33},
        {"tokenizer.ggml.eos_token_id": 31, "tokenizer.ggml.padding_token_id": 2**32 - 1},
    ],
    ids=str,
)
def test_sound_declarations(tmp_path, keys):
    assert found(write(tmp_path, keys)) == set()


def test_an_architecture_that_we_do_not_know_may_shape_its_attention_as_it_likes(tmp_path):
    keys = {"novel.block_count": 1, "novel.embedding_length": 256, "novel.attention.head_count": 3}
    assert found(write(tmp_path, keys, architecture="novel")) == {
        ("required_key_missing", "novel.context_length", "error")
    }
    keys["novel.context_length"] = 64
    path = write(tmp_path, {**keys, "novel.embedding_length": 128}, architecture="novel")
    assert found(path) == {(MISMATCH, "novel.embedding_length", "error")}
    assert found(write(tmp_path, keys, architecture="novel")) == set()
    path = write(tmp_path, {**keys, "tokenizer.ggml.tokens": list("abc")}, architecture="novel")
    assert found(path) == {(MISMATCH, "tokenizer.ggml.tokens", "warning")}


def test_a_file_may_hold_only_the_layer_that_predicts_further_tokens(tmp_path):
    tensors = {"blk.7.ffn_up.weight": g.weights()[g.UP]}
    keys = {"novel.block_count": 8, "novel.nextn_predict_layers": 1}
    assert found(write(tmp_path, keys, tensors, architecture="novel")) == set()
    path = write(tmp_path, {"novel.block_count": 8}, tensors, architecture="novel")
    assert found(path) == {(MISMATCH, "novel.block_count", "error")}


@pytest.mark.parametrize(("blocks", "severity"), [((0, 1), "warning"), ((0, 2), "error")])
def test_an_unknown_architecture_may_reuse_its_blocks_but_skips_none(tmp_path, blocks, severity):
    tensors = {f"blk.{block}.ffn_up.weight": g.weights()[g.UP] for block in blocks}
    path = write(tmp_path, {"novel.block_count": 7}, tensors, architecture="novel")
    assert found(path) == {(MISMATCH, "novel.block_count", severity)}


def test_the_layers_of_a_missing_shard_contradict_nothing(tmp_path):
    write(tmp_path, {"llama.block_count": 2}, g.whole_weights(2), split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    assert found(first) == set()
    second.unlink()
    assert found(first) == {("gguf_shard_missing", second.name, "error")}


@pytest.mark.parametrize(
    ("name", "token_id", "severity"), [("eos", 32, "error"), ("bos", 2**31, "error"), ("padding", 32, "warning")]
)
def test_a_token_id_outside_the_vocabulary(tmp_path, name, token_id, severity):
    key = f"tokenizer.ggml.{name}_token_id"
    assert found(write(tmp_path, {key: token_id})) == {("token_id_out_of_range", key, severity)}


@pytest.mark.parametrize(
    ("code", "file_type", "is_refused"),
    [
        *((removed, None, True) for removed in (4, 5, 31, 33, 36, 38)),
        (42, 7, False),
        (43, 7, False),
        (44, 7, True),
        (44, 77, False),
        (59, None, False),
        (60, None, True),
        (2**24 + 2, 77, True),
    ],
)
def test_a_type_code_is_refused_unless_a_newer_llama_cpp_may_know_it(tmp_path, code, file_type, is_refused):
    path = write(tmp_path, {"general.file_type": file_type})
    g.patch_info(path, g.UP, code=code)
    expected = ("gguf_type_refused", g.UP, "error") if is_refused else ("gguf_unsupported", g.UP, "warning")
    assert found(path) == {expected}


def test_the_first_shard_must_count_the_tensors(tmp_path):
    write(tmp_path, {}, split_max_tensors=7)
    first, second = sorted(tmp_path.iterdir())
    for shard, expected in ((second, set()), (first, {("gguf_shard_mismatch", first.name, "error")})):
        shard.write_bytes(shard.read_bytes().replace(b"split.tensors.count", b"split.tensors.other"))
        assert found(first) == expected


@pytest.mark.parametrize(
    ("name", "kind", "is_misleading"),
    [
        ("m-Q4_K_M", "Q8_0", True),
        ("m.q8_0", "Q4_0", True),
        ("m-UD-Q4_K_XL", "Q4_0", True),
        ("m-Q4_K_M", "Q5_0", True),
        ("m-F16", "Q8_0", True),
        ("m-bf16", "F16", True),
        ("m-F16-Q4_0", "Q8_0", True),
        ("m-q4", "Q8_0", True),
        ("m-int8", "Q4_0", True),
        ("m_q8_0", "Q8_0", False),
        ("m-bf16-Q4_0", "Q4_0", False),
        ("m-Q4_0-embedding-Q8_0", "Q4_0", False),
        ("m-MXFP4_MOE", "Q8_0", False),
        ("m-f16", "F16", False),
        ("m-q4", "Q4_1", False),
        ("m-int4", "Q4_0", False),
        ("seq4_0-v2", "Q8_0", False),
    ],
)
def test_a_name_that_says_another_scheme(tmp_path, name, kind, is_misleading):
    path = g.write(tmp_path / f"{name}.gguf", g.weights(), kind)
    assert found(path) == ({("name_contradicts_contents", path.as_posix(), "warning")} if is_misleading else set())


@g.needs_llama
@pytest.mark.parametrize("width", [256, 96])
@pytest.mark.parametrize("preset", ["Q2_K", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_XS", "IQ3_M", "TQ1_0"])
def test_what_llama_quantize_writes_bears_its_name_out(tmp_path, preset, width):
    source = g.write(tmp_path / "source.gguf", g.weights(rows=32, width=width))
    path = g.llama_quantize(source, tmp_path / f"m-{preset}.gguf", preset)
    assert found(path) == ({("gguf_type_fell_back", path.as_posix(), "warning")} if width % 256 else set())


@g.needs_llama
@pytest.mark.parametrize(("name", "is_misleading"), [("Q4_K_S", True), ("Q4_K_L", False), ("Q4_K", False)])
def test_the_recorded_preset_tells_mixes_of_one_type_apart(tmp_path, name, is_misleading):
    path = g.llama_quantize(g.write(tmp_path / "source.gguf", g.weights()), tmp_path / f"m-{name}.gguf", "Q4_K_M")
    assert {rule for rule, *_ in found(path)} == ({"name_contradicts_contents"} if is_misleading else set())


@g.needs_llama
@pytest.mark.parametrize("code", [4, 31, 44, 140])
def test_llama_cpp_does_refuse_those_codes(tmp_path, code):
    path = write(tmp_path, {"general.file_type": 7})
    g.patch_info(path, g.UP, code=code)
    done = subprocess.run([g.LLAMA / "bin" / "llama-gguf-hash", "--xxh64", path], capture_output=True, cwd=tmp_path)
    assert g.UP.encode() in done.stderr
    assert not done.stdout
