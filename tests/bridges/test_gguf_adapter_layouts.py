"""LoRA files for weights that the converter stacks, transposes or scales, and those that cannot be followed."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.support.conversions import check, errors, messages, verified, write_checkpoint
from tests.support.fingerprints import values_for
from tests.support.gguf_models import write

RANK = 2
UP = "model.layers.0.mlp.up_proj"
EXPERTS = [f"model.layers.0.mlp.experts.{number}.up_proj" for number in range(2)]
STACK = "blk.0.ffn_up_exps.weight"


def matrices(module, rank=RANK):
    """A and B of a layer with 8 inputs and 16 outputs."""
    return values_for(f"{module} A", (rank, 8)), values_for(f"{module} B", (16, rank))


def stacked(modules):
    return tuple(map(np.stack, zip(*map(matrices, modules), strict=True)))


@pytest.fixture
def checked(tmp_path):
    def report(architecture, ranks, stored, base=None, whole=None, config=None, **options):
        """`ranks` has the modules that the adapter changes, and `stored` the file's A and B by the weight's name."""
        for folder in ("base", "adapter"):
            (tmp_path / folder).mkdir()
        weights = {f"{module}.weight": np.ones((16, 8), np.float32) for module in ranks}
        write_checkpoint(tmp_path / "base", weights | (base or {}))
        (tmp_path / "base/config.json").write_text(json.dumps({"model_type": "own", **(config or {})}))
        trained = {
            f"{module}.lora_{side}.weight": values
            for module, rank in ranks.items()
            for side, values in zip("AB", matrices(module, rank), strict=True)
        }
        trained = {f"base_model.model.{name}": values for name, values in (trained | (whole or {})).items()}
        safetensors.numpy.save_file(trained, tmp_path / "adapter/adapter_model.safetensors")
        settings = {"peft_type": "LORA", "base_model_name_or_path": "base", **options}
        (tmp_path / "adapter/adapter_config.json").write_text(json.dumps(settings))
        tensors = {f"{name}.lora_{side}": each[at] for name, each in stored.items() for at, side in enumerate("ab")}
        keys = {"general.type": "adapter", "adapter.type": "lora"}
        model = write(tmp_path / "lora.gguf", tensors, "F32", keys, architecture)
        return check(model, tmp_path / "adapter", only=["weights"])

    return report


def reasons(report):
    return json.dumps(report.to_dict())


def test_the_changes_of_experts_are_stacked(checked):
    report = checked("qwen2moe", dict.fromkeys(EXPERTS, RANK), {STACK: stacked(EXPERTS)})
    assert (errors(report), verified(report), report.incomplete) == (set(), 1, False)


def test_the_changes_of_experts_in_another_order_fail(checked):
    report = checked("qwen2moe", dict.fromkeys(EXPERTS, RANK), {STACK: stacked(EXPERTS[::-1])})
    assert {subject for _, subject in errors(report)} == {f"{STACK}.lora_{side}" for side in "ab"}


def test_a_transposed_weight_keeps_its_change_as_peft_stores_it(checked):
    module = "transformer.h.0.mlp.c_fc"
    base = {f"{module}.weight": np.ones((8, 16), np.float32)}
    report = checked("gpt2", {module: RANK}, {"blk.0.ffn_up.weight": matrices(module)}, base, fan_in_fan_out=True)
    assert (errors(report), verified(report), report.incomplete) == (set(), 1, False)


@pytest.mark.parametrize(
    ("architecture", "ranks", "options", "reason"),
    [
        ("qwen2moe", {EXPERTS[0]: 2, EXPERTS[1]: 4}, {}, "have different ranks"),
        ("qwen2moe", {EXPERTS[0]: 2}, {"base": {f"{EXPERTS[1]}.weight": np.ones((16, 8))}}, "what the converter makes"),
        ("falcon-h1", {"lm_head": 2}, {"config": {"lm_head_multiplier": 2}}, "what the converter makes"),
        ("qwen2vl", {"visual.blocks.0.attn.proj": 2}, {}, "no adapter to a tower"),
        ("future", {UP: 2}, {}, "is not known"),
    ],
    ids=["two ranks in a stack", "one expert of two", "a scaled weight", "a tower", "an unknown architecture"],
)
def test_a_change_that_cannot_be_followed_is_no_error(checked, architecture, ranks, options, reason):
    report = checked(architecture, ranks, {"blk.0.other.weight": matrices(UP)}, **options)
    assert (errors(report), report.incomplete) == (set(), True)
    assert reason in reasons(report)


def test_a_fused_weights_change_is_cut_as_the_file_has_it(checked):
    module = "model.layers.0.self_attn.qkv_proj"
    down, up = matrices(module)
    parts = zip("qkv", np.split(up, [8, 12]), strict=True)
    report = checked("phi3", {module: RANK}, {f"blk.0.attn_{kind}.weight": (down, rows) for kind, rows in parts})
    assert (errors(report), verified(report), report.incomplete) == (set(), 1, False)


def test_changes_of_weights_that_the_file_joins_are_not_followed(checked):
    ranks = {f"model.layers.0.self_attn.{kind}_proj": RANK for kind in "qkv"}
    report = checked("qwen2", ranks, {"blk.0.attn_qkv.weight": (matrices(UP)[0], np.ones((48, RANK), np.float32))})
    assert (errors(report), report.incomplete) == (set(), True)


def test_a_wrong_part_of_a_change_that_is_cut_and_permuted_fails(checked):
    module, config = (
        "model.layers.0.self_attn.W_pack",
        {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4},
    )
    down, up = matrices(module)
    report = checked("baichuan", {module: RANK}, {"blk.0.attn_q.weight": (down, -up[:8])}, config=config)
    assert "blk.0.attn_q.weight.lora_b" in {subject for _, subject in errors(report)}


def test_no_cause_is_named_that_does_not_fit(checked):
    module, (down, up) = "model.layers.0.self_attn.q_proj", matrices("model.layers.0.self_attn.q_proj")
    report = checked("llama", {module: RANK}, {"blk.0.attn_q.weight": (-down, -up)}, config={"num_attention_heads": 2})
    assert len(errors(report)) == 2
    assert "permuted" not in messages(report)


def test_a_trained_embedding_is_lost_even_if_only_its_last_row_changed(checked):
    name, table = "model.embed_tokens.weight", np.ones((2**15 + 1, 8), np.float32)
    trained = np.concatenate([table[:-1], 2 * table[-1:]])
    report = checked("qwen2", {UP: RANK}, {"blk.0.ffn_up.weight": matrices(UP)}, {name: table}, {name: trained})
    assert errors(report) == {("tensor_missing", f"base_model.model.{name}")}
