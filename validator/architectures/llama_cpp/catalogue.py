"""Each architecture whose conversion is known. Those that the converter only renames and stacks are in names.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from validator.architectures.config import ModelConfig
from validator.architectures.llama_cpp import transforms as t
from validator.architectures.llama_cpp.names import Renames, generated
from validator.architectures.llama_cpp.operations import falcon_h1_inputs, settings
from validator.architectures.llama_cpp.transforms import Step


@dataclass(frozen=True)
class Architecture:
    steps: tuple[Step, ...] = ()
    """What is done to the values, in this order."""
    renames: Renames = ()
    """Regular expressions and their replacements, which turn a checkpoint's name into one that the tables know."""
    places: Mapping[str, str] = field(default_factory=dict)
    """What the tables lack: kinds of GGUF tensor, by how the module's name ends."""
    dropped: str | None = None
    """A regular expression for the start of the names of tensors that the converter leaves out on purpose."""
    optional: str | None = None
    """A regular expression for the GGUF names of tensors that a sound file may lack."""
    unsuffixed: str | None = None
    """A kind of tensor whose GGUF name lacks the usual `.weight` or `.bias`."""
    resizes_embedding: bool = False
    """The embedding is cut, or filled with zeros, to the number of tokens."""
    constant_gains: Mapping[str, str | None] = field(default_factory=dict)
    """Norms of a head that have no weight in the checkpoint, each with the setting that fills it; None for ones."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """Keys that list one value of each layer, by how the name of that tensor ends."""


_LLAMA = Architecture(t.PERMUTE_QK, dropped=r"model\.(aligner|vqmodel|generation_\w+)\.")
_GEMMA = Architecture((t.NORM_PLUS_ONE,), places={"lm_head": "output"})
_GEMMA3 = Architecture((t.NORM_PLUS_ONE,), resizes_embedding=True)
_GEMMA4 = Architecture(
    renames=((r"router\.scale$", "router.proj.scale"), (r"router\.per_expert_scale$", "experts.down_proj.scale")),
    resizes_embedding=True,
)
_LATENT = Architecture(
    (t.SPLIT_LATENT,), places={"kv_b_proj": "blk.N.attn_kv_b"}, dropped=r"model\.(sam_model|qwen2_model)\."
)
_QWEN3_5 = Architecture((*t.TILE_VALUE_HEADS, t.NEGATIVE_EXPONENTIAL, t.NORM_PLUS_ONE))
_ERNIE = Architecture(
    (t.SPLIT_QKV, t.SPLIT_GATE_UP),
    renames=((r"^ernie\.", "model."),),
    places={"self_attn.qkv_proj": "blk.N.attn_qkv", "mlp.up_gate_proj": "blk.N.ffn_gate_up"},
    dropped=r"model\.mtp_",
)
_GRANITE = Architecture(
    (*t.PERMUTE_QK, t.SPLIT_GATE_UP, t.SPLIT_SHARED_EXPERT),
    places={
        "block_sparse_moe.input_linear": "blk.N.ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "blk.N.ffn_down_exps",
        "shared_mlp.input_linear": "blk.N.ffn_gate_up_shexp",
        "shared_mlp.output_linear": "blk.N.ffn_down_shexp",
    },
    dropped=r"(model\.)?(encoder|layerwise_projectors|spatial_projectors)\.",
)
_NEMOTRON_H = Architecture(
    (*t.PERMUTE_QK, *t.MAMBA2),
    # Its layer for multi-token prediction is two in the checkpoint: attention, then experts.
    renames=(
        (r"^mtp\.layers\.1\.norm\.", "mtp.layers.0.post_attention_layernorm."),
        (r"^mtp\.layers\.1\.final_layernorm\.", "mtp.norm."),
        (r"^mtp\.layers\.1\.", "mtp.layers.0."),
    ),
    places={"mixer.gate.e_score_correction": "blk.N.exp_probs_b"},
)
_FALCON_H1 = Architecture(
    (
        *t.MAMBA2,
        t.scale("token_embd", settings("embedding_multiplier")),
        t.scale("output", settings("lm_head_multiplier")),
        t.scale("attn_[qv]", settings("attention_in_multiplier")),
        t.scale("attn_k", settings("key_multiplier", "attention_in_multiplier")),
        t.scale("attn_output", settings("attention_out_multiplier")),
        t.scale("ffn_gate", settings("mlp_multipliers")),
        t.scale("ffn_down", settings("mlp_multipliers", position=1)),
        t.scale("ssm_in", falcon_h1_inputs),
        t.scale("ssm_out", settings("ssm_out_multiplier")),
    ),
    places={"pre_ff_layernorm": "blk.N.ffn_norm"},
    unsuffixed="ffn_norm",
)
_BERT = Architecture(
    (t.CUT_RESERVED_POSITIONS,),
    renames=((r"^(bert|roberta|distilbert)\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias")),
    places={"classifier": "cls.output", "pooler.dense": "cls"},
    dropped=r"cls\.|vocab_|lm_head\.|decoder\.|.*mlp\.experts\.bias",
    # The converter drops the pooler. The settings step tells where a classifier needs it.
    optional=r"cls\.(weight|bias)$",
)
_T5 = Architecture(renames=((r"^(encoder|decoder)\.embed_tokens\.", "shared."),))
_LFM2 = Architecture(renames=((r"^lfm\.", "model."),), dropped=r"depthformer\.|depth_")

# By the value of `general.architecture`.
_WRITTEN = {
    **dict.fromkeys(("llama", "llama-embed", "arcee", "smollm3", "mistral3", "olmo", "minicpm", "deepseek"), _LLAMA),
    "deci": Architecture((t.PERMUTE_QK_BY_HEAD_SIZE,)),
    "llama4": Architecture((t.TRANSPOSE_EXPERTS,)),
    "apertus": Architecture(keys={f"act_fn.{name}": f"xielu.{name}" for name in ("alpha_n", "alpha_p", "beta", "eps")}),
    "qwen3vlmoe": Architecture(t.ORIENT_EXPERTS),
    "qwen3next": Architecture((t.SPLIT_DELTA_NET, t.NEGATIVE_EXPONENTIAL, t.NORM_PLUS_ONE)),
    **dict.fromkeys(("qwen35", "qwen35moe"), _QWEN3_5),
    **dict.fromkeys(("gemma", "gemma2"), _GEMMA),
    **dict.fromkeys(("gemma3", "gemma-embedding"), _GEMMA3),
    **dict.fromkeys(("gemma3n", "gemma4"), _GEMMA4),
    "gpt-oss": Architecture((t.TRANSPOSE_EXPERTS, t.SPLIT_ALTERNATING_EXPERTS)),
    **dict.fromkeys(("deepseek2", "deepseek32", "mistral4", "glm-dsa", "hy_v4"), _LATENT),
    "kimi-linear": Architecture((t.SPLIT_LATENT, t.NEGATIVE_EXPONENTIAL)),
    "glm4": Architecture((t.PERMUTE_QK_FOR_MROPE,)),
    "hy_v3": Architecture(renames=((r"\.final_layernorm\.", ".shared_head.norm."),), unsuffixed="exp_probs_b"),
    **dict.fromkeys(("ernie4_5", "ernie4_5-moe", "paddleocr"), _ERNIE),
    **dict.fromkeys(("granite", "granitemoe"), _GRANITE),
    "granite_swa": replace(_GRANITE, places={**_GRANITE.places, "shared_mlp.input_linear": "blk.N.ffn_up_shexp"}),
    "granitehybrid": replace(_GRANITE, steps=(*_GRANITE.steps, *t.MAMBA2)),
    "nemotron": Architecture((t.NORM_PLUS_ONE,)),
    "minimax-m3": Architecture((t.NORM_PLUS_ONE,)),
    "muse-glimmer": Architecture(
        (*t.PERMUTE_QK, t.offset(r"^blk\..*norm\.weight$")),
        constant_gains={"attn_q_norm": "qk_scale_factor", "attn_k_norm": None},
        dropped=r"model\.perception_",
    ),
    "step35": Architecture(
        (t.NORM_PLUS_ONE,),
        renames=((r"(?<=\.)transformer\.", ""), (r"shared_head\.output", "shared_head.head")),
    ),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON_H),
    "mamba": Architecture((t.NEGATIVE_EXPONENTIAL,)),
    "jamba": Architecture((t.NEGATIVE_EXPONENTIAL,)),
    "mamba2": Architecture(t.MAMBA2),
    "falcon-h1": _FALCON_H1,
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
    "gpt2": Architecture((t.TRANSPOSE_CONV1D,)),
    **dict.fromkeys(("gptneox", "bloom", "falcon"), Architecture((t.REGROUP_QKV,))),
    "dbrx": Architecture(t.UNSTACK_EXPERTS),
    **dict.fromkeys(("bert", "nomic-bert", "modern-bert"), _BERT),
    "t5": _T5,
    "t5encoder": replace(_T5, dropped=r"decoder\.|lm_head\."),
}

# transformers lacks these, so no pair confirms them. They are read from the converter's source.
_ONLY_READ = {
    **dict.fromkeys(("arctic", "llada", "nanbeige"), _LLAMA),
    **dict.fromkeys(("dream", "rnd1", "llada-moe", "hunyuan-moe", "maple", "minimax-01"), Architecture()),
    **dict.fromkeys(("pangu-embedded", "smallthinker"), Architecture()),
    "baichuan": Architecture((t.SPLIT_QKV, *t.PERMUTE_QK), places={"self_attn.W_pack": "blk.N.attn_qkv"}),
    "internlm2": Architecture((t.SPLIT_GROUPED_QKV, *t.PERMUTE_QK), places={"attention.wqkv": "blk.N.attn_qkv"}),
    "openelm": Architecture((t.SPLIT_GATE_UP,), places={"ffn.proj_1": "blk.N.ffn_gate_up"}),
    "nomic-bert-moe": replace(_BERT, steps=t.UNSTACK_EXPERTS),
}
_RENAMED = {name: Architecture() for name, entry in generated()["architectures"].items() if entry.get("only_renamed")}
ARCHITECTURES: Mapping[str, Architecture] = {**_RENAMED, **_ONLY_READ, **_WRITTEN}
# Those of which the converter's own output was seen, with its keys and its tokenizer.
CONFIRMED = frozenset(name for name in ARCHITECTURES if "model_types" in generated()["architectures"][name])


def converted_to(config: ModelConfig) -> list[str]:
    """List the architectures that a checkpoint of this `model_type`, or its text model, was seen to be converted to."""
    own = {config.model_type, config.text_model_type}
    entries = generated()["architectures"]
    return [name for name, entry in entries.items() if not own.isdisjoint(entry.get("model_types", "").split())]
