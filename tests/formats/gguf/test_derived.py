"""Files that llama-quantize made from something other than the source: a rescaled model, or a quantized one."""

import numpy as np
import pytest

from tests.support import gguf_models as g

pytestmark = g.needs_llama

WIDTH = 256
HEAD = 64
# Two of the four heads share each head of values.
SHARED_VALUES = np.arange(2 * HEAD).reshape(2, HEAD).repeat(2, axis=0).ravel()
ROWS = {"attn_q": WIDTH, "attn_k": 2 * HEAD, "attn_v": 2 * HEAD, "attn_output": WIDTH}
ROWS |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), WIDTH)
KEYS = {"llama.feed_forward_length": WIDTH, "llama.attention.head_count_kv": 2}


def block():
    rng = np.random.default_rng(0)
    tensors = {kind: rng.standard_t(6, (rows, WIDTH)) * 0.02 for kind, rows in ROWS.items()}
    tensors |= {kind: rng.uniform(0.5, 1.5, WIDTH) for kind in ("attn_norm", "ffn_norm")}
    return {kind: values.astype(np.float16).astype(np.float64) for kind, values in tensors.items()}


def as_awq_leaves_it():
    tensors = block()
    before_attention, before_gate, after_up, after_values = np.random.default_rng(1).lognormal(0, 0.4, (4, WIDTH))
    for kind in ("attn_q", "attn_k", "attn_v"):
        tensors[kind] *= before_attention
    for kind in ("ffn_gate", "ffn_up"):
        tensors[kind] *= before_gate
    tensors["attn_norm"] /= before_attention
    tensors["ffn_norm"] /= before_gate
    tensors["ffn_up"] /= after_up[:, None]
    tensors["ffn_down"] *= after_up
    tensors["attn_v"] /= after_values[: 2 * HEAD, None]
    tensors["attn_output"] *= after_values[SHARED_VALUES]
    return tensors


def experts():
    rng = np.random.default_rng(0)
    tensors = {f"ffn_{kind}_exps": rng.standard_t(6, (3, WIDTH, WIDTH)) * 0.02 for kind in ("gate", "up", "down")}
    return tensors | {"ffn_gate_inp": rng.normal(0, 0.02, (3, WIDTH)), "ffn_norm": rng.uniform(0.5, 1.5, WIDTH)}


def rescaled_experts(*, with_norm, undone_by=(0, 1, 2)):
    """All experts share the norm's factors, and each has its own between up and down."""
    before, *after_up = np.random.default_rng(1).lognormal(0, 0.4, (4, WIDTH))
    before = before if with_norm else 1
    tensors = {kind: values * before for kind, values in experts().items()}
    tensors["ffn_norm"] = experts()["ffn_norm"] / before
    tensors["ffn_up_exps"] /= np.array(after_up)[:, :, None]
    tensors["ffn_down_exps"] = experts()["ffn_down_exps"] * np.array(after_up)[list(undone_by), None]
    return tensors


def write(path, tensors):
    named = {f"blk.0.{kind}.weight": values.astype(np.float16).astype(np.float32) for kind, values in tensors.items()}
    return g.write(path, named, keys=KEYS)


def checked(folder, tensors, *presets, source=None):
    path = write(folder / "made.gguf", tensors)
    for preset in presets:
        path = g.llama_quantize(path, folder / f"{preset}.gguf", preset, "--pure", "--allow-requantize")
    pair = g.Pair(path, write(folder / "source.gguf", source or block()))
    return g.check_pairs([pair], only=["weights"])


@pytest.mark.parametrize("preset", ["BF16", "Q4_1", "Q2_K", "Q4_K_S", "IQ4_XS", "IQ3_S"])
def test_a_rescale_that_cancels_is_proven(tmp_path, preset):
    report = checked(tmp_path, as_awq_leaves_it(), preset)
    assert (g.said(report), g.facts(report)["explained"]) == (set(), {"smoothed": 9})


@pytest.mark.parametrize(("preset", "with_norm"), [("Q8_0", True), ("Q4_K_S", True), ("Q4_0", False)])
def test_a_rescale_between_stacked_experts_is_proven(tmp_path, preset, with_norm):
    report = checked(tmp_path, rescaled_experts(with_norm=with_norm), preset, source=experts())
    assert (g.said(report), g.facts(report)["explained"]) == (set(), {"smoothed": 5 if with_norm else 2})


@pytest.mark.parametrize("undone_by", [(1, 2, 0), (0, 1, 1)])
@pytest.mark.parametrize("with_norm", [True, False])
def test_an_expert_undoes_only_its_own_factors(tmp_path, undone_by, with_norm):
    tensors = rescaled_experts(with_norm=with_norm, undone_by=undone_by)
    assert checked(tmp_path, tensors, "Q4_K_S", source=experts()).status == "failed"


@pytest.mark.parametrize("left_out", ["attn_k", "attn_output", "ffn_down"])
def test_a_reader_that_was_left_out(tmp_path, left_out):
    report = checked(tmp_path, as_awq_leaves_it() | {left_out: block()[left_out]}, "Q4_K_S")
    assert g.said(report) == {("rescaling_does_not_cancel", f"blk.0.{left_out}.weight")}


def test_a_tensor_of_another_kind_may_read_the_norm_too(tmp_path):
    extra = {"attn_gate": block()["attn_q"]}
    kept = {kind: values for kind, values in as_awq_leaves_it().items() if kind in ("attn_norm", "attn_q", "attn_k")}
    report = checked(tmp_path, block() | kept | extra, "Q8_0", source=block() | extra)
    assert g.said(report) == {("weight_unexplained", "blk.0.attn_norm.weight")}


@pytest.mark.parametrize(("first", "second"), [("Q8_0", "Q4_0"), ("Q8_0", "Q6_K"), ("Q5_1", "Q4_K_S")])
def test_by_way_of_a_finer_type_is_a_warning(tmp_path, first, second):
    report = checked(tmp_path, block(), first, second)
    assert g.message(report, "weight_requantized").endswith(first)
    assert ({rule for rule, _ in g.said(report)}, g.facts(report)["verified_fraction"]) == ({"weight_requantized"}, 1)


@pytest.mark.parametrize(("first", "second"), [("Q4_0", "Q8_0"), ("Q4_1", "Q6_K")])
def test_by_way_of_a_coarser_type_is_an_error_that_names_it(tmp_path, first, second):
    assert f"requantized from {first}" in g.message(checked(tmp_path, block(), first, second), "weight_mismatch")
