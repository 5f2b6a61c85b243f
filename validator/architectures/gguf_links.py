"""The links of a GGUF model, whose names give each tensor's role in every architecture."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from validator.architectures.config import ModelConfig
from validator.architectures.links import Link, links_of
from validator.tensors.lazy import Shape

# A checkpoint's name for a module that has the same role.
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
}


def gguf_links(shapes: Mapping[str, Shape], heads: int | None) -> list[Link]:
    """`shapes` has the shape of each module's weight, by names such as `blk.0.attn_q`."""
    blocks: dict[str, dict[str, Shape]] = {}
    for module, shape in shapes.items():
        block, _, kind = module.rpartition(".")
        if block.startswith("blk."):
            blocks.setdefault(block, {})[kind] = shape
    config = ModelConfig({"num_attention_heads": heads})
    return [link for block, kinds in blocks.items() for link in _links_in(block, kinds, config)]


def _links_in(block: str, kinds: Mapping[str, Shape], config: ModelConfig) -> Iterator[Link]:
    known = {kind: _MODULES[kind] for kind in kinds if kind in _MODULES}
    if "ffn_up" in kinds and "ffn_gate" not in kinds:
        holds_gate = kinds["ffn_up"][0] == 2 * kinds.get("ffn_down", (0,))[-1]
        known["ffn_up"] = "mlp.gate_up_proj" if holds_gate else "mlp.fc1"
    names = {f"layers.0.{module}": f"{block}.{kind}" for kind, module in known.items()}
    # A tensor of another kind may read the same channels, or stand between two matrices.
    is_whole = len(known) == len(kinds)
    for link in links_of({f"layers.0.{module}": kinds[kind] for kind, module in known.items()}, config):
        if is_whole or link.rows is None:
            readers = tuple(names[reader] for reader in link.readers)
            yield replace(link, producer=names[link.producer], readers=readers, is_certain=link.is_certain and is_whole)
