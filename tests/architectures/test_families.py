"""What is known of families, against the source code of transformers."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.tools import needs_torch
from validator.architectures.config import ModelConfig
from validator.architectures.families import family_of
from validator.architectures.gguf_links import gguf_links
from validator.architectures.links import links_of
from validator.architectures.roles import predicts_further_tokens


def family(model_type, **values):
    return family_of(ModelConfig({"model_type": model_type, **values}))


def families_whose_code_has(pattern):
    """Give the families of the model types of each model, by its folder."""
    models = Path(find_spec("transformers").origin).parent / "models"
    folders = {path.parent for path in models.glob("*/modeling_*.py") if re.search(pattern, path.read_text())}
    configs = {folder.name: "".join(map(Path.read_text, folder.glob("configuration_*.py"))) for folder in folders}
    return {name: list(map(family, re.findall(r'model_type = "(.+)"', text))) for name, text in configs.items()}


@needs_torch
def test_no_gain_of_one_plus_the_weight_is_taken_for_a_plain_one():
    found = families_whose_code_has(r"\(1(\.0)? \+ self\.weight|self\.weight(\.float\(\))? \+ 1\b")
    assert "gemma" in found
    assert [name for name, own in found.items() if all(each.is_known and not each.one_plus for each in own)] == []


@needs_torch
def test_no_conv1d_is_taken_for_a_linear_layer():
    found = families_whose_code_has(r"= Conv1D\(")
    assert "gpt2" in found
    assert [name for name, own in found.items() if not any(each.has_conv1d for each in own)] == []


@pytest.mark.parametrize(
    ("model_type", "name", "offsets"),
    [
        ("llama", "model.norm.weight", (0,)),
        ("gemma3", "language_model.model.norm.weight", (1,)),
        ("gemma3", "vision_tower.post_layernorm.weight", (0,)),
        ("gemma3", "multi_modal_projector.mm_soft_emb_norm.weight", (1,)),
        ("gemma4", "model.norm.weight", (0,)),
        ("qwen3_next", "model.layers.0.input_layernorm.weight", (1,)),
        ("qwen3_next", "model.layers.0.linear_attn.norm.weight", (0,)),
        ("of_its_own", "model.norm.weight", (0, 1)),
    ],
)
def test_gain_offsets(model_type, name, offsets):
    assert family(model_type).gain_offsets(name) == offsets


@pytest.mark.parametrize(
    ("values", "ties"),
    [({"model_type": "llama"}, False), ({"model_type": "gemma2"}, True), ({"model_type": "t5"}, True)],
)
def test_a_head_is_tied_as_the_config_class_has_it(values, ties):
    config = ModelConfig(values)
    assert family_of(config).ties_head(config) is ties


@pytest.mark.parametrize(
    ("values", "has_link"),
    [
        ({"model_type": "opt"}, True),
        ({"model_type": "opt", "do_layer_norm_before": False}, False),
        ({"model_type": "bart"}, False),
    ],
)
def test_a_norm_that_the_residual_reads_passes_no_factor(values, has_link):
    shapes = {"layers.0.self_attn_layer_norm": (8,), "layers.0.self_attn.q_proj": (8, 8)}
    links = [(link.producer, link.readers) for link in links_of(shapes, ModelConfig(values))]
    assert links == [("layers.0.self_attn_layer_norm", ("layers.0.self_attn.q_proj",))] * has_link


@pytest.mark.parametrize(
    ("name", "is_mtp"),
    [("model.layers.3.enorm.weight", False), ("model.layers.4.enorm.weight", True), ("mtp.fc.weight", True)],
)
def test_layers_for_multi_token_prediction(name, is_mtp):
    assert predicts_further_tokens(name, ModelConfig({"num_hidden_layers": 4})) is is_mtp


def certain_links(model_type, modules, **values):
    """Each module is a norm, or a square matrix."""
    shapes = {f"layers.0.{module}": (8,) if "norm" in module else (8, 8) for module in modules.split()}
    links = links_of(shapes, ModelConfig({"model_type": model_type, **values}))
    return {link.producer.removeprefix("layers.0.") for link in links if link.is_certain}


@pytest.mark.parametrize(
    ("model_type", "modules", "values", "producers"),
    [
        ("llama", "mlp.gate_proj mlp.up_proj mlp.down_proj", {}, {"mlp.up_proj"}),
        ("nemotron", "mlp.up_proj mlp.down_proj", {"hidden_act": "relu2"}, set()),
        ("llama", "self_attn.v_proj self_attn.o_proj self_attn.q_norm", {}, {"self_attn.v_proj"}),
        ("bitnet", "self_attn.v_proj self_attn.o_proj self_attn.attn_sub_norm", {}, set()),
        ("gemma4_text", "self_attn.v_proj self_attn.o_proj", {}, set()),
        ("olmo", "self_attn.v_proj self_attn.o_proj", {"clip_qkv": 8.0}, set()),
        ("mixtral", "ffn_norm mlp.gate mlp.experts.0.w1", {}, {"ffn_norm"}),
        ("gpt_oss", "ffn_norm mlp.router", {}, set()),
        ("llama", "ffn_norm another_norm mlp.up_proj", {}, set()),
    ],
)
def test_a_link_is_certain_only_where_the_factor_cancels(model_type, modules, values, producers):
    assert certain_links(model_type, modules, **values) == producers


@pytest.mark.parametrize(
    ("architecture", "is_clamped", "count"),
    [("llama", False, 1), ("llama", True, 0), ("gpt-oss", False, 0), ("minimax-m3", False, 0)],
)
def test_clamped_experts_pass_no_factor_on(architecture, is_clamped, count):
    shapes = {f"blk.0.ffn_{kind}_exps": (2, 8, 8) for kind in ("gate", "up", "down")}
    assert len(gguf_links(shapes, 2, architecture, is_clamped=is_clamped)) == count


def test_gguf_names_have_links_too():
    shapes = {"blk.0.attn_norm": (8,), **{f"blk.0.attn_{kind}": (8, 8) for kind in ("q", "k", "v", "output")}}
    readers = {link.producer: link.readers for link in gguf_links(shapes, 2, "llama")}
    assert readers == {
        "blk.0.attn_norm": ("blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v"),
        "blk.0.attn_v": ("blk.0.attn_output",),
    }
    assert [link.producer for link in gguf_links(shapes, 2, "gemma4")] == ["blk.0.attn_norm"]
