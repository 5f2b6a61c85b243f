"""Check a trained model as the real llama-quantize writes it, sound and with one block zeroed.

    python -m benchmarks.trained_gguf [--llama .tools] [--folder .bench/gguf] [--imatrix FILE] [PRESET]...

Needs huggingface_hub and llama.cpp. Prints a table for docs/internals/trained.md, and exits 1 if a verdict is wrong.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.gguf_writer import save
from validator.formats.gguf.file.reader import GgufModel
from validator.registry import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = ("Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS")
# The only matrices of this model whose rows are whole super-blocks, and so the only ones that take K and IQ4_XS types.
VICTIM = "blk.15.ffn_down.weight"


def write_source(path: Path) -> None:
    """Convert the checkpoint as llama.cpp's converter does, without torch."""
    from huggingface_hub import hf_hub_download

    config, tokenizer, chat = (
        json.loads(Path(hf_hub_download(MODEL, name)).read_bytes())
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
    )
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if index in special else 1 for index in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])

    checkpoint = Path(hf_hub_download(MODEL, "model.safetensors")).read_bytes()
    (length,) = struct.unpack_from("<Q", checkpoint)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, entry in json.loads(checkpoint[8 : 8 + length]).items():
        if name == "__metadata__":
            continue
        start, stop = entry["data_offsets"]
        bits = np.frombuffer(checkpoint, "<u2", (stop - start) // 2, 8 + length + start)  # BF16
        values = (bits.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # ggml rotates neighbours, not the halves of a head
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stored = values.astype(np.float16) if values.ndim > 1 else values
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)) or name, stored)
    save(writer)


def zero_one_block(sound: Path, broken: Path) -> None:
    model = open_model(shutil.copyfile(sound, broken))
    assert isinstance(model, GgufModel)
    tensor = model.tensors[VICTIM]
    model.close()
    with broken.open("r+b") as file:
        file.seek(tensor.start + tensor.block_count // 3 * tensor.type.block_bytes)
        file.write(bytes(tensor.type.block_bytes))


def check(model: Path, source: Path, flags: list[str]) -> tuple[dict[str, Any], float]:
    """The report, and the CPU seconds that it took."""
    command = [sys.executable, "entrypoint.py", "check", str(model), "--source", str(source), "--format", "json"]
    before = os.times()
    report = json.loads(subprocess.run([*command, *flags], stdout=subprocess.PIPE, check=False).stdout)
    after = os.times()
    return report, after.children_user + after.children_system - before.children_user - before.children_system


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--llama", type=Path, default=Path(".tools"), help="the prefix that llama.cpp is installed in")
    parser.add_argument("--folder", type=Path, default=Path(".bench/gguf"))
    parser.add_argument("--imatrix", help="quantize with this output of llama-imatrix; only libggml is given it")
    options = parser.parse_args()
    imatrix = ["--imatrix", options.imatrix] if options.imatrix else []
    options.folder.mkdir(parents=True, exist_ok=True)
    source, broken = options.folder / "smol-F16.gguf", options.folder / "smol-zeroed.gguf"
    if not source.exists():
        write_source(source)
    library = min((options.llama / "lib").glob("libggml-base.*"))
    print(
        "| Preset | Reference | Sound file | Verified | Blocks compared | Differing | One block zeroed | CPU seconds |"
    )
    print("|---" * 8 + "|")
    right = True
    for preset in options.presets:
        model = options.folder / f"smol-{preset}{'-imatrix' if imatrix else ''}.gguf"
        if not model.exists():
            command = [options.llama / "bin" / "llama-quantize", *imatrix, source, model, preset]
            subprocess.run(command, check=True, capture_output=True)
        zero_one_block(model, broken)
        for reference, flags in (("Python", []), ("libggml", ["--libggml", str(library), *imatrix])):
            report, seconds = check(model, source, flags)
            facts = next(step["facts"] for step in report["models"][0]["steps"] if step["step"] == "weights")
            steps = check(broken, source, flags)[0]["models"][0]["steps"]
            named = {found["subject"] for step in steps for found in step["findings"] if found["severity"] == "error"}
            right &= report["status"] == "success" and named == {VICTIM}
            blocks = facts["blocks"]
            print(
                f"| {preset} | {reference} | {report['status']} | {facts['verified_fraction']:.0%} "
                f"| {blocks['compared']:,} of {blocks['total']:,} | {blocks['differing']:,} "
                f"| {'caught' if named == {VICTIM} else 'MISSED'} | {seconds:.1f} |",
                flush=True,
            )
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
