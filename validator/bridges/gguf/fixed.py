"""Settings that llama.cpp fixes in an architecture's code, so that no key can carry the checkpoint's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from validator.bridges.gguf.heads import FIRST_LAYER
from validator.bridges.gguf.source_settings import NoSetting, SourceSettings, Untraced
from validator.formats.gguf.checks.keys import shown
from validator.loaders.transformers import config_class
from validator.report import Finding, Severity
from validator.rules.conversion import HYPERPARAMETER_CHANGED
from validator.rules.settings import SETTING_NOT_ACCOUNTED_FOR

# The tables follow the graphs in llama.cpp's src/models. Each is by the value of `general.architecture`.
_ARCHITECTURES_BY_ACTIVATION = {
    "silu": """afmoe arctic baichuan bailingmoe bailingmoe2 chameleon chatglm cohere2 cohere2moe command-r deci deepseek
        deepseek2 deepseek32 dots1 ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon-h1 glm-dsa glm4
        glm4moe granite granite_swa granitehybrid granitemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4
        internlm2 jamba kimi-linear laguna llama llama-embed llama4 mamba mamba2 mellum mimo2 minicpm minicpm3
        minimax-m2 mistral3 mistral4 muse-glimmer nomic-bert olmo olmo2 olmoe orion paddleocr phi3 phimoe qwen2 qwen2moe
        qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe seed_oss smollm3 stablelm step35 xverse""",
    "gelu": "bert falcon gemma gemma-embedding gemma2 gemma3 gemma3n gemma4 gpt2 gptneox phi2 starcoder starcoder2",
    "relu2": "arcee jais2 nemotron nemotron_h nemotron_h_moe plm",
}
_ACTIVATIONS = {name: kind for kind, names in _ARCHITECTURES_BY_ACTIVATION.items() for name in names.split()}
_ACTIVATION_KEYS = ("hidden_activation", "mlp_hidden_act", "hidden_act", "activation_function", "activation")
# llama.cpp has only GELU's tanh form, which stays within 0.0005 of the exact one.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python", "gelu_pytorch_tanh", "gelu_python_tanh")
_NAMES = {"silu": ("silu", "swish", "swiglu"), "gelu": (*_GELUS, "geglu"), "relu2": ("relu2",)}
# The values of a setting for which the graph is right.
_SWITCHES: dict[str, dict[str, tuple[Any, ...]]] = {
    "bloom": {"apply_residual_connection_post_layernorm": (False,)},
    "falcon": {"alibi": (False,)},
    "gpt2": {"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)},
    "starcoder": {"scale_attn_weights": (True,)},
    **{name: {"norm_topk_prob": (False,)} for name in ("olmoe", "qwen2moe")},
    **{name: {"norm_topk_prob": (True,)} for name in ("qwen3moe", "qwen3next")},
    **{name: {"feed_forward_proj": ("relu", "gated-gelu")} for name in ("t5", "t5encoder")},
}
# Numbers in llama.cpp's code, which suit the published models. What another one costs varies, so it is a warning.
_CONSTANTS: dict[str, dict[str, tuple[Any, ...]]] = {
    "gemma3n": {"altup_active_idx": (0,), "altup_correct_scale": (True,)},
    "gpt-oss": {"swiglu_alpha": (1.702,), "swiglu_limit": (7.0,)},
    **{name: {"relative_attention_max_distance": (128,)} for name in ("t5", "t5encoder")},
}
# In Gemma 3n, the layers that have keys and values of their own, and those whose activations are sparse.
_GEMMA3N_CACHED_LAYERS, _GEMMA3N_SPARSE_LAYERS = 20, 10
# By `model_type`: the setting with which llama.cpp computes another function, even from the converter's own file.
_OTHER_FUNCTIONS = {
    "bamba": ("partial_rotary_factor", "the converter pairs the rows of q and k as if all of a head were rotated"),
    "phimoe": ("model_type", "llama.cpp takes RMSNorm for its LayerNorm, and softmax for its SparseMixer router"),
}
# Gemma's attention is scaled by the head's size, but at the depth of the 27B model by the width for each head.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62, "gemma-embedding": None}
_HINT = "No conversion can mend this, since llama.cpp has no key for it. Use another runtime for this model."


def compare_fixed(architecture: str, source: SourceSettings) -> Iterator[Finding]:
    """Report each setting of the checkpoint that llama.cpp would not follow, whatever the file says."""
    if not source.file.loader.tensors:
        return
    known = config_class(source.config.text_model_type)
    declared = known.defaults if known else {}
    constants = _constants(architecture, source)
    for key, right in (_fixed_values(architecture, source) | constants).items():
        value = source.optional(key)
        if value is None or value in right:
            continue
        source.consulted = {key: value}
        message = (
            f"llama.cpp takes {shown(right[0])} for this {architecture} model, but the checkpoint's {source.origin}"
        )
        if key in constants:
            yield HYPERPARAMETER_CHANGED.at(key, message, _HINT, Severity.WARNING)
        elif key in declared:
            yield HYPERPARAMETER_CHANGED.at(key, message, _HINT)
        elif known is None:  # a class that lacks the key does not read it
            yield SETTING_NOT_ACCOUNTED_FOR.at(key, f"{message}; it is not known whether the model's code reads it")
    if source.config.model_type == "distilbert" and FIRST_LAYER in source.file.tensors:
        message = "llama.cpp applies tanh after this layer, and DistilBERT's classifier ReLU, so its scores are wrong"
        yield HYPERPARAMETER_CHANGED.at(FIRST_LAYER, message, _HINT)
    key, cause = _OTHER_FUNCTIONS.get(source.config.text_model_type, ("", ""))
    if cause and (value := source.optional(key, default=1)) != 1:
        hint = "Converting again does not mend this. Measure what it costs with --run, or use another runtime."
        yield SETTING_NOT_ACCOUNTED_FOR.at(key, f"it is {shown(value)}, and {cause}, so the outputs differ", hint)
    yield from _unused_settings(architecture, source)


def _fixed_values(architecture: str, source: SourceSettings) -> dict[str, tuple[Any, ...]]:
    values = dict(_SWITCHES.get(architecture, {}))
    if activation := _ACTIVATIONS.get(architecture):
        values |= dict.fromkeys(_ACTIVATION_KEYS, _NAMES[activation])
    if architecture in _GEMMA_27B_LAYERS:
        with suppress(NoSetting, Untraced, ZeroDivisionError):  # the keys for these sizes are then reported
            is_27b = source.layers == _GEMMA_27B_LAYERS[architecture]
            values["query_pre_attn_scalar"] = (source.width // source.heads if is_27b else source.head_size,)
    return values


def _constants(architecture: str, source: SourceSettings) -> dict[str, tuple[Any, ...]]:
    values = dict(_CONSTANTS.get(architecture, {}))
    if architecture == "gemma3n":
        with suppress(Untraced):
            layers = range(source.layers)
            values["num_kv_shared_layers"] = (len(layers[_GEMMA3N_CACHED_LAYERS:]),)
            values["activation_sparsity_pattern"] = ([0.95 * (layer < _GEMMA3N_SPARSE_LAYERS) for layer in layers],)
    return values


def _unused_settings(architecture: str, source: SourceSettings) -> Iterator[Finding]:
    """Report settings of the checkpoint that llama.cpp has no use for in this architecture, whatever a file says."""
    kinds = source.optional("layer_types")
    has_window = not isinstance(kinds, list) or "sliding_attention" in kinds
    window, context = source.optional("sliding_window"), source.file.keys.get("context_length")
    is_yarn = source.optional("rope_type") == "yarn"
    if is_yarn and source.optional("truncate") is False:
        message = "it is false, and llama.cpp always rounds YaRN's limits to whole pairs, so some frequencies differ"
        hint = "No conversion can mend this. The difference grows with the length of the text, and --run measures it."
        yield HYPERPARAMETER_CHANGED.at("rope_scaling.truncate", message, hint, Severity.WARNING)
    doubts = {
        "attention.sliding_window": has_window
        and isinstance(window, int)
        and isinstance(context, int)
        and 0 < window < context,
        "rope.scaling.yarn_beta_fast": is_yarn and source.optional("beta_fast", default=32) != 32,
        "rope.scaling.yarn_beta_slow": is_yarn and source.optional("beta_slow", default=1) != 1,
    }
    for name, is_set in doubts.items():
        if is_set and name not in source.file.loader.keys:
            message = f"the checkpoint has this setting, and llama.cpp does not apply it to any {architecture} model"
            hint = "No conversion can mend this. Texts that are short enough are not affected by a window."
            yield HYPERPARAMETER_CHANGED.at(f"{architecture}.{name}", message, hint, Severity.NOTE)
