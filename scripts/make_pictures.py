"""Remakes docs/comment.png and docs/report.png from a real check of seven variants of MiniLM.

    python scripts/make_pictures.py FOLDER

FOLDER keeps the models between runs. They are those of Xenova/all-MiniLM-L6-v2; a variant that cannot be downloaded
is made from its float model with onnxruntime's quantizers. Needs the `dev` extra, Pillow, Chromium on PATH, and
the fonts Inter and Noto Color Emoji (in Debian, fonts-inter and fonts-noto-color-emoji).
"""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import cmarkgfm
import onnx
from huggingface_hub import snapshot_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from PIL import Image
from playwright.sync_api import sync_playwright

DOCS = Path(__file__).resolve().parents[1] / "docs"
SENTENCES = (
    "The ferry leaves at six, weather permitting.",
    "How do I reset my password?",
    "Interest rates were left unchanged on Thursday.",
    "She tuned the cello twice before the concert.",
    "Add the flour slowly, and keep stirring.",
    "The parcel never arrived, and I would like a refund.",
    "Glaciers move faster than they used to.",
    "Thanks, see you tomorrow!",
)
# An approximation of how GitHub shows a comment.
COMMENT_STYLE = """
body { margin: 12px; padding: 4px 18px 14px; border: 1px solid #d1d9e0; border-radius: 6px; color: #1f2328;
       font: 14px/1.5 Inter, system-ui, sans-serif; }
h2 { padding-bottom: .3em; border-bottom: 1px solid #d1d9e0; font-weight: 600; }
code { padding: .2em .4em; border-radius: 6px; background: #eff1f3; font: 12px "DejaVu Sans Mono", monospace; }
table { border-collapse: collapse; } th, td { padding: 6px 10px; border: 1px solid #d1d9e0; }
tbody tr:nth-child(even) { background: #f6f8fa; } li { margin: 4px 0; }
"""
WIDTH = 1060
COLOURS = 128


def to_half(model, target):
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
    converted.topological_sort()
    onnx.save(converted.model, target)


def quantized_by(quantizer):
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


def four_bits(source):
    return quantized_by(MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True))


RECIPES = {
    "quantized": lambda source, target: quantize_dynamic(source, target, per_channel=True, reduce_range=True),
    "int8": lambda source, target: quantize_dynamic(source, target, weight_type=QuantType.QInt8),
    "uint8": lambda source, target: quantize_dynamic(source, target, weight_type=QuantType.QUInt8),
    "fp16": lambda source, target: to_half(onnx.load(source), target),
    "q4": lambda source, target: onnx.save(four_bits(source), target),
    "q4f16": lambda source, target: to_half(four_bits(source), target),
    "bnb4": lambda source, target: onnx.save(quantized_by(MatMulBnb4Quantizer(onnx.load(source), 1, 64)), target),
}


def gather_models(folder):
    if not (folder / "onnx" / "model.onnx").exists():
        snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["onnx/*", "*.json"], local_dir=folder)
    for name, make in RECIPES.items():
        target = folder / "onnx" / f"model_{name}.onnx"
        if not target.exists():
            print(f"making {target.name}")
            make(folder / "onnx" / "model.onnx", target)
    (folder / "sentences.txt").write_text("\n".join(SENTENCES))


def quantvet(folder, *words):
    done = subprocess.run(["quantvet", *words], cwd=folder, stdout=subprocess.PIPE, encoding="utf-8", check=False)
    if done.returncode > 1:
        sys.exit(done.returncode)
    return done.stdout


def save_small(screenshot, path):
    picture = Image.open(io.BytesIO(screenshot)).convert("RGB")
    picture.quantize(COLOURS, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def main(folder):
    gather_models(folder)
    quantvet(folder, "check", "--run", "--inputs", "sentences.txt", "--format", "json", "--output", "report.json")
    markdown = quantvet(folder, "report", "report.json", "--format", "comment")
    print(f"the comment has {len(markdown.encode()):,} bytes")
    comment = cmarkgfm.github_flavored_markdown_to_html(markdown, cmarkgfm.Options.CMARK_OPT_UNSAFE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 100})
        page.set_content(f"<!doctype html><style>{COMMENT_STYLE}</style>{comment}")
        save_small(page.screenshot(full_page=True), DOCS / "comment.png")
        page = browser.new_page(viewport={"width": WIDTH, "height": 100})
        page.set_content(quantvet(folder, "report", "report.json", "--format", "html"))
        key = page.locator(".key").first.bounding_box()
        down_to_the_first_map = {"x": 0, "y": 0, "width": WIDTH, "height": key["y"] + key["height"] + 12}
        save_small(page.screenshot(full_page=True, clip=down_to_the_first_map), DOCS / "report.png")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
