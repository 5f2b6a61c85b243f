"""The rotary frequencies of a config. The right values are those of transformers 5.27's ROPE_INIT_FUNCTIONS."""

import pytest

from validator.architectures.config import ModelConfig
from validator.bridges.gguf.converter.computed import computed_tensors, constant_gains
from validator.bridges.rope import Use, rotary_size, rotations

TRAINED = "original_max_position_embeddings"
UNSCALED = [1, 0.1, 0.01, 0.001]
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, TRAINED: 1024}
YARN = {"rope_type": "yarn", "factor": 4, TRAINED: 1024}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 2, 4, 5], "long_factor": [2, 4, 10, 20.0], TRAINED: 256}


def config(rope, **settings):
    sizes = {"head_dim": 8, "max_position_embeddings": 4096}
    return ModelConfig({**sizes, "rope_parameters": {"rope_theta": 1e4, **rope}, **settings})


def described(rotation):
    return rotation.use, pytest.approx(rotation.frequencies.tolist(), rel=1e-5), pytest.approx(rotation.gain)


@pytest.mark.parametrize(
    ("rope", "frequencies", "gain"),
    [
        ({}, UNSCALED, 1),
        ({"partial_rotary_factor": 0.5}, [1, 0.01], 1),
        ({"rope_type": "dynamic", "factor": 4}, UNSCALED, 1),
        ({"rope_type": "linear", "factor": 4}, [0.25, 0.025, 0.0025, 0.00025], 1),
        ({"rope_type": "linear", "factor": 0}, UNSCALED, 1),
        (LLAMA3, [1, 0.1, 0.00308676, 0.000125], 1),
        (LLAMA3 | {"high_freq_factor": 1}, [1, 0.1, 0.01, 0.000125], 1),
        (YARN, [1, 0.075, 0.005, 0.00025], 1.138629),
        (YARN | {"truncate": False}, [1, 0.0853986, 0.00355697, 0.00025], 1.138629),
        (YARN | {TRAINED: None}, [1, 0.1, 0.00625, 0.00025], 1.138629),
        (YARN | {TRAINED: 64}, [1, 0.0625, 0.0025, 0.00025], 1.138629),
        (YARN | {"beta_slow": 1e-9, "attention_factor": 2}, [1, 0.0892857, 0.00785714, 0.000678571], 2),
        (YARN | {"factor": 1}, UNSCALED, 1),
        (YARN | {"partial_rotary_factor": 0.5}, [1, 0.00625], 1.138629),
    ],
    ids=str,
)
def test_one_rotation(rope, frequencies, gain):
    assert list(map(described, rotations(config(rope)))) == [(Use.ALWAYS, frequencies, gain)]


@pytest.mark.parametrize(
    ("changes", "gain"),
    [({}, 1.224745), ({"factor": 4}, 1.118034), ({TRAINED: 8192}, 1), ({"attention_factor": 3}, 3)],
    ids=str,
)
def test_longrope_has_a_rotation_for_each_length(changes, gain):
    assert list(map(described, rotations(config(LONGROPE | changes)))) == [
        (Use.SHORT, [1, 0.05, 0.0025, 0.0002], gain),
        (Use.LONG, [0.5, 0.025, 0.001, 0.00005], gain),
    ]


def test_layers_with_a_window_have_their_own_base_and_no_scaling():
    _, local = rotations(config(YARN, rope_local_base_freq=16))
    assert described(local) == (Use.LOCAL, [1, 0.5, 0.25, 0.125], 1)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": None},
        {"rope_theta": 1},
        {"partial_rotary_factor": 0.125},
        {"rope_type": "future"},
        YARN | {"factor": 0.5},
        YARN | {"mscale": 0.7},
        YARN | {"partial_rotary_factor": 0.25},
        LONGROPE | {TRAINED: 1},
        *(LONGROPE | {"long_factor": odd} for odd in (None, [1, 2], [1, 2, 4, 0], [1, 2, 4, "5"], [1, 2, 4, 2**63])),
    ],
    ids=str,
)
def test_a_config_that_does_not_determine_them_gives_none(rope):
    assert rotations(config(rope, rope_local_base_freq=16)) == []


@pytest.mark.parametrize(("size", "is_taken"), [(1, False), (2, True), (16_384, True), (16_386, False)])
def test_a_config_cannot_ask_for_a_table_of_any_size(size, is_taken):
    assert rotary_size(config({}, head_dim=size)) == (size if is_taken else None)
    assert bool(dict(computed_tensors(config({"rope_type": "proportional"}, global_head_dim=size)))) == is_taken


@pytest.mark.parametrize(
    ("rope", "settings", "tables"),
    [
        ({}, {"global_head_dim": 8}, {}),
        (LLAMA3 | {"partial_rotary_factor": 0.5}, {}, {"rope_freqs": [1, 3.239643, 1, 1]}),
        (
            {"rope_type": "proportional", "partial_rotary_factor": 0.5},
            {"per_layer_config": {"0": {}, "1": {"head_dim": 8}}},
            {"rope_freqs": [1, 1, 1e30, 1e30]},
        ),
        (
            LONGROPE | {"short_factor": [1, 200]},
            {},
            {"rope_factors_long": [2, 4, 10, 20], "rope_factors_short": [1, 200]},
        ),
    ],
    ids=str,
)
def test_the_divisors_that_a_gguf_file_stores(rope, settings, tables):
    found = {name: values.tolist() for name, values in computed_tensors(config(rope, **settings))}
    assert found == {f"{name}.weight": pytest.approx(values, rel=1e-5) for name, values in tables.items()}


def test_constant_gains_are_as_wide_as_a_head_in_each_block_with_queries():
    kinds, names = {"attn_q_norm": "scale", "attn_k_norm": None}, ["blk.0.ffn_up.weight", "blk.1.attn_q.weight"]
    gains = constant_gains(config({}, head_dim=2, scale=3), kinds, names)
    assert {name: values.tolist() for name, values in gains.items()} == {
        "blk.1.attn_q_norm.weight": [3, 3],
        "blk.1.attn_k_norm.weight": [1, 1],
    }
