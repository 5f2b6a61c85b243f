"""A tiny Llama that transformers and llama.cpp both run: as a checkpoint, quantized, and as GGUF."""

import json

import numpy as np

from tests.support import checkpoints, gguf_models
from tests.support.tools import LLAMA
from validator.engine import check_pairs
from validator.settings import Pair, RunSettings, Settings
from validator.text.merging import to_byte_level

WIDTH, HEADS, LAYERS, CONTEXT = 64, 2, 4, 128
MERGES = ["Ġ t", "h e", "Ġt he", "i n"]
# 263 tokens, since a vocabulary that is no multiple of four is the harder case for llama-results.
TOKENS = ["<s>", "</s>", "<|turn|>", *to_byte_level(bytes(range(256))), *(merge.replace(" ", "") for merge in MERGES)]
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
)
TEXT = "In the morning the tide went out, and the boats lay in the mud until the water came in again at the end of day."
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "vocab_size": len(TOKENS),
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
KEYS = {
    "llama.block_count": LAYERS,
    "llama.context_length": CONTEXT,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.attention.head_count": HEADS,
    "llama.rope.freq_base": 10000.0,
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(TOKENS) - 3),
    "tokenizer.ggml.merges": MERGES,
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.chat_template": TEMPLATE,
}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def weights():
    """Large enough for attention to depend on positions, and for the logits to favour some tokens."""
    rng = np.random.default_rng(0)

    def matrix(rows, gain):
        return rng.normal(0, gain / WIDTH**0.5, (rows, WIDTH)).astype(checkpoints.BF16)

    gains = np.ones(WIDTH, checkpoints.BF16)
    tensors = {"model.embed_tokens": matrix(len(TOKENS), 8), "model.norm": gains, "lm_head": matrix(len(TOKENS), 2)}
    for layer in range(LAYERS):
        for module in list(GGUF_NAMES)[4:]:
            gain = 1.5 if module.endswith(("q_proj", "k_proj")) else 0.8
            tensors[f"model.layers.{layer}.{module}"] = gains if "norm" in module else matrix(WIDTH, gain)
    return {f"{module}.weight": values for module, values in tensors.items()}


def checkpoint(folder, tensors=None, **config):
    checkpoints.save(folder, tensors or weights(), {**CONFIG, **config})
    flags = {"special": True, **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)}
    tokenizer = {
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(TOKENS[:3])],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(TOKENS)}, "merges": MERGES},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


def quantized(folder, bits=8, tensors=None, input_scale=None, **config):
    """In compressed-tensors' layout. `input_scale` gives the static scale of each module's 8-bit inputs."""
    stored = checkpoints.round_to_nearest(tensors or weights(), bits)
    declaration = checkpoints.compressed_tensors_config(bits)
    if input_scale:
        declaration["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8, "strategy": "tensor"}
        modules = [name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")]
        stored |= {f"{module}.input_scale": np.array([input_scale(module)], np.float32) for module in modules}
    return checkpoint(folder, stored, quantization_config=declaration, **config)


def gguf(path, kind="Q8_0", keys=None, without=None):
    tensors = {}
    for name, values in weights().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(HEADS, 2, -1, WIDTH).swapaxes(1, 2).reshape(values.shape)
        for old, new in GGUF_NAMES.items():
            name = name.replace(old, new)
        if name != without:
            tensors[name] = values.astype(np.float32)
    return gguf_models.write(path, tensors, kind, {**KEYS, **(keys or {})})


def run(variants, source, progress=lambda what, done: None, **settings):
    """Give the `outputs` step of each variant, by name. A variant is a path, or a path with settings of its own."""
    text = source.parent / "text.txt"
    text.write_text(TEXT)
    pairs = []
    for variant in variants.values():
        path, own = variant if isinstance(variant, tuple) else (variant, {})
        options = {"enabled": True, "inputs": text, "llama_cpp": LLAMA / "bin", **settings, **own}
        pairs.append(Pair(path, source, Settings(run=RunSettings(**options), workspace=source.parent)))
    report = check_pairs(pairs, progress, only=["outputs"])
    return {name: model.step("outputs") for name, model in zip(variants, report.models, strict=True)}
