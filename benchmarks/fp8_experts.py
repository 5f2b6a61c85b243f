"""Check a Q8_0 mixture of experts with 3 billion weights against its source in block FP8, and give the cost.

    python -m benchmarks.fp8_experts FOLDER

The experts have the shapes of Qwen3-30B-A3B. The folder receives 6 GB, and is used again if it has them.
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file

LAYERS = 10
EXPERTS = 64
HIDDEN = 2048
WIDTH = 768
HEADS = 16
HEAD = HIDDEN // HEADS
VOCABULARY = 256
BLOCK = 128
Q8_0 = gguf.GGMLQuantizationType.Q8_0
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": HIDDEN,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
}
ATTENTION = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
FEED_FORWARD = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
FLOATS = {
    "input_layernorm": ("attn_norm", (HIDDEN,)),
    "post_attention_layernorm": ("ffn_norm", (HIDDEN,)),
    "self_attn.q_norm": ("attn_q_norm", (HEAD,)),
    "self_attn.k_norm": ("attn_k_norm", (HEAD,)),
    "mlp.gate": ("ffn_gate_inp", (EXPERTS, HIDDEN)),
}
OUTER = {"model.embed_tokens": ("token_embd", (VOCABULARY, HIDDEN)), "model.norm": ("output_norm", (HIDDEN,))}
# Matrices repeat, so that writing takes seconds.
VARIANTS = 3


def floats(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return (0.02 * np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(bfloat16)


@cache
def matrix(rows: int, columns: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give a matrix's FP8 codes and scales, and the Q8_0 blocks that the converter makes of them."""
    blocks = floats((rows // BLOCK, BLOCK, columns // BLOCK, BLOCK), seed).astype(np.float32)
    scales = np.abs(blocks).max((1, 3), keepdims=True) / 448
    codes = (blocks / scales).astype(float8_e4m3fn)
    decoded = (codes.astype(np.float32) * scales).reshape(rows, columns)
    return codes.reshape(rows, columns), scales[:, 0, :, 0].copy(), gguf.quantize(decoded, Q8_0)


def write_source(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    weight_map = {}
    for layer in range(LAYERS):
        modules = {f"self_attn.{name}": matrix(HIDDEN, HIDDEN, 0) for name in ATTENTION}
        for name, shape in FEED_FORWARD.items():
            modules |= {f"mlp.experts.{each}.{name}_proj": matrix(*shape, each % VARIANTS) for each in range(EXPERTS)}
        parts = {f"{name}.weight": floats(shape) for name, (_, shape) in FLOATS.items()}
        for name, (codes, scales, _) in modules.items():
            parts |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
        tensors = {f"model.layers.{layer}.{name}": values for name, values in parts.items()}
        if layer == 0:
            tensors |= {f"{name}.weight": floats(shape) for name, (_, shape) in OUTER.items()}
        shard = f"model-{layer + 1:05}-of-{LAYERS:05}.safetensors"
        save_file(tensors, folder / shard)
        weight_map |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def converted() -> Iterator[tuple[str, list[np.ndarray]]]:
    """Give each GGUF tensor as the matrices that it stacks."""
    yield from ((name, [floats(shape).astype(np.float32)]) for name, shape in OUTER.values())
    for layer in range(LAYERS):
        yield from ((f"blk.{layer}.{name}", [floats(shape).astype(np.float32)]) for name, shape in FLOATS.values())
        yield from ((f"blk.{layer}.{name}", [matrix(HIDDEN, HIDDEN, 0)[2]]) for name in ATTENTION.values())
        for name, shape in FEED_FORWARD.items():
            yield f"blk.{layer}.ffn_{name}_exps", [matrix(*shape, each % VARIANTS)[2] for each in range(EXPERTS)]


def write_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(LAYERS)
    writer.add_context_length(32768)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(6144)
    writer.add_expert_feed_forward_length(WIDTH)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(8)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    for name, parts in converted():
        shape = (len(parts), *parts[0].shape) if len(parts) > 1 else parts[0].shape
        kind = Q8_0 if parts[0].dtype == np.uint8 else None
        writer.add_tensor_info(f"{name}.weight", shape, parts[0].dtype, len(parts) * parts[0].nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for _, parts in converted():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            file.writelines(part.data for part in parts)


def main(folder: Path) -> None:
    model, source, figures = folder / "model-Q8_0.gguf", folder / "source", folder / "figures"
    if not model.exists():
        write_source(source)
        write_model(model)
    launch = [sys.executable, "-I", "-S", Path(__file__).with_name("launch.py"), figures, "0"]
    subprocess.run([*launch, "quantvet", "check", model, "--source", source], check=False)
    cpu, wall, peak = map(float, figures.read_text().split())
    print(f"{cpu:.1f} CPU seconds, {wall:.1f} seconds, {peak:.0f} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
