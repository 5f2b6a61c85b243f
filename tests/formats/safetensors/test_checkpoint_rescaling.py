"""SmoothQuant's and AWQ's factors, moved by this test's own account of each architecture, must cancel."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.support.checkpoints import BF16, Checked, compressed_tensors_config, round_to_nearest, save

WIDTH = 128
HEAD = 32
RULE = "rescaling_does_not_cancel"
# Two of the four heads share each head of values.
SHARED_VALUES = np.arange(2 * HEAD).reshape(2, HEAD).repeat(2, axis=0).ravel()
ATTENTION = {"self_attn.q_proj": (128, 128), "self_attn.k_proj": (64, 128), "self_attn.v_proj": (64, 128)}
GATED = {"mlp.gate_proj": (192, 128), "mlp.up_proj": (192, 128)}


@dataclass
class Architecture:
    block: str
    norms: dict
    """Each norm's readers, with their shapes."""
    links: dict
    """Each last matrix's producer, and the producer's row for each of its columns."""
    config: dict = field(default_factory=dict)
    offset: float = 0
    biases: bool = False


LLAMA_LINKS = {
    "self_attn.o_proj": ("self_attn.v_proj", SHARED_VALUES),
    "mlp.down_proj": ("mlp.up_proj", np.arange(192)),
}
EXPERTS = {f"mlp.experts.{number}.{part}": (64, 128) for number in range(2) for part in ("w1", "w3")}
ARCHITECTURES = {
    "llama": Architecture(
        "model.layers.0", {"input_layernorm": ATTENTION, "post_attention_layernorm": GATED}, LLAMA_LINKS
    ),
    "gemma2": Architecture(
        "language_model.model.layers.0",
        {"input_layernorm": ATTENTION, "pre_feedforward_layernorm": GATED, "post_attention_layernorm": {}},
        LLAMA_LINKS,
        offset=1,
    ),
    "cohere": Architecture("model.layers.0", {"input_layernorm": ATTENTION | GATED}, LLAMA_LINKS),
    "phi3": Architecture(
        "model.layers.0",
        {
            "input_layernorm": {"self_attn.qkv_proj": (256, 128)},
            "post_attention_layernorm": {"mlp.gate_up_proj": (192, 128)},
        },
        {
            "self_attn.o_proj": ("self_attn.qkv_proj", 192 + SHARED_VALUES),
            "mlp.down_proj": ("mlp.gate_up_proj", np.arange(96, 192)),
        },
    ),
    "mixtral": Architecture(
        "model.layers.0",
        {"post_attention_layernorm": {"mlp.gate": (8, 128)} | EXPERTS, "input_layernorm": ATTENTION},
        {f"mlp.experts.{number}.w2": (f"mlp.experts.{number}.w3", np.arange(64)) for number in range(2)},
    ),
    "opt": Architecture(
        "model.decoder.layers.0",
        {"self_attn_layer_norm": ATTENTION, "final_layer_norm": {"fc1": (192, 128)}},
        {"fc2": ("fc1", np.arange(192)), "self_attn.out_proj": ("self_attn.v_proj", SHARED_VALUES)},
        {"activation_function": "relu"},
        biases=True,
    ),
    "gpt_neox": Architecture(
        "gpt_neox.layers.0",
        {
            "input_layernorm": {"attention.query_key_value": (384, 128)},
            "post_attention_layernorm": {"mlp.dense_h_to_4h": (192, 128)},
        },
        {"attention.dense": ("attention.query_key_value", np.arange(384).reshape(4, 3, HEAD)[:, 2].ravel())},
        biases=True,
    ),
}


def rescaled_pair(name, architecture=None):
    """Return a block's tensors before and after every factor was moved, by their names within the block."""
    architecture = architecture or ARCHITECTURES[name]
    rng = np.random.default_rng(0)
    shapes = {reader: shape for readers in architecture.norms.values() for reader, shape in readers.items()}
    shapes |= {consumer: (WIDTH, len(rows)) for consumer, (_, rows) in architecture.links.items()}
    before = {f"{module}.weight": rng.normal(0, 0.02, shape) for module, shape in shapes.items()}
    before |= {f"{norm}.weight": rng.uniform(0.5, 1.5, WIDTH) - architecture.offset for norm in architecture.norms}
    if architecture.biases:
        before |= {key.replace("weight", "bias"): rng.normal(0, 0.1, len(values)) for key, values in before.items()}
    before = {key: values.astype(BF16).astype(np.float32) for key, values in before.items()}

    after = {key: values.copy() for key, values in before.items()}
    for norm, readers in architecture.norms.items():
        factor = rng.lognormal(0, 0.3 * bool(readers), WIDTH)
        after[f"{norm}.weight"] = (after[f"{norm}.weight"] + architecture.offset) / factor - architecture.offset
        if architecture.biases:
            after[f"{norm}.bias"] /= factor
        for reader in readers:
            after[f"{reader}.weight"] *= factor
    for consumer, (producer, rows) in architecture.links.items():
        factor = np.ones(shapes[producer][0])
        factor[rows] = rng.lognormal(0, 0.3, len(rows))
        after[f"{producer}.weight"] /= factor[:, None]
        if architecture.biases:
            after[f"{producer}.bias"] /= factor
        after[f"{consumer}.weight"] *= factor[rows]
    return before, after


def check(folder, name, before, after, bits=4, recipe="AWQModifier:", architecture=None):
    architecture = architecture or ARCHITECTURES[name]
    before, after = (
        {f"{architecture.block}.{key}": values for key, values in side.items()} for side in (before, after)
    )
    config = {"model_type": name, "num_attention_heads": WIDTH // HEAD, **architecture.config}
    source = save(folder / "source", {key: values.astype(BF16) for key, values in before.items()}, config)
    config["quantization_config"] = compressed_tensors_config(bits, 32)
    model = save(folder / "model", round_to_nearest(after, bits, 32), config)
    if recipe:
        (model / "recipe.yaml").write_text(recipe)
    return Checked(model, source)


@pytest.mark.parametrize("recipe", ["AWQModifier:", None])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_factors_that_cancel_are_explained(tmp_path, name, bits, recipe):
    checked = check(tmp_path, name, *rescaled_pair(name), bits, recipe)
    assert (checked.status, checked.warnings, checked.verified) == ("success", set(), 1)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_norm_that_kept_its_values(tmp_path, name):
    before, after = rescaled_pair(name)
    norm, readers = next(iter(ARCHITECTURES[name].norms.items()))
    after |= {key: values for key, values in before.items() if key.startswith(norm)}
    checked = check(tmp_path, name, before, after)
    block = ARCHITECTURES[name].block
    assert checked.subjects(RULE) == {f"{block}.{reader}.weight" for reader in readers}
    assert f"{block}.{norm}.weight, which feeds it, has the source's values" in checked.message(RULE)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        *[("llama", "self_attn.k_proj"), ("llama", "mlp.down_proj"), ("cohere", "mlp.gate_proj")],
        *[("mixtral", "mlp.gate"), ("phi3", "self_attn.o_proj"), ("opt", "fc2")],
    ],
)
def test_a_reader_that_was_left_out(tmp_path, name, module):
    before, after = rescaled_pair(name)
    after[f"{module}.weight"] = before[f"{module}.weight"]
    checked = check(tmp_path, name, before, after)
    assert (checked.errors, checked.subjects(RULE)) == ({RULE}, {f"{ARCHITECTURES[name].block}.{module}.weight"})
    assert "its own columns were not" in checked.message(RULE)


def test_one_channel_of_a_norm_is_out_of_step(tmp_path):
    before, after = rescaled_pair("llama")
    after["input_layernorm.weight"][5] *= 4
    assert RULE in check(tmp_path, "llama", before, after).errors


@pytest.mark.parametrize("bias", ["self_attn_layer_norm.bias", "fc1.bias"])
def test_a_bias_that_kept_its_values(tmp_path, bias):
    before, after = rescaled_pair("opt")
    after[bias] = before[bias]
    checked = check(tmp_path, "opt", before, after)
    assert checked.subjects("tensor_changed") == {f"model.decoder.layers.0.{bias}"}


@pytest.mark.parametrize("module", ["self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_zeroed_group_is_not_taken_for_a_factor(tmp_path, module):
    before, after = rescaled_pair("llama")
    after[f"{module}.weight"][7, :32] = 0
    checked = check(tmp_path, "llama", before, after)
    assert (checked.errors, checked.subjects("weight_mismatch")) == (
        {"weight_mismatch"},
        {f"model.layers.0.{module}.weight"},
    )


def test_a_changed_norm_alone_is_damage(tmp_path):
    before, after = rescaled_pair("llama")
    checked = check(
        tmp_path, "llama", before, before | {"input_layernorm.weight": after["input_layernorm.weight"]}, recipe=None
    )
    assert checked.subjects("tensor_changed") == {"model.layers.0.input_layernorm.weight"}
    assert checked.errors == {"tensor_changed"}


def test_gemma_norms_divided_without_their_one(tmp_path):
    before, after = rescaled_pair("llama")
    assert RULE in check(tmp_path, "gemma", before, after, architecture=ARCHITECTURES["llama"]).errors


def test_gemma_norms_may_be_rounded_as_gains(tmp_path):
    before, _ = rescaled_pair("gemma2")
    rounded = {
        key: (values + 1).astype(BF16).astype(np.float32) - 1 for key, values in before.items() if values.ndim == 1
    }
    assert any((rounded[key] != before[key]).any() for key in rounded)
    assert check(tmp_path, "gemma2", before, before | rounded, recipe="QuantizationModifier:").status == "success"


def test_gelu_lets_no_factor_through(tmp_path):
    architecture = ARCHITECTURES["opt"]
    with_gelu = Architecture(
        architecture.block, architecture.norms, architecture.links, {"activation_function": "gelu"}
    )
    checked = check(tmp_path, "opt", *rescaled_pair("opt", with_gelu), bits=8, architecture=with_gelu)
    assert "model.decoder.layers.0.fc1.weight" in checked.subjects("weight_mismatch")


def test_autoawq_divides_gelu_by_a_tensor_of_its_own(tmp_path):
    before, after = rescaled_pair("gpt_neox")
    rng = np.random.default_rng(1)
    before["mlp.dense_4h_to_h.weight"] = rng.normal(0, 0.02, (WIDTH, 192)).astype(BF16).astype(np.float32)
    after["mlp.act.scales"] = rng.lognormal(0, 0.3, 192)
    after["mlp.dense_4h_to_h.weight"] = before["mlp.dense_4h_to_h.weight"] * after["mlp.act.scales"]
    checked = check(tmp_path, "gpt_neox", before, after, bits=8)
    assert (checked.status, checked.warnings) == ("success", set())


def test_a_norm_of_unknown_role_is_not_called_proven(tmp_path):
    strange = Architecture("layers.0", {"first_normalizer": ATTENTION, "second_normalizer": GATED}, {})
    checked = check(tmp_path, "new", *rescaled_pair("new", strange), architecture=strange)
    assert checked.errors == set()
    assert checked.subjects("weight_unexplained") == {
        "layers.0.first_normalizer.weight",
        "layers.0.second_normalizer.weight",
    }


def fused_experts(*, is_transposed, undone_by=None):
    """One block's experts as transformers 5 or Llama 4 stores them, rescaled if it is said which expert undoes what."""
    random = np.random.default_rng(0)
    norm, router = random.uniform(0.5, 1.5, 96), random.normal(0, 0.02, (3, 96))
    gate_up, down = random.normal(0, 0.02, (3, 128, 96)), random.normal(0, 0.02, (3, 96, 64))
    if undone_by:
        before, after_up = random.lognormal(0, 0.4, 96), random.lognormal(0, 0.4, (3, 64))
        norm, router, gate_up = norm / before, router * before, gate_up * before
        gate_up[:, 64:] /= after_up[:, :, None]
        down *= after_up[undone_by, None]
    tensors = {"post_attention_layernorm.weight": norm, "mlp.gate.weight": router}
    for name, stack in {"gate_up_proj": gate_up, "down_proj": down}.items():
        tensors[f"mlp.experts.{name}"] = stack.swapaxes(1, 2) if is_transposed else stack
    dtype = np.float16 if undone_by else np.float32
    return {f"model.layers.0.{name}": values.astype(dtype) for name, values in tensors.items()}


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("undone_by", "cancels"), [([0, 1, 2], True), ([1, 2, 0], False), ([0, 1, 1], False)])
def test_a_rescale_between_fused_experts(tmp_path, is_transposed, undone_by, cancels):
    config = {"model_type": "llama4_text" if is_transposed else "qwen3_moe"}
    source = save(tmp_path / "source", fused_experts(is_transposed=is_transposed), config)
    model = save(tmp_path / "model", fused_experts(is_transposed=is_transposed, undone_by=undone_by), config)
    step = Checked(model, source).steps["weights"]
    assert step.failed != cancels
    assert not cancels or step.facts["explained"] == {"smoothed": 4}
