"""The ways in which a GGUF key follows from a checkpoint's settings, where it is no plain copy of one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from validator.architectures.config import Setting
from validator.architectures.llama_cpp.operations import reserved_positions
from validator.bridges.gguf.source_settings import AnyOf, NoSetting, SourceSettings, Untraced

Rule = tuple[str, ...] | Callable[[SourceSettings], Any]

# The values of `expert_gating_func`.
GATING = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}
_GATING_SPELLINGS = (
    "score_function",
    "scoring_func",
    "score_func",
    "moe_router_activation_func",
    "expert_selection_fn",
)
CONTEXT = (
    *Setting.CONTEXT_LENGTH.value,
    *("max_seq_len", "seq_length", "max_sequence_length", "max_context_length", "max_trained_positions"),
)
SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_ATTENTION_LAYERS = ("attention", "full_attention", "*")
_FEED_FORWARD_LAYERS = ("mlp", "moe", "-", "E")


def untraced(source: SourceSettings) -> Any:
    raise Untraced


def fixed(*values: Any) -> Rule:
    """For a key that the architecture fixes, and no config states."""
    return lambda source: AnyOf(values)


def from_tensors(ending: str) -> Rule:
    return lambda source: source.tensor_values(ending)


def as_stored(name: str) -> Rule:
    """For a key that nothing in the checkpoint bounds."""
    return lambda source: source.file.keys.get(name)


def context(source: SourceSettings) -> AnyOf:
    """A length that the config leaves to its class bounds nothing, unless a table of positions has it."""
    if not any(name in source.stated for name in CONTEXT):
        return AnyOf((source.file.keys.get("context_length"),))
    return AnyOf(tuple(length - reserved_positions(source.config) for length in source.every(*CONTEXT)))


def predictors(source: SourceSettings) -> AnyOf:
    stored = {name.split(".")[2] for name in source.tensors if name.startswith("mtp.layers.")}
    return AnyOf((source.optional("num_nextn_predict_layers", "mtp_num_hidden_layers") or len(stored), None))


def feed_forward(source: SourceSettings) -> AnyOf:
    spellings = ("prefix_dense_intermediate_size", "dense_intermediate_size", "ffn_hidden_size", "mlp_hidden_size")
    if sizes := source.every(*spellings, *Setting.FEED_FORWARD_SIZE.value):
        return AnyOf(tuple(sizes))
    raise Untraced  # the model works it out, or has only experts. Its tensors show it


def rotated(source: SourceSettings) -> Any:
    if source.optional("qk_rope_head_dim", "rotary_dim") is not None:
        return source("qk_rope_head_dim", "rotary_dim")
    return int(source.head_size * source.optional("partial_rotary_factor", "rotary_pct", "rope_pct", default=1))


def scaling_type(source: SourceSettings) -> str:
    """Llama 3's scaling is a tensor, and the dynamic one acts only past the trained length."""
    kind = source.optional("rope_type")
    return str(kind) if kind in ("linear", "yarn", "longrope") else "none"


def if_scaled(*spellings: str) -> Rule:
    return lambda source: source(*spellings) if scaling_type(source) in ("linear", "yarn") else None


def longrope_gain(source: SourceSettings) -> AnyOf:
    """Phi-3 works its gain out from the two lengths, where the config does not state one."""
    if scaling_type(source) != "longrope":
        raise NoSetting
    trained = source("original_max_position_embeddings")
    gain = math.sqrt(1 + math.log(max(1, source(*CONTEXT) / trained)) / math.log(trained))
    return AnyOf((gain, *source.every("attention_factor", "long_mscale")))


def window(source: SourceSettings) -> Any:
    if source.optional("use_sliding_window") is False:
        raise NoSetting
    return source("sliding_window", "local_attention", "sliding_window_size", "window_size")


def layers_of(kind: str, *, predictor: bool = False) -> Rule:
    return lambda source: source.by_layer([each == kind for each in source.items("layer_types")], predictor)


def dense_layers(source: SourceSettings) -> AnyOf:
    counts = source.every("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    if kinds := source.optional("mlp_layer_types"):
        counts.insert(0, next((layer for layer, kind in enumerate(kinds) if kind != "dense"), len(kinds)))
    return AnyOf(tuple(counts))


def shared_size(source: SourceSettings) -> Any:
    spellings = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
    if source.optional(*spellings, "share_expert_dim") is not None:
        return source(*spellings, "share_expert_dim")
    return source("moe_intermediate_size", "intermediate_size") * source(*SHARED_EXPERTS)


def gating(usual: str | None = None) -> Rule:
    def rule(source: SourceSettings) -> int:
        name = source.optional(*_GATING_SPELLINGS, default=usual)
        if name is None:
            raise Untraced
        return GATING[name]

    return rule


def sections(source: SourceSettings) -> list[Any]:
    return [*source.items("mrope_section", "xdrope_section"), 0, 0, 0, 0][:4]


def causal(source: SourceSettings) -> bool:
    return source.optional("is_causal") is not False and source.optional("use_bidirectional_attention") is not True


def labels(source: SourceSettings) -> AnyOf:
    """Two labels that nobody named are transformers' default, and are written only for a head that has two rows."""
    labels = source.optional("id2label", default={"0": "LABEL_0", "1": "LABEL_1"})
    names = [str(labels[index]) for index in sorted(labels, key=int)]
    return AnyOf((names, None))


def reranker_labels(source: SourceSettings) -> list[str] | None:
    return ["yes", "no"] if "cls.output.weight" in source.file.tensors else None


def deepstack_layers(source: SourceSettings) -> int:
    """llama.cpp feeds the omni models' images to the first layer only."""
    return 0 if "omni" in source.config.model_type else len(source.items("vision_config.deepstack_visual_indexes"))


def each_layer(spelling: str) -> Rule:
    return lambda source: source.by_layer([source(spelling)] * source.layers, source(spelling))


def first(spelling: str) -> Rule:
    """For a setting that may be repeated for each layer."""
    return lambda source: source.items(spelling)[0] if isinstance(source.optional(spelling), list) else source(spelling)


def attention_layers(source: SourceSettings) -> list[Any]:
    """Count the key and value heads of each layer of a hybrid model: none where it has no attention."""
    if kinds := source.optional("hybrid_override_pattern", "layers_block_type", "layer_types"):
        return source.layers_where(lambda layer: kinds[layer] in _ATTENTION_LAYERS, source.kv_heads)
    if (indices := source.optional("attn_layer_indices", "full_attn_idxs")) is not None:
        return source.layers_where(indices.__contains__, source.kv_heads)
    period, offset = source("attn_layer_period"), source("attn_layer_offset")
    return source.layers_where(lambda layer: layer % period == offset, source.kv_heads)


def ssm_width(source: SourceSettings) -> Any:
    if source.optional("mamba_d_ssm", "d_inner"):
        return source("mamba_d_ssm", "d_inner")
    return int(source.optional("mamba_expand", "expand", default=2) * source.width)


def step_rank(source: SourceSettings) -> Any:
    rank = source.optional("time_step_rank", "mamba_dt_rank", "dt_rank", default="auto")
    return math.ceil(source.width / 16) if rank == "auto" else rank


def gemma4_full(name: str, spelling: str) -> Callable[[SourceSettings], Any]:
    """Read a size of Gemma 4's layers of full attention, which newer configs give for each such layer."""

    def rule(source: SourceSettings) -> Any:
        by_layer = [each[name] for each in source.optional("per_layer_config", default={}).values() if name in each]
        return source.optional(spelling) or (by_layer[0] if by_layer else source(name))

    return rule


def gemma4_kv_heads(source: SourceSettings) -> list[Any]:
    kinds = source.items("layer_types")
    full = gemma4_full("num_key_value_heads", "num_global_key_value_heads")(source)
    return source.layers_where(lambda layer: kinds[layer] == "sliding_attention", source.kv_heads, full)


def gemma4_feed_forward(source: SourceSettings) -> list[Any]:
    size = source("intermediate_size")
    doubled = source("num_kv_shared_layers") if source.optional("use_double_wide_mlp") else 0
    return source.layers_where(lambda layer: layer < source.layers - doubled, size, 2 * size)


def nemotron_feed_forward(source: SourceSettings) -> list[Any]:
    kinds = source.items("hybrid_override_pattern", "layers_block_type")
    size = source("moe_intermediate_size" if source.file.keys.get("expert_count") else "intermediate_size")
    return source.layers_where(lambda layer: kinds[layer] in _FEED_FORWARD_LAYERS, size)


def hunyuan_base(source: SourceSettings) -> Any:
    """Its dynamic scaling is a larger base, which the converter works out unless it stores `rope.scaling.alpha`."""
    alpha = 1 if "rope.scaling.alpha" in source.file.keys else source.optional("alpha", default=1)
    return source("rope_theta") * math.pow(alpha, source.head_size / (source.head_size - 2))


def sliding_rotated(source: SourceSettings) -> Any:
    share = source.optional("rope_parameters.sliding_attention.partial_rotary_factor", default=1)
    return int(source.head_size * share)


def step_base(kind: str) -> Rule:
    """Step's own config has a base for each layer."""

    def rule(source: SourceSettings) -> Any:
        if isinstance(bases := source.optional("rope_theta"), list):
            return bases[source.items("layer_types").index(kind)]
        return source(f"rope_parameters.{kind}.rope_theta")

    return rule


def step_limits(spelling: str) -> Rule:
    return lambda source: [limit or 0 for limit in source.items(spelling)]


def stack(source: SourceSettings) -> Any:
    return source("num_layers_per_stack", *Setting.LAYERS.value)


def granite_has_rope(source: SourceSettings) -> bool:
    return source.config.model_type == "bamba" or source.optional("position_embedding_type") == "rope"
