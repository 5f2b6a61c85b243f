"""Fused attention and rotary tables, against the settings that transformers takes from config.json."""

import importlib

import numpy as np
import pytest

from tests.support import models
from tests.support.conversions import check, edit_json, errors, messages, write_checkpoint
from tests.support.graph_pairs import graph, weights
from tests.support.tools import needs_torch
from validator.architectures.attention import ROTARIES, Rotary, attention_by_layer
from validator.architectures.config import ModelConfig
from validator.loaders.transformers import effective_config

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "head_dim": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
FREQUENCIES = 10_000.0 ** -np.linspace(0, 0.75, 4)


def tables(frequencies, name="", gain=1.0, rows=256):
    angles = np.outer(np.arange(rows), frequencies)
    return {f"{kind}_cache{name}": (gain * getattr(np, kind)(angles)).astype(np.float32) for kind in ("cos", "sin")}


def decoder(*layers, before="", caches=("", ""), start="", inputs="float[B, T, 16] x", **arrays):
    """Each layer is the attributes of a GroupQueryAttention. `before` stands between the projection and it."""
    body = f"{start} h0 = Identity(x)"
    for index, (changes, cache) in enumerate(zip(layers, caches, strict=True)):
        settings = {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1, **changes}
        attributes = ", ".join(f"{name}={value}" for name, value in settings.items())
        body += f" p{index} = MatMul(h{index}, w) q{index} = {(before or 'Identity({})').format(f'p{index}')}"
        operands = f"q{index}, x, x, , , one, one, cos_cache{cache}, sin_cache{cache}"
        body += f" h{index + 1} = com.microsoft.GroupQueryAttention<{attributes}>({operands})"
    constants = {"w": weights(16, 16), "one": np.int32([1]), "half": np.float32(0.5), **(arrays or tables(FREQUENCIES))}
    return graph(f"{body} y = Identity(h{len(layers)})", inputs, **constants)


def checked(tmp_path, model, model_type, **config):
    checkpoint = tmp_path / "checkpoint"
    checkpoint.mkdir(exist_ok=True)
    write_checkpoint(checkpoint, {"w": weights(16, 16)})
    edit_json(checkpoint / "config.json", **{"model_type": model_type, "rope_theta": 1e4, **SIZES, **config})
    return check(models.save(model, tmp_path / "out" / "model.onnx"), checkpoint, only=["metadata"])


GEMMA = {"scale": 0.0625, "softcap": 50.0}


@pytest.mark.parametrize(
    ("model_type", "config", "layers", "wrong"),
    [
        ("llama", {}, [{}, {"scale": 0.353553, "local_window_size": -1, "softcap": 0.0}], None),
        ("llama", {}, [{}, {"scale": 0.37}], "h2: its scale is 0.37, but config.json gives 0.353553"),
        ("llama", {}, [{}, {"scale": 0.3556}], None),
        ("llama", {}, [{}, {"scale": 0.3576}], "h2: its scale is 0.3576"),
        ("llama", {"vision_config": {}}, [{}, {"scale": 0.37}], "h2: its scale is 0.37"),
        ("llama", {}, [{"softcap": 9.0}, {}], "h1: its softcap is 9, but config.json gives none"),
        ("llama", {}, [{"do_rotary": 0}] * 2, "h1: its rotary embedding is none, but config.json gives halves"),
        ("llama", {}, [{}, {"rotary_interleaved": 1}], "h2: its rotary embedding is interleaved"),
        ("llama", {}, [{}, {"kv_num_heads": 1}], "h2: its kv_num_heads is 1"),
        ("llama", {}, [{"local_window_size": 9}, {}], "h1: its sliding window is 9 tokens, but config.json gives none"),
        ("llama", {"sliding_window": 9}, [{}, {"local_window_size": 256}], None),
        ("cohere", {}, [{"rotary_interleaved": 1}] * 2, None),
        ("granite", {"attention_multiplier": 0.1}, [{}, {"scale": 0.1}], "h1: its scale is 0.353553"),
        ("mistral", {}, [{}, {}], None),
        ("mistral", {"sliding_window": 48}, [{"local_window_size": 48}, {"local_window_size": 47}], None),
        ("mistral", {"sliding_window": 48}, [{"local_window_size": 49}, {}], "window is wrong in 2 layers"),
        ("qwen2", {"sliding_window": 48}, [{}, {}], None),
        ("qwen2", {"sliding_window": 48, "use_sliding_window": True}, [{}, {"local_window_size": 48}], None),
        ("gemma2", {"sliding_window": 48}, [GEMMA | {"local_window_size": 48}, GEMMA], None),
        ("gemma2", {"sliding_window": 48}, [GEMMA | {"local_window_size": 48}] * 2, "h2: its sliding window is 48"),
        ("smollm3", {"no_rope_layers": [1, 0]}, [{}, {"do_rotary": 0}], None),
        ("smollm3", {"no_rope_layers": [1, 0]}, [{}, {}], "h2: its rotary embedding is halves"),
        ("unheard_of", {}, [{"scale": 1.0}, {}], None),
    ],
)
def test_the_settings_of_each_layer(tmp_path, model_type, config, layers, wrong):
    report = checked(tmp_path, decoder(*layers), model_type, **config)
    assert [wrong in f"{found.subject}: {found.message}" for found in report.findings] == ([True] if wrong else [])
    assert report.ok == (wrong is None)


ROTATION = "com.microsoft.RotaryEmbedding({}, one, cos_cache, sin_cache)"


@pytest.mark.parametrize(
    ("before", "layer", "is_sound"),
    [
        (ROTATION, {"do_rotary": 0}, True),
        (ROTATION, {}, False),
        (ROTATION.replace("(", "<interleaved=1>("), {"do_rotary": 0}, False),
        ("Mul({}, x)", {"do_rotary": 0}, True),
        ("Mul({}, x)", {"do_rotary": 0, "scale": 1.0}, False),
        ("Mul(half, {})", {"scale": 0.707}, True),
        ("Mul(half, {})", {"scale": 1.414}, True),
        ("Mul(half, {})", {"scale": 1.0}, False),
        ("Div({}, half)", {"scale": 0.1768}, True),
        ("Div(half, {})", {"scale": 0.1768}, False),
        ("Mul({}, w)", {"scale": 1.0}, False),
        ("Mul({}, x)", {"rotary_interleaved": 1}, False),
    ],
)
def test_nodes_before_the_attention_may_do_its_work(tmp_path, before, layer, is_sound):
    assert checked(tmp_path, decoder(layer, layer, before=before), "llama").ok == is_sound


@pytest.mark.parametrize(
    ("body", "config", "wrong"),
    [
        (
            "y = com.microsoft.MultiHeadAttention<scale=1.0>(r, x, x)",
            {},
            "its scale is 1, but config.json gives 0.353553",
        ),
        ("y = com.microsoft.MultiHeadAttention<scale=1.0>(r, x, x)", {"vision_config": {}}, ""),
        ("y = com.microsoft.MultiHeadAttention<scale=1.0>(r, x, x)", {"audio_config": {}}, ""),
        ("y = com.microsoft.MultiHeadAttention(r, x, x)", {"sliding_window": 9}, ""),
        ("y = com.microsoft.GroupQueryAttention(r, x, x, , , x, x, , , , x)", {"sliding_window": 9}, ""),
        ("c = Concat<axis=2>(x, r) y = com.microsoft.MultiHeadAttention(c, x, x)", {}, ""),
        ("c = Reshape(r, r) y = com.microsoft.MultiHeadAttention(c, x, x)", {}, ""),
    ],
)
def test_a_tower_and_a_mask_have_settings_that_are_not_known(tmp_path, body, config, wrong):
    model = graph(f"r = com.microsoft.RotaryEmbedding(x, x, cos_cache, sin_cache) {body}", **tables(FREQUENCIES))
    assert messages(checked(tmp_path, model, "mistral", **config)) == wrong


def test_a_part_of_a_model_is_checked_only_if_its_layers_are_alike(tmp_path):
    model = decoder({"scale": 1.0}, {})
    assert not checked(tmp_path, model, "llama", num_hidden_layers=4).ok
    assert checked(tmp_path, model, "gemma2", num_hidden_layers=4).ok


@pytest.mark.parametrize(("is_decoder", "causal"), [(False, 0), (False, 1), (True, 1)])
def test_an_encoder_attends_both_ways(tmp_path, is_decoder, causal):
    model = graph(f"y = com.microsoft.Attention<num_heads=2, unidirectional={causal}>(x, w)", w=weights(8, 48))
    assert checked(tmp_path, model, "bert", is_decoder=is_decoder, rope_theta=None).ok == (is_decoder or not causal)


@pytest.mark.parametrize("caches", [("_local", ""), ("", "_local"), ("", ""), ("_local", "_local")])
def test_gemma_3_turns_by_another_table_where_it_has_a_window(tmp_path, caches):
    arrays = tables(FREQUENCIES, "_local") | tables(1e6 ** -np.linspace(0, 0.75, 4))
    model = decoder({"scale": 0.0625, "local_window_size": 48}, {"scale": 0.0625}, caches=caches, **arrays)
    config = {"sliding_window": 48, "sliding_window_pattern": 2, "rope_theta": 1e6}
    assert checked(tmp_path, model, "gemma3_text", **config).ok == (caches == ("_local", ""))


@pytest.mark.parametrize(("cosines", "sines", "is_sound"), [("a", "b", True), ("b", "a", False)])
def test_the_tables_are_known_by_their_inputs(tmp_path, cosines, sines, is_sound):
    cos, sin = tables(FREQUENCIES).values()
    attention = f"com.microsoft.GroupQueryAttention<do_rotary=1>(x, x, x, , , one, one, {cosines}, {sines})"
    assert checked(tmp_path, graph(f"y = {attention}", one=np.int32([1]), a=cos, b=sin), "llama").ok == is_sound


@pytest.mark.parametrize(("factor", "is_sound"), [(1.003, True), (1.01, False)])
def test_inverse_frequencies_may_have_been_rounded_to_bfloat16(tmp_path, factor, is_sound):
    model = graph("a = Mul(x, inverse) y = Cos(a)", inverse=np.float32(FREQUENCIES * factor))
    assert checked(tmp_path, model, "llama").ok == is_sound


SHORT, LONG = np.array([1, 1.1, 1.2, 1.3]), np.array([1, 2, 3, 4.0])
LONGROPE = {
    "original_max_position_embeddings": 64,
    "rope_scaling": {"type": "longrope", "short_factor": SHORT.tolist(), "long_factor": LONG.tolist()},
}
GAIN = (1 + np.log(4) / np.log(64)) ** 0.5


@pytest.mark.parametrize(
    ("factors", "rows", "inputs", "wrong"),
    [
        (SHORT, 256, "float[B, T, 16] x", "holds only short_factor, so it is wrong past 64 tokens"),
        (SHORT, 64, "float[B, T, 16] x", None),
        (SHORT, 256, "float[B, 64, 16] x", None),
        (LONG, 256, "float[B, T, 16] x", "holds only long_factor"),
    ],
)
def test_longrope_with_one_table(tmp_path, factors, rows, inputs, wrong):
    model = decoder({}, {}, inputs=inputs, **tables(FREQUENCIES / factors, gain=GAIN, rows=rows))
    report = checked(tmp_path, model, "phi3", **LONGROPE)
    assert errors(report) == ({("rotary_table_wrong", "cos_cache")} if wrong else set())
    assert (wrong or "") in messages(report)


def test_longrope_reaches_as_far_as_its_longest_table(tmp_path):
    arrays = tables(FREQUENCIES / SHORT, "_a", GAIN, rows=64) | tables(FREQUENCIES / SHORT, "_b", GAIN)
    assert not checked(tmp_path, decoder({}, {}, caches=("_a", "_b"), **arrays), "phi3", **LONGROPE).ok


def test_longrope_needs_no_long_table_if_the_context_is_short(tmp_path):
    model = decoder({}, {}, **tables(FREQUENCIES / SHORT))
    assert checked(tmp_path, model, "phi3", **LONGROPE, max_position_embeddings=64).ok


def test_an_if_that_gives_no_rotary_tables_may_test_any_length(tmp_path):
    switch = """n = Size(x) is_long = Greater(n, limit) z = If(is_long) <
        then_branch = a () => (float[] za) { za = Tanh(x) }, else_branch = b () => (float[] zb) { zb = Relu(x) }>"""
    arrays = tables(FREQUENCIES / SHORT, gain=GAIN, rows=64)
    model = decoder({}, {}, start=switch, before="Add({}, z)", limit=np.array(9), **arrays)
    assert checked(tmp_path, model, "phi3", **LONGROPE).ok


@pytest.mark.parametrize(
    ("past", "until", "limit", "subjects"),
    [
        (LONG, SHORT, 64, set()),
        (LONG, SHORT, 128, {"cos_cache"}),
        (SHORT, LONG, 64, {"cos_cache_a", "sin_cache_a", "cos_cache_b", "sin_cache_b"}),
    ],
)
def test_longrope_with_a_switch_between_its_tables(tmp_path, past, until, limit, subjects):
    switch = """n = Size(x) is_long = Greater(n, limit) cos_cache, sin_cache, other = If(is_long) <
        then_branch = a () => (ca, sa, oa) { ca = Identity(cos_cache_a) sa = Identity(sin_cache_a) oa = Tanh(x) },
        else_branch = b () => (cb, sb, ob) { cb = Identity(cos_cache_b) sb = Identity(sin_cache_b) ob = Tanh(x) }>"""
    arrays = tables(FREQUENCIES / past, "_a", GAIN) | tables(FREQUENCIES / until, "_b", GAIN, rows=64)
    report = checked(tmp_path, decoder({}, {}, start=switch, limit=np.array(limit), **arrays), "phi3", **LONGROPE)
    assert {subject for _, subject in errors(report)} == subjects


@needs_torch
@pytest.mark.parametrize("model_type", [name for name, rotary in ROTARIES.items() if rotary is not Rotary.NONE])
def test_a_decoder_attends_as_in_transformers(model_type):
    """Each layer runs with an attention function that records what it is given."""
    import torch
    import transformers

    values = {**SIZES, "num_hidden_layers": 4, "sliding_window": 3, "vocab_size": 8, "intermediate_size": 8}
    values |= {"model_type": model_type, "pad_token_id": 0, "moe_intermediate_size": 8, "partial_rotary_factor": 1.0}
    values |= {"rotary_pct": 1.0, "shared_expert_intermediate_size": 8}
    config = transformers.AutoConfig.for_model(**values)
    calls = []

    def record(module, query, key, value, mask, scaling, softcap=None, **_):
        seen = int((mask[0, 0, -1] == 0).sum())
        calls.append((scaling, softcap or 0, seen % 6, rotary_of(query[0, 0, 0], query[0, 0, 1])))
        return torch.zeros_like(query).transpose(1, 2), None

    def rotary_of(first, second):
        """All tokens are the same, so the queries differ only by their turn, which keeps the length of each pair."""
        if torch.allclose(first, second):
            return Rotary.NONE
        lengths = [query.reshape(2, -1).norm(dim=0) for query in (first, second)]
        return Rotary.HALVES if torch.allclose(*lengths) else Rotary.INTERLEAVED

    masks = importlib.import_module("transformers.masking_utils")
    transformers.AttentionInterface.register("record", record)
    transformers.AttentionMaskInterface.register("record", masks.eager_mask)
    torch.manual_seed(0)
    with torch.no_grad():
        transformers.AutoModel.from_config(config, attn_implementation="record").eval()(torch.ones(1, 6).long())

    expected = attention_by_layer(ModelConfig(effective_config(values)))
    assert calls == [(pytest.approx(each.scale), each.softcap, each.window, each.rotary) for each in expected]
