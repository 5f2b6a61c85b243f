"""Check a trained model as llmcompressor and auto-round write it, sound and with one group zeroed.

    python -m benchmarks.trained_safetensors --tools PYTHON [--folder .bench/safetensors] [METHOD]...

PYTHON is an interpreter that has llmcompressor and auto-round; it runs this file again to quantize. Calibration is
kept short, since the layout and the kind of rounding matter here and the model's quality does not. Prints the table
for docs/internals/trained.md, and exits 1 if a verdict is wrong.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATED = ("smoothquant-w8a8", "awq", "gptq", "gptq-clipped")
METHODS = ("w4a16", "fp8", *CALIBRATED, "auto-round")
GROUP_SIZE = 64  # the model's width of 576 is no multiple of 128
SAMPLES = 8
SAMPLE_TOKENS = 128
VICTIM = "model.layers.15.mlp.down_proj"
VICTIM_ROW = 100


def calibration_texts() -> list[str]:
    """English prose that every Python has: the language reference."""
    return [text[:2000] for _, text in sorted(topics.items()) if len(text) > 2000][:SAMPLES]


def llmcompressor_recipe(method: str) -> list[Any]:
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    if method == "gptq-clipped":
        weights["observer"] = "mse"
    four_bits = {"group_0": {"targets": ["Linear"], "weights": weights}}
    if method == "w4a16":
        return [QuantizationModifier(config_groups=four_bits, ignore=["lm_head"])]
    if method == "awq":
        return [AWQModifier(n_grid=4), QuantizationModifier(config_groups=four_bits, ignore=["lm_head"])]
    if method.startswith("gptq"):
        return [GPTQModifier(config_groups=four_bits, ignore=["lm_head"])]
    if method == "fp8":
        return [QuantizationModifier(targets="Linear", scheme="FP8_DYNAMIC", ignore=["lm_head"])]
    return [
        SmoothQuantModifier(smoothing_strength=0.8),
        QuantizationModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"]),
    ]


def quantize(method: str, source: str, folder: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokenizer = AutoTokenizer.from_pretrained(source)
    if method == "auto-round":
        from auto_round import AutoRound

        calibration = {"dataset": calibration_texts(), "nsamples": SAMPLES, "seqlen": SAMPLE_TOKENS, "batch_size": 1}
        on_cpu = {"amp": False, "enable_torch_compile": False}
        tuner = AutoRound(model, tokenizer, bits=4, group_size=GROUP_SIZE, iters=10, **on_cpu, **calibration)
        with tempfile.TemporaryDirectory() as work:  # auto-round saves into a subfolder that it names itself
            tuner.quantize_and_save(work, format="auto_round")
            shutil.copytree(next(Path(work).rglob("config.json")).parent, folder)
        return

    from llmcompressor import oneshot

    calibration = {}
    if method in CALIBRATED:
        cut = {"truncation": True, "max_length": SAMPLE_TOKENS}
        samples = [dict(tokenizer(text, return_tensors="pt", **cut)) for text in calibration_texts()]
        calibration = {"dataset": torch.utils.data.DataLoader(samples, batch_size=None)}
        torch.Tensor.pin_memory = lambda tensor: tensor  # AWQ asks for it, which fails without an accelerator
    oneshot(model=model, processor=tokenizer, recipe=llmcompressor_recipe(method), **calibration)
    model.save_pretrained(folder, save_compressed=True)


def copy_tokenizer(source: str, folder: Path) -> None:
    """Saved again by transformers 5, this model's tokenizer loses its Digits pre-tokenizer, and rightly fails."""
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"):
        shutil.copyfile(Path(source, name), folder / name)


def zero_one_group(sound: Path, broken: Path) -> None:
    """Copy a checkpoint, and set the codes of one group of weights to the code of zero."""
    shutil.copytree(sound, broken, dirs_exist_ok=True)
    with (broken / "model.safetensors").open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        part = next(part for part in ("qweight", "weight_packed", "weight") if f"{VICTIM}.{part}" in header)
        entry = header[f"{VICTIM}.{part}"]
        start = 8 + length + entry["data_offsets"][0]
        width = entry["shape"][1]
        if part == "qweight":  # [in / 8, out]: a group runs down a column
            writes = {4 * (row * width + VICTIM_ROW): b"\x88" * 4 for row in range(GROUP_SIZE // 8)}
        elif part == "weight_packed":
            writes = {4 * VICTIM_ROW * width: b"\x88" * (GROUP_SIZE // 2)}
        else:
            writes = {VICTIM_ROW * width: bytes(GROUP_SIZE)}
        for offset, zeros in writes.items():
            file.seek(start + offset)
            file.write(zeros)


def check(model: Path, source: str) -> tuple[dict[str, Any], float]:
    """Return the report, and the CPU seconds that it took."""
    command = [sys.executable, "entrypoint.py", "check", str(model), "--source", source, "--format", "json"]
    before = os.times()
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    after = os.times()
    return report, after.children_user + after.children_system - before.children_user - before.children_system


def print_row(method: str, model: Path, source: str) -> bool:
    """Check one model, sound and damaged, and tell whether both verdicts are right."""
    report, seconds = check(model, source)
    facts = next(step["facts"] for step in report["models"][0]["steps"] if step["step"] == "weights")
    broken = model.with_name("zeroed")
    zero_one_group(model, broken)
    steps = check(broken, source)[0]["models"][0]["steps"]
    shutil.rmtree(broken)
    blamed = {found["subject"] for step in steps for found in step["findings"] if found["severity"] == "error"}
    caught = blamed == {f"{VICTIM}.weight"}
    verified = facts["verified_fraction"]
    print(f"| {method} | {report['status']} | {verified:.1%} | {'caught' if caught else 'MISSED'} | {seconds:.1f} |")
    return report["status"] == "success" and verified >= 0.99 and caught


def main() -> int:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", default=METHODS)
    parser.add_argument("--tools", default=sys.executable, help="a Python with llmcompressor and auto-round")
    parser.add_argument("--folder", type=Path, default=Path(".bench/safetensors"))
    parser.add_argument("--quantize-only", action="store_true")
    options = parser.parse_args()
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"], ignore_patterns="*/*")
    models = {method: options.folder / f"smol-{method}" for method in options.methods}
    if options.quantize_only:
        for method, model in models.items():
            quantize(method, source, model)
            copy_tokenizer(source, model)
        return 0

    missing = [method for method, model in models.items() if not model.exists()]
    if missing:
        command = [options.tools, "-m", __spec__.name, "--quantize-only", "--folder", str(options.folder), *missing]
        subprocess.run(command, check=True, stdout=sys.stderr)
    print("| Method | Sound model | Verified | One group zeroed | CPU seconds |")
    print("|---" * 5 + "|")
    verdicts = [print_row(method, model, source) for method, model in models.items()]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
