"""Text as input, and the measures of a language model."""

import json

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from tests.support import models
from tests.support.running import chain, outputs
from validator.runners.texts import read_texts
from validator.system.errors import UsageError

HEADS, HEAD_SIZE, WIDTH = 2, 6, 32
TOKENS = ["?", "the", "night", "train", "left", "early", "late", "again"]


def decoder():
    """As onnxruntime-genai's builder writes it, the cache has a symbolic head size, though only one size runs."""
    b = models.Builder()
    x = b.node("Gather", [b.random("embed.weight", (len(TOKENS), WIDTH)), "input_ids"], "embed")
    cache = b.node("Add", ["past_key_values.0.key", b.random("rotation", (HEAD_SIZE,))], "cache")
    x = b.node("Add", [x, b.node("ReduceSum", [cache], "cache", keepdims=0)], "mix")
    b.linear(x, "lm_head", WIDTH, len(TOKENS))
    inputs = {
        "input_ids": (TensorProto.INT64, ["batch_size", "sequence_length"]),
        "past_key_values.0.key": (TensorProto.FLOAT, ["batch_size", HEADS, "past_sequence_length", "kv_cache_dim"]),
    }
    return b.model(inputs, "logits", ["batch_size", "sequence_length", len(TOKENS)])


def save_side_files(folder):
    vocabulary = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(TOKENS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": vocabulary}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    sizes = {"head_size": HEAD_SIZE, "num_key_value_heads": HEADS, "hidden_size": WIDTH}
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": sizes}}))


def probabilities(model, ids):
    feed = {"input_ids": np.array([ids]), "past_key_values.0.key": np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32)}
    weights = np.exp(onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0][0].astype(float))
    return weights / weights.sum(-1, keepdims=True)


def test_a_language_model_is_measured_on_the_tokens_of_the_text(tmp_path):
    source, quantized = decoder(), models.nbits(decoder())
    save_side_files(tmp_path / "q")
    (tmp_path / "text.txt").write_text("the night train\n\nleft early\n")
    facts = outputs(tmp_path, quantized, source, None, inputs=tmp_path / "text.txt").facts

    ids = [TOKENS.index(token) for token in ("the", "night", "train", "left", "early")]
    expected, found = probabilities(source, ids), probabilities(quantized, ids)
    assert (facts["is_valid"], facts["inputs"], facts["num_samples"]) == (True, "given", 2)
    assert facts["kl_divergence"] == pytest.approx(np.sum(expected * np.log(expected / found), -1).mean(), rel=1e-2)
    assert facts["top1_agreement"] == np.mean(expected.argmax(-1) == found.argmax(-1))


def test_the_head_size_of_the_cache_comes_from_the_genai_config(tmp_path):
    source, quantized = decoder(), models.nbits(decoder())
    assert outputs(tmp_path, quantized, source, None).status == "skipped"
    save_side_files(tmp_path / "q")
    result = outputs(tmp_path, quantized, source, None)
    assert (result.status, result.facts["num_samples"]) == ("ok", 5)
    assert "perplexity_ratio" in result.facts  # the fifth sample is the default text


@pytest.mark.parametrize(("model", "words"), [(decoder(), "no tokenizer.json"), (chain("Neg"), "also takes 'x'")])
def test_text_that_cannot_be_fed_is_refused_in_a_sentence(tmp_path, model, words):
    (tmp_path / "text.txt").write_text("the train")
    with pytest.raises(UsageError, match=words):
        outputs(tmp_path, model, model, None, inputs=tmp_path / "text.txt")


def test_each_form_of_a_json_line(tmp_path):
    lines = ["one", ["two", "three"], {"Prompt": "four", "label": 1}, {"text": "five", "text_pair": "six"}]
    (tmp_path / "text.jsonl").write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-16")
    assert read_texts(tmp_path / "text.jsonl", tmp_path) == [["one"], ["two", "three"], ["four"], ["five", "six"]]


@pytest.mark.parametrize(
    ("data", "words"),
    [(b" \n", "holds no text"), (b'"a"\n{', "line 2"), (b'{"label": 1}', "expected a string"), (b'"caf\xe9"', "UTF-8")],
)
def test_bad_text_is_refused_in_a_sentence(tmp_path, data, words):
    (tmp_path / "text.jsonl").write_bytes(data)
    with pytest.raises(UsageError, match=words):
        read_texts(tmp_path / "text.jsonl", tmp_path)
