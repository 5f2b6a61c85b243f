"""What llama.cpp's converter does for each architecture, beyond renaming. To add one, add a line to `ARCHITECTURES`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from validator.architectures.config import ModelConfig
from validator.bridges.gguf import transforms
from validator.bridges.gguf.transforms import Transform


@dataclass(frozen=True)
class Architecture:
    model_types: tuple[str, ...]
    """The values of config.json's `model_type` that are converted to it."""
    transforms: tuple[Transform, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    """Regular expressions and their replacements, which turn a checkpoint's name into one that gguf's tables know."""
    dropped: str | None = None
    """A regular expression for the start of the names of tensors that the converter leaves out on purpose."""
    ties_head: bool = False
    """The head is the embedding unless the config says otherwise."""
    trims_embedding: bool = False
    """Rows of the embedding that stand for no token are cut off."""
    copies_rope: bool = True
    """The converter writes the rotary base and scaling. Otherwise llama.cpp's defaults hold, whatever the config."""
    keeps_added_tokens: bool = True
    required_keys: tuple[str, ...] = ()
    """Keys that the file must have if the config has their setting."""
    fixed_keys: tuple[str, ...] = ()
    """Keys to which the converter gives a value of its own, so that they are not compared."""


_LLAMA_TYPES = ("llama", "mistral", "mixtral", "mistral3", "llava", "idefics3", "smolvlm", "voxtral")
_GRANITE_KEYS = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale")
_T5_RENAMES = ((r"^(encoder|decoder)\.embed_tokens\.", "shared."),)

_GEMMA = Architecture(("gemma",), (transforms.NORM_PLUS_ONE,), ties_head=True, copies_rope=False)
_BERT = Architecture(
    ("bert", "camembert", "distilbert", "roberta", "xlm-roberta"),
    (transforms.CUT_RESERVED_POSITIONS,),
    renames=(
        (r"^(bert|roberta|distilbert)\.", ""),
        (r"\.gamma$", ".weight"),
        (r"\.beta$", ".bias"),
        (r"^classifier\.(weight|bias)$", r"classifier.out_proj.\1"),
    ),
    dropped=r"pooler\.|cls\.|vocab_|lm_head\.",
    keeps_added_tokens=False,
)
_T5 = Architecture(("t5", "mt5", "umt5"), renames=_T5_RENAMES, ties_head=True, keeps_added_tokens=False)

# By the value of `general.architecture`.
ARCHITECTURES = {
    "llama": Architecture(_LLAMA_TYPES, transforms.PERMUTE_QK),
    "smollm3": Architecture(("smollm3",), transforms.PERMUTE_QK, ties_head=True),
    "granite": Architecture(("granite",), transforms.PERMUTE_QK, required_keys=_GRANITE_KEYS),
    "granitemoe": Architecture(
        ("granitemoe",),
        transforms.PERMUTE_QK,
        renames=(
            (r"block_sparse_moe\.input_linear\.", "mlp.experts.gate_up_proj."),
            (r"block_sparse_moe\.output_linear\.", "mlp.experts.down_proj."),
        ),
        required_keys=_GRANITE_KEYS,
    ),
    "olmo": Architecture(("olmo",), transforms.PERMUTE_QK, required_keys=("attention.clamp_kqv",)),
    "olmo2": Architecture(("olmo2", "olmo3")),
    "olmoe": Architecture(("olmoe",)),
    "qwen2": Architecture(("qwen2",)),
    "qwen2moe": Architecture(("qwen2_moe",)),
    "qwen3": Architecture(("qwen3",)),
    "qwen3moe": Architecture(("qwen3_moe",)),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, model_types=("gemma2",)),
    "gemma3": replace(_GEMMA, model_types=("gemma3", "gemma3_text"), trims_embedding=True, copies_rope=True),
    "phi2": Architecture(("phi",), copies_rope=False, fixed_keys=("tokenizer.ggml.add_bos_token",)),
    "phi3": Architecture(("phi3",), fixed_keys=("rope.scaling.type",)),
    "command-r": Architecture(
        ("cohere",), ties_head=True, required_keys=("logit_scale",), fixed_keys=("context_length",)
    ),
    "cohere2": Architecture(("cohere2",), ties_head=True, required_keys=("logit_scale",)),
    "stablelm": Architecture(("stablelm", "stablelm_epoch"), copies_rope=False),
    "starcoder": Architecture(("gpt_bigcode",), ties_head=True),
    "starcoder2": Architecture(("starcoder2",), ties_head=True),
    "gpt2": Architecture(("gpt2",), (transforms.TRANSPOSE_CONV1D,), ties_head=True),
    "gptneox": Architecture(("gpt_neox",), (transforms.REGROUP_QKV,), copies_rope=False),
    "bloom": Architecture(("bloom",), (transforms.REGROUP_QKV,), ties_head=True, fixed_keys=("context_length",)),
    "falcon": Architecture(
        ("falcon", "RefinedWeb", "RefinedWebModel"),
        (transforms.REGROUP_GROUPED_QKV,),
        ties_head=True,
        copies_rope=False,
        fixed_keys=("context_length",),
    ),
    "mamba": Architecture(
        ("mamba", "falcon_mamba"),
        (transforms.NEGATIVE_EXPONENTIAL,),
        ties_head=True,
        fixed_keys=("context_length", "feed_forward_length"),
    ),
    "bert": _BERT,
    "t5": _T5,
    "t5encoder": replace(_T5, dropped=r"decoder\.|lm_head\."),
}


def architecture_of(config: ModelConfig) -> Architecture | None:
    """Find the first architecture that a checkpoint's `model_type` is converted to."""
    return next((each for each in ARCHITECTURES.values() if config.model_type in each.model_types), None)
