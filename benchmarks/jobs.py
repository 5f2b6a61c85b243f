"""The commands that are timed: ours and its peers', each with the proof that it did its work."""

from __future__ import annotations

import compileall
import json
import os
import shlex
import sys
import sysconfig
import zipfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks import published
from benchmarks.gguf_writer import llama_cpp_file
from benchmarks.pairs import CACHE, ROOT, Pair
from benchmarks.timing import Job, RunError, execute, run

SCRIPTS = Path(sysconfig.get_path("scripts"))
EXCLUDE = ["*.bias", "*embed_tokens*"]
QUANT_CONFIG = ("--quant-config", json.dumps({"exclude": EXCLUDE}))
QUARK_VERSION = "0.13"
QUARK_FOLDER = "quark/_bundled_skills/_legacy_impl/l1-atomic/onnx/quark-onnx-result-validator"
QUARK_COMMAND = "run_validation.py"
QUARK_MODULE = "quant_validation_onnx.py"
MATCHER = """
import sys
from onnxruntime.quantization import qdq_loss_debug
print(len(qdq_loss_debug.compute_weight_error(qdq_loss_debug.create_weight_matching(*sys.argv[1:]))))
"""
RUN_BOTH = """
import sys, numpy, onnxruntime
for model in sys.argv[2:]:
    onnxruntime.InferenceSession(model).run(None, dict(numpy.load(sys.argv[1])))
"""


def check(pair: Pair) -> Job:
    # Quark is given these rules, and hashes what they match.
    config = QUANT_CONFIG if pair.source.endswith(".onnx") else ()
    return _verified(pair, [_quantvet(), "check", pair.quantized, "--source", pair.source, *config])


def check_wrong(pair: Pair) -> Job:
    command = [_quantvet(), "check", pair.quantized, "--source", pair.source]
    return Job(pair.folder, [command], lambda text: _require("weight_mismatch" in text, text[:2000]), exit_code=1)


def check_outputs(pair: Pair, inputs: str = published.INPUTS, options: Sequence[str] = ()) -> Job:
    running = ["--run", "--inputs", inputs, "--format", "json", *options]
    command = [_quantvet(), "check", pair.quantized, "--source", pair.source, *running]
    return Job(pair.folder, [command], _verify_outputs)


def run_both(pair: Pair) -> Job:
    return Job(pair.folder, [[sys.executable, "-c", RUN_BOTH, published.INPUTS, pair.source, pair.quantized]])


def llama_quantize(preset: str, pair: Pair) -> Job:
    """Make the quantized file again, on one thread. It is not kept, so the cost of writing it is left out."""
    imatrix = ["--imatrix", pair.imatrix] if pair.imatrix else []
    return Job(
        pair.folder, [[str(llama_cpp_file("bin/llama-quantize")), *imatrix, pair.source, os.devnull, preset, "1"]]
    )


def hook(pair: Pair) -> Job:
    """The hook's own entry, in a repository where the pair and its config are staged."""
    config = f'[[models]]\nquantized = "{pair.quantized}"\nsource = "{pair.source}"\n'
    (pair.folder / "quantvet.toml").write_text(f"{config}quant-config.exclude = {json.dumps(EXCLUDE)}\n")
    staged = ["quantvet.toml", *pair.files()]
    execute(["git", "init"], pair.folder)
    execute(["git", "add", "--force", *staged], pair.folder)
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    _, *arguments = shlex.split(next(hook["entry"] for hook in hooks if hook["id"] == "quantvet"))
    command = [_quantvet(), *arguments, *staged]
    # The hook prints text, which rounds the fraction; one run that is not timed gives it exactly.
    run(_verified(pair, command))
    return Job(pair.folder, [command], lambda text: _require("100% compared" in text, f"the hook printed:\n{text}"))


def quark(pair: Pair) -> Job:
    source, quantized = pair.source, pair.quantized
    source_dir, quantized_dir = (str(Path(model).parent) for model in (source, quantized))
    steps = [
        ["fuzzy", "--model-path", quantized],
        ["auxiliary", "--source-model-dir", source_dir, "--quantized-model-dir", quantized_dir],
        ["metadata", "--source-model-path", source, "--quantized-model-path", quantized],
        ["md5", "--source-model-path", source, "--output-model-path", quantized, *QUANT_CONFIG],
    ]
    commands = [[sys.executable, _fetch_quark(), *step] for step in steps]
    # These exit with 0 whatever they find.
    return Job(pair.folder, commands, lambda text: _require(json.loads(text)["ok"], f"Quark printed:\n{text[:2000]}"))


def matcher(pair: Pair) -> Job:
    command = [sys.executable, "-c", MATCHER, pair.source, pair.quantized]
    return Job(pair.folder, [command], lambda text: _require(int(text) > 0, "onnxruntime matched no weight"))


def cat(pair: Pair) -> Job:
    return Job(pair.folder, [["cat", *pair.files()]])


def import_numpy(pair: Pair) -> Job:
    return Job(pair.folder, [[sys.executable, "-c", "import numpy"]])


def _verified(pair: Pair, command: list[str]) -> Job:
    return Job(pair.folder, [[*command, "--format", "json"]], partial(_verify_report, pair.count))


def _verify_report(count: int, text: str) -> None:
    report = json.loads(text)
    _require(report["status"] == "success", f"the report's status is {report['status']}: {report['summary']}")
    steps = (step for model in report["models"] for step in model["steps"] if step["step"] == "weights")
    fractions = [step["facts"].get("verified_fraction") for step in steps]
    _require(fractions == [1] * count, f"expected a verified_fraction of 1 for {count} models, found {fractions}")


def _verify_outputs(text: str) -> None:
    for model in json.loads(text)["models"]:
        outputs = next(step for step in model["steps"] if step["step"] == "outputs")
        _require(outputs["status"] == "ok", f"the outputs step is {outputs['status']}: {outputs['reason']}")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise RunError(otherwise)


@cache
def _quantvet() -> str:
    # pip compiles what it installs. An editable install under PYTHONDONTWRITEBYTECODE would compile on every run.
    compileall.compile_dir(ROOT / "validator", quiet=1)
    return str(SCRIPTS / "quantvet")


@cache
def _fetch_quark() -> str:
    """Take the validator's two files out of the wheel, which is not installed."""
    folder = CACHE / f"quark-{QUARK_VERSION}"
    if not (folder / QUARK_COMMAND).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:
            download = ["download", "--no-deps", "--only-binary=:all:", f"amd-quark=={QUARK_VERSION}"]
            execute([sys.executable, "-m", "pip", *download], Path(scratch))
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                for name in (QUARK_MODULE, QUARK_COMMAND):
                    (folder / name).write_bytes(wheel.read(f"{QUARK_FOLDER}/{name}"))
    compileall.compile_dir(folder, quiet=1)
    return str(folder / QUARK_COMMAND)
