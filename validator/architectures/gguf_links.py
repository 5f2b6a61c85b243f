"""The links of a model whose tensors have GGUF's names."""

from __future__ import annotations

import re
from collections.abc import Mapping

from validator.architectures.config import ModelConfig
from validator.architectures.links import NamedLink, links_of
from validator.architectures.llama_cpp.names import generated
from validator.tensors.lazy import Shape

_IN_BLOCK = re.compile(r"((?:\w+\.)?)blk\.([0-9]+)\.(\w+)")
# Each kind as a checkpoint would spell it. The first pattern that fits is meant.
_SPELLINGS = (
    (r"attn_norm", "input_layernorm"),
    (r"ffn_norm", "pre_feedforward_layernorm"),
    (r"post_attention_norm", "post_attention_layernorm"),
    (r"post_ffw_norm", "post_feedforward_layernorm"),
    (r"attn_output_norm|ffn_gate_inp_shexp", r"\g<0>"),  # the second is a vector that reads a norm
    (r"attn_(q_a|kv_a)_norm", r"attn.\1_layernorm"),
    (r"attn_([kv]_b)", r"latent.\1"),
    (r"attn_(q|k|v|qkv|q_b|kv_b)", r"attn.\1_proj"),
    (r"attn_(output|o)", "attn.o_proj"),
    (r"attn_(\w+)", r"attn.\1"),
    (r"ssm_(out|x|dt|norm|conv1d\w*|[fg]_b)", r"inner.\1"),  # these read the mixer's own channels
    (r"ssm_(\w+)", r"mixer.\1"),
    (r"ffn_(gate|up|down|gate_up)_exps", r"mlp.experts.\1_proj"),
    (r"ffn_(gate|up|down)_shexp", r"mlp.shared.\1_proj"),
    (r"ffn_(gate|up|down)", r"mlp.\1_proj"),
    (r"ffn_(\w+)", r"mlp.\1"),
)
# Falcon's larger models have a norm for each of their parallel sections.
_PARALLEL_NORMS = {"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"}


def gguf_links(
    shapes: Mapping[str, Shape], heads: int | None, architecture: str | None, *, is_clamped: bool = False
) -> list[NamedLink]:
    """Do as `links_of` does, for modules such as `blk.0.attn_q`. The gains in a GGUF file have no offset.

    `is_clamped`: the file's keys give its gated units a limit.
    """
    # One family that is converted to it stands for all.
    model_type, *_ = generated()["architectures"].get(architecture, {}).get("model_types", "unknown").split()
    config = ModelConfig({"model_type": model_type, "num_attention_heads": heads, "swiglu_limit": is_clamped})
    own = {spelling: module for module in shapes if (spelling := _spelling(module, shapes))}
    links = links_of({spelling: shapes[module] for spelling, module in own.items()}, config)
    return [
        NamedLink(own[link.producer], tuple(own[reader] for reader in link.readers), link.rows, link.is_certain)
        for link in links
    ]


def _spelling(module: str, shapes: Mapping[str, Shape]) -> str | None:
    place = _IN_BLOCK.fullmatch(module)
    if place is None:
        return None
    tower, number, kind = place.groups()
    block = module.removesuffix(kind)
    spelling = next(
        (found.expand(name) for pattern, name in _SPELLINGS if (found := re.fullmatch(pattern, kind))), kind
    )
    if f"{block}attn_norm_2" in shapes:
        spelling = _PARALLEL_NORMS.get(kind, spelling)
    if kind == "ffn_up" and shapes[module][0] == 2 * shapes.get(f"{block}ffn_down", (0,))[-1]:
        spelling = "mlp.gate_up_proj"
    return f"{tower}layers.{number}.{spelling}"
