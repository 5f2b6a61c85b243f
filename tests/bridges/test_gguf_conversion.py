"""Where the converter puts a checkpoint's tensors, in the cases that no recorded architecture shows."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.conversions import tensor
from tests.support.fingerprints import values_for, write_weights
from tests.support.gguf_models import write
from validator.bridges.gguf.converter import dense
from validator.bridges.gguf.converter.conversion import conversion_of
from validator.bridges.gguf.converter.converted import Converted
from validator.bridges.gguf.converter.restore import restore
from validator.registry import open_model
from validator.tensors.lazy import InMemory

CONFIG = {"model_type": "own", "num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 4}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENS = "tokenizer.ggml.tokens"
EXPERT = "model.layers.0.mlp.experts.{}.up_proj.weight"


@pytest.fixture
def follow(tmp_path):
    def conversion(architecture, sources, stored, keys=None, **config):
        """Both models are given by their shapes."""
        zeros = {name: np.zeros(shape, np.float32) for name, shape in stored.items()}
        tensors = {name: tensor(name, values_for(name, shape)) for name, shape in sources.items()}
        checkpoint = SimpleNamespace(config=CONFIG | config, tensors=tensors)
        with closing(open_model(write(tmp_path / "model.gguf", zeros, "F32", keys, architecture))) as model:
            return conversion_of(checkpoint, model)

    return conversion


def names(tensors):
    return [each.name for each in tensors]


def shapes(conversion):
    return {name: each.values.shape for name, each in conversion.tensors.items()}


def test_buffers_and_empty_tensors_need_no_place(follow):
    conversion = follow("qwen2", {"model.rotary_emb.inv_freq": (2,), "model.odd.weight": (0, 4)}, {})
    assert (conversion.tensors, conversion.unplaced) == ({}, [])


@pytest.mark.parametrize(
    ("name", "stored", "is_spare"),
    [
        ("model.layers.1.odd.weight", [], True),
        ("model.layers.1.odd.weight", ["blk.1.nextn.enorm.weight"], False),
        ("model.layers.0.odd.weight", [], False),
        ("model.visual.odd.weight", [], True),
        ("talker.odd.weight", [], True),
    ],
)
def test_a_tensor_without_a_place_is_spare_only_in_a_part_that_the_file_lacks(follow, name, stored, is_spare):
    conversion = follow("qwen2", {name: (4,)}, dict.fromkeys(["blk.0.attn_norm.weight", *stored], (4,)))
    assert (names(conversion.dropped), names(conversion.unplaced)) == (([name], []) if is_spare else ([], [name]))


def test_of_two_tensors_for_one_place_the_second_is_spare_only_if_it_is_a_copy(follow):
    sources = {"shared.weight": (4, 4), "encoder.embed_tokens.weight": (4, 4)}
    conversion = follow("t5", sources, {"token_embd.weight": (4, 4)})
    assert (conversion.dropped, names(conversion.unplaced)) == ([], ["encoder.embed_tokens.weight"])


@pytest.mark.parametrize("experts", [{0: (4, 4), 2: (4, 4)}, {0: (4, 4), 1: (8, 4)}], ids=["a gap", "two shapes"])
def test_experts_that_make_no_stack_have_no_place(follow, experts):
    sources = {EXPERT.format(number): shape for number, shape in experts.items()}
    conversion = follow("qwen2moe", sources, {})
    assert (conversion.tensors, names(conversion.unplaced)) == ({}, list(sources))


def test_a_tensor_that_cannot_be_cut_has_no_place(follow):
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    conversion = follow("deepseek2", {name: (8, 4)}, {}, qk_nope_head_dim=8, v_head_dim=0)
    assert (conversion.tensors, names(conversion.unplaced)) == ({}, [name])


@pytest.mark.parametrize(
    ("parts", "is_cut"),
    [
        ([(4, 4), (2, 4), (2, 4)], True),
        ([(4, 4), (2, 4), (3, 4)], False),
        ([(4, 4), (2, 4), (2, 8)], False),
        ([(4, 4), (4, 4)], False),
    ],
)
def test_a_fused_matrix_is_cut_as_the_file_has_it(follow, parts, is_cut):
    name = "model.layers.0.self_attn.qkv_proj.weight"
    stored = {f"blk.0.attn_{kind}.weight": shape for kind, shape in zip("qkv", parts, strict=False)}
    conversion = follow("phi3", {name: (8, 4)}, stored)
    assert shapes(conversion) == (stored if is_cut else {"blk.0.attn_qkv.weight": (8, 4)})
    joined = np.concatenate([each.values.array() for each in conversion.tensors.values()])
    assert np.array_equal(joined, values_for(name, (8, 4)))


@pytest.mark.parametrize(("kinds", "right"), [("qkv", {"qkv": 8}), ("qv", {"q": 4, "v": 2})])
def test_biases_are_joined_if_all_are_there(follow, kinds, right):
    sources = {f"model.layers.0.self_attn.{kind}_proj.bias": (4 if kind == "q" else 2,) for kind in kinds}
    conversion = follow("qwen2", sources, {"blk.0.attn_qkv.bias": (8,)})
    assert shapes(conversion) == {f"blk.0.attn_{kind}.bias": (size,) for kind, size in right.items()}


@pytest.mark.parametrize(
    ("architecture", "modules", "kind"),
    [
        ("granite", ["shared_mlp.output_linear"], "ffn_down"),
        ("granite", ["shared_mlp.output_linear", "block_sparse_moe.output_linear"], "ffn_down_shexp"),
        ("qwen2moe", ["mlp.shared_expert.down_proj"], "ffn_down_shexp"),
    ],
)
def test_only_granites_shared_expert_may_be_the_whole_feed_forward_part(follow, architecture, modules, kind):
    conversion = follow(architecture, {f"model.layers.0.{module}.weight": (4, 4) for module in modules}, {})
    assert f"blk.0.{kind}.weight" in conversion.tensors


def test_a_step_that_was_left_out_can_be_told_in_the_parts_of_a_tensor(follow):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    gate = follow("gpt-oss", {name: (2, 4, 4)}, {}).tensors["blk.0.ffn_gate_exps.weight"]
    assert np.array_equal(gate.untransformed.array(), values_for(name, (2, 4, 4))[:, ::2])


@pytest.mark.parametrize(
    ("parts", "name"), [(["a.0.b", "a.1.b"], "a.*.b"), (["a.0.b", "c.a.1.b"], "a.0.b, c.a.1.b")], ids=str
)
def test_a_stack_goes_by_what_the_names_of_its_parts_share(parts, name):
    assert Converted.stack_of([tensor(part, [1]) for part in parts]).name == name


@pytest.mark.parametrize(
    ("tokens", "unknown", "rows"),
    [
        (["no", "a", "b", "yes"], None, [3, 0]),
        (["a", "b", "yes", "c"], 1, [2, 1]),
        (["a", "b", "c", "d"], None, [0, 0]),
        (["no", "a", "b", "c", "yes"], None, None),
        (["a", "b", "yes", "c"], -1, None),
    ],
)
@pytest.mark.parametrize("head", [EMBEDDING, HEAD])
def test_a_reranker_keeps_the_rows_of_its_head_for_yes_and_no(follow, tokens, unknown, rows, head):
    stored = {"token_embd.weight": (4, 4), "cls.output.weight": (2, 4)}
    keys = {TOKENS: tokens, "tokenizer.ggml.unknown_token_id": unknown}
    conversion = follow("qwen3", dict.fromkeys((EMBEDDING, head), (4, 4)), stored, keys)
    if rows is None:
        assert "cls.output.weight" not in conversion.tensors
    else:
        assert shapes(conversion) == stored
        assert np.array_equal(conversion.tensors["cls.output.weight"].values.array(), values_for(head, (4, 4))[rows])


@pytest.mark.parametrize(
    ("architecture", "stored", "tokens", "right"),
    [
        ("gemma3", (3, 4), 3, (3, 4)),
        ("gemma3", (6, 4), 6, (6, 4)),
        ("future", (3, 4), 3, (3, 4)),
        ("gemma3", (3, 4), 4, (4, 4)),
        ("gemma3", (3, 8), 3, (4, 4)),
        ("qwen2", (3, 4), 3, (4, 4)),
    ],
)
def test_some_converters_give_the_embedding_one_row_for_each_token(follow, architecture, stored, tokens, right):
    conversion = follow(
        architecture, {EMBEDDING: (4, 4)}, {"token_embd.weight": stored}, {TOKENS: [*"abcdef"[:tokens]]}
    )
    assert shapes(conversion) == {"token_embd.weight": right}


def test_each_expert_is_restored_from_its_stack_and_nothing_from_a_tensor_of_another_size(follow):
    sources = {EMBEDDING: (4, 4), "model.norm.weight": (4,), EXPERT.format(0): (4, 4), EXPERT.format(1): (4, 4)}
    stack = values_for("stack", (2, 4, 4))
    stored = {"output_norm.weight": InMemory(stack), "blk.0.ffn_up_exps.weight": InMemory(stack)}
    restored = restore(follow("qwen2moe", sources, {}), stored)
    assert list(restored) == [EXPERT.format(0), EXPERT.format(1)]
    assert np.array_equal([each.array() for each in restored.values()], stack)


@pytest.mark.parametrize(
    ("held", "is_read"),
    [({"linear.weight": (4, 4)}, True), ({"linear.weight": (5, 4)}, False), ({"other.weight": (4, 4)}, False)],
)
def test_a_dense_module_is_read_if_it_has_a_weight_that_fits_in_memory(tmp_path, monkeypatch, held, is_read):
    monkeypatch.setattr(dense, "MAX_BYTES", 32)
    (tmp_path / "2_Dense").mkdir()
    write_weights(tmp_path / "2_Dense", held)
    checkpoint = SimpleNamespace(folder=tmp_path, workspace=tmp_path, file_names=["2_Dense"])
    assert bool(dict(dense.dense_layers(checkpoint, ["dense_2.weight"]))) == is_read
