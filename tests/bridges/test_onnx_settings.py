"""Head counts, epsilons and the precision of rotary tables, against config.json."""

import numpy as np
import pytest

from tests.bridges.exports import export
from tests.support.chains import saved
from tests.support.conversions import check, edit_json, messages

LLAMA = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "rope_theta": 1e4}
FREQUENCIES = np.array([1, 0.1, 0.01, 0.001])


def metadata(tmp_path, body, config, genai=None, **constants):
    path, checkpoint = saved(tmp_path, export(body, constants), {"w": np.ones(4)}, **config)
    if genai:
        edit_json(path.parent / "genai_config.json", model={"decoder": genai})
    return check(path, checkpoint, only=["metadata"])


GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("node", "config", "is_sound"),
    [
        ("Attention<q_num_heads=4, kv_num_heads=4>", GROUPED, True),
        ("Attention<q_num_heads=2, kv_num_heads=2>", GROUPED, False),
        ("GroupQueryAttention<num_heads=4, kv_num_heads=4>", GROUPED, False),
        ("GroupQueryAttention<kv_num_heads=2>", {"model_type": "chatglm", "num_attention_heads": 4}, True),
        ("GroupQueryAttention<kv_num_heads=2>", {"model_type": "bert", "num_attention_heads": 4}, False),
        ("MultiHeadAttention<num_heads=3>", {}, True),
        ("MultiHeadAttention<num_heads=3>", GROUPED | {"pruned_heads": {"0": [1]}}, True),
        ("MultiHeadAttention<num_heads=3>", GROUPED | {"vision_config": {"num_attention_heads": 3}}, True),
        ("MultiHeadAttention<num_heads=2>", GROUPED | {"vision_config": {"num_attention_heads": 3}}, False),
        ("MultiHeadAttention<num_heads=3>", GROUPED | {"is_encoder_decoder": True, "decoder_heads": [3, 5]}, True),
        ("MultiHeadAttention<num_heads=128>", GROUPED | {"audio_config": {"heads": 128}}, True),
        ("RotaryEmbedding<num_heads=3>", GROUPED, True),
    ],
)
def test_head_counts(tmp_path, node, config, is_sound):
    assert metadata(tmp_path, f"y = com.microsoft.{node}(x, x, x)", config).ok == is_sound


@pytest.mark.parametrize(("layers", "is_sound"), [(4, True), (32, False)])
def test_genai_counts_the_layers_of_whispers_decoder(tmp_path, layers, is_sound):
    config = {"model_type": "whisper", "num_hidden_layers": 32, "encoder_layers": 32, "decoder_layers": 4}
    assert metadata(tmp_path, "y = Tanh(x)", config, genai={"num_hidden_layers": layers}).ok == is_sound


def norms(*epsilons):
    nodes = (
        f"h{index + 1} = LayerNormalization<epsilon={each:.9e}>(h{index}, g)" for index, each in enumerate(epsilons)
    )
    return f"h0 = Tanh(x) {' '.join(nodes)} y = Tanh(h{len(epsilons)})"


SPELT = "p = Mul(x, x) m = ReduceMean(p) a = Add(m, epsilon) y = Sqrt(a)"


@pytest.mark.parametrize(
    ("body", "epsilon", "config", "severity"),
    [
        (norms(1e-6), None, {"model_type": "convnext", "layer_norm_eps": 1e-12}, "warning"),
        (norms(1e-6), None, {"model_type": "other", "rms_norm_eps": 1e-5}, "error"),
        (norms(1e-6, 1e-2), None, {"model_type": "convnext", "layer_norm_eps": 1e-12}, "error"),
        (norms(0), None, {"model_type": "convnext", "layer_norm_eps": 1e-12}, "error"),
        (norms(0), None, {"model_type": "bert", "layer_norm_eps": 1e-12}, "error"),
        (norms(0), None, {"model_type": "bert", "layer_norm_eps": 0.0, "eps_mode": "x", "steps": 10**400}, None),
        (norms(1), None, {"model_type": "bert", "layer_norm_eps": 1e-12, "steps": 1}, "error"),
        (norms(float(np.float16(1e-6))), None, LLAMA, None),
        ("y = LayerNormalization(x, g)", None, {"model_type": "bert", "layer_norm_eps": 1e-5}, None),
        ("y = com.microsoft.SkipLayerNormalization(x, x, g)", None, {"model_type": "bert"}, None),
        (SPELT, np.float32(1e-3), LLAMA, "error"),
        (SPELT, np.float16(1e-7), LLAMA, None),
    ],
)
def test_epsilons(tmp_path, body, epsilon, config, severity):
    report = metadata(tmp_path, body, config, g=np.ones(8), epsilon=epsilon)
    assert [finding.severity for finding in report.findings] == ([severity] if severity else [])


def test_the_largest_odd_epsilon_is_named(tmp_path):
    report = metadata(tmp_path, norms(1e-6, 1e-4, 1e-2, 1e-3), LLAMA, g=np.ones(8))
    assert messages(report) == (
        "3 of 4 norms have another epsilon than config.json: this one has 0.01, and rms_norm_eps is 1e-06"
    )


ROTATION = "y = com.microsoft.RotaryEmbedding(x, x, cosines, sines)"


def tables(rows, frequencies=FREQUENCIES, dtype=np.float32):
    angles = np.outer(np.arange(rows), frequencies)
    return {"cosines": np.cos(angles).astype(dtype), "sines": np.sin(angles).astype(dtype)}


@pytest.mark.parametrize(
    ("held", "is_sound"),
    [
        (tables(64, dtype=np.float16), True),
        (tables(64, np.tile(FREQUENCIES, 2)), True),
        (tables(64, np.repeat(FREQUENCIES, 2)), False),
        (tables(64, FREQUENCIES[:2]), False),
        (tables(4096, FREQUENCIES * (1 + 24 * 2**-24)), True),
        (tables(4096, FREQUENCIES * (1 + 48 * 2**-24)), False),
    ],
)
def test_a_rotary_table_may_be_rounded_or_hold_each_pair_twice(tmp_path, held, is_sound):
    assert metadata(tmp_path, ROTATION, LLAMA, **held).ok == is_sound


def test_the_first_wrong_angle_is_named(tmp_path):
    held = tables(64)
    held["sines"][5:, 2:] = 0.5
    assert messages(metadata(tmp_path, ROTATION, LLAMA, **held)) == (
        "at position 5, pair 2 it holds 0.5, where 0.0499792 is expected, going by config.json's rope_theta of 10000.0"
    )


@pytest.mark.parametrize(
    ("inverse", "config", "is_sound"),
    [
        (np.float16(1e10 ** -np.linspace(0, 0.75, 4)), {"rope_theta": 1e10}, True),
        (np.float32([1, 2, 3, 4]), {}, False),
        (np.float32([1, 2, 3]), {}, True),
        (np.int64([1, 2, 3, 4]), {}, True),
        (np.float32([3]), {"head_dim": 2}, True),
    ],
)
def test_which_constants_before_a_cosine_are_its_frequencies(tmp_path, inverse, config, is_sound):
    assert metadata(tmp_path, "a = Mul(x, inverse) y = Cos(a)", LLAMA | config, inverse=inverse).ok == is_sound
