"""Check tiny seeded models of many architectures as llmcompressor writes them, sound and with one group zeroed.

    python -m benchmarks.architectures_safetensors --tools PYTHON [--folder .bench/architectures] [MODEL_TYPE]...

PYTHON is an interpreter that has llmcompressor; it runs this file again to quantize. Exits 1 if a verdict is wrong.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

GROUP_SIZE = 32
TOKENS = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
BASIC = TOKENS | {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE = BASIC | {"intermediate_size": 128}
GROUPED = WIDE | {"num_key_value_heads": 1}
SIZED = GROUPED | {"head_dim": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 32, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
TOWER = {"hidden_size": 64, "intermediate_size": 128}
VIT = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
QWEN_VIT = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": SIZED | {"tie_word_embeddings": True},
    **dict.fromkeys(("qwen3", "gemma2", "gemma3_text", "glm4"), SIZED),
    **dict.fromkeys(("phi", "phi3", "cohere", "olmo2"), GROUPED),
    **dict.fromkeys(("gpt_neox", "bert"), WIDE),
    **dict.fromkeys(("falcon", "bloom"), BASIC),
    "opt": BASIC | {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "t5": TOKENS | {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2},
    **dict.fromkeys(("mixtral", "gpt_oss"), SIZED | LOCAL_EXPERTS),
    "granitemoe": GROUPED | LOCAL_EXPERTS,
    "llama4_text": SIZED | {"num_local_experts": 4, "intermediate_size_mlp": 128},
    "qwen2_moe": GROUPED | EXPERTS | SHARED_EXPERT,
    "qwen3_moe": SIZED | EXPERTS,
    "qwen3_next": SIZED | EXPERTS | SHARED_EXPERT | HYBRID,
    "deepseek_v3": WIDE | LATENT | ROUTED | {"num_key_value_heads": 2, "num_experts_per_tok": 2},
    "llava": {"text_config": SIZED | {"model_type": "llama"}, "vision_config": VIT},
    "gemma3": {"text_config": SIZED, "vision_config": VIT, "mm_tokens_per_image": 4},
    "qwen2_5_vl": {"text_config": GROUPED, "vision_config": QWEN_VIT},
    "qwen3_vl_moe": {"text_config": SIZED | EXPERTS, "vision_config": QWEN_VIT | {"deepstack_visual_indexes": [0]}},
}
HEADS = ("lm_head", "embed_out", "re:.*predictions.decoder")
ROUTERS = ("re:.*mlp.gate$", "re:.*router", "re:.*shared_expert_gate")
TOWERS = ("re:.*vis(ion|ual)", "re:.*multi_modal")


def quantize(model_type: str, folder: Path) -> None:
    """Write `source` and `w4a16` into the folder."""
    import torch
    import transformers
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from tokenizers import Tokenizer, models

    settings = ARCHITECTURES[model_type]
    task = "ImageTextToText" if "vision_config" in settings else "CausalLM"
    loader = getattr(transformers, "AutoModelFor" + {"t5": "Seq2SeqLM", "bert": "MaskedLM"}.get(model_type, task))
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings))))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start as ones and biases as zeros, which would hide faults
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder / "source")

    model = loader.from_pretrained(folder / "source", dtype="auto")
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE}}
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=[*HEADS, *ROUTERS, *TOWERS])
    unused = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))  # oneshot asks for one
    oneshot(model=model, processor=unused, recipe=[recipe])
    model.save_pretrained(folder / "w4a16", save_compressed=True)


def zero_one_group(sound: Path, broken: Path) -> None:
    """Copy a checkpoint, and zero the first group of its last expert, or of its last layer if it has no experts."""
    shutil.copytree(sound, broken, dirs_exist_ok=True)
    with (broken / "model.safetensors").open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        packed = [name for name in header if name.endswith("weight_packed")]
        victim = max(packed, key=lambda name: (".experts." in name, name))
        file.seek(8 + length + header[victim]["data_offsets"][0])
        file.write(b"\x88" * (GROUP_SIZE // 2))


def print_row(folder: Path) -> bool:
    """Check one model, sound and damaged, and tell whether both verdicts are right."""
    from validator import validate

    zero_one_group(folder / "w4a16", folder / "zeroed")
    sound = validate(folder / "w4a16", folder / "source").status
    zeroed = validate(folder / "zeroed", folder / "source").status
    print(f"| {folder.name} | {sound} | {zeroed} |")
    return (sound, zeroed) == ("success", "failed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--tools", default=sys.executable, help="a Python with llmcompressor")
    parser.add_argument("--folder", type=Path, default=Path(".bench/architectures"))
    parser.add_argument("--quantize-only", action="store_true")
    options = parser.parse_args()
    if options.quantize_only:
        for model_type in options.model_types:
            quantize(model_type, options.folder / model_type)
        return 0

    missing = [name for name in options.model_types if not (options.folder / name / "w4a16").exists()]
    if missing:
        command = [options.tools, "-m", __spec__.name, "--quantize-only", "--folder", str(options.folder), *missing]
        subprocess.run(command, check=True, stdout=sys.stderr)
    print("| Architecture | Sound model | One group zeroed |")
    print("|---" * 3 + "|")
    verdicts = [print_row(options.folder / name) for name in options.model_types]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
