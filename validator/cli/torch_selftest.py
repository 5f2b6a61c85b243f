"""`quantvet torch self-test`: see each step pass a sound checkpoint and fail a damaged one."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from validator.api import compat_torch
from validator.api.one_step import run_step
from validator.cli.one_step import TORCH_LOG
from validator.cli.streams import emit
from validator.report import StepName
from validator.settings import Pair, Settings
from validator.tensors.lazy import Array

WIDTH = 32
LAYER = "model.layers.0.mlp.up_proj"
INT8_PER_CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}},
}
# For each step, a fault that it must catch.
FAULTS = {
    StepName.INTEGRITY: "scale is missing",
    StepName.FUZZY: "quantization_config is lost",
    StepName.AUXILIARY: "stop token changed",
    StepName.METADATA: "rope_theta changed",
    StepName.MD5: "ignored head changed",
    StepName.INVARIANTS: "scale is NaN",
    StepName.WEIGHTS: "weight transposed",
}


def _save(folder: Path, tensors: dict[str, Array], config: dict[str, Any], stop_token: int = 1) -> Path:
    header = {}
    offset = 0
    for name, values in tensors.items():
        dtype = "I8" if values.dtype == np.int8 else "F32"
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [offset, offset + values.nbytes]}
        offset += values.nbytes
    text = json.dumps(header).encode()
    data = b"".join(values.tobytes() for values in tensors.values())
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps({"rope_theta": 10_000.0, **config}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_token}))
    return folder


def _source_tensors() -> dict[str, Array]:
    random = np.random.default_rng(0)
    names = (f"{LAYER}.weight", "lm_head.weight")
    return {name: random.normal(0, 0.2, (WIDTH, WIDTH)).astype(np.float32) for name in names}


def _save_quantized(folder: Path, failing: StepName | None) -> Path:
    """Write the source's layer as int8, with the fault that the step `failing` must catch."""
    tensors = _source_tensors()
    weight = tensors[f"{LAYER}.weight"]
    scale = np.abs(weight).max(axis=1, keepdims=True) / np.float32(127)
    codes = np.rint(weight / scale).astype(np.int8)
    tensors |= {f"{LAYER}.weight": codes, f"{LAYER}.weight_scale": scale}
    config: dict[str, Any] = {"quantization_config": INT8_PER_CHANNEL}
    match failing:
        case StepName.INTEGRITY:
            del tensors[f"{LAYER}.weight_scale"]
        case StepName.FUZZY:
            config.clear()
        case StepName.AUXILIARY:
            return _save(folder, tensors, config, stop_token=2)
        case StepName.METADATA:
            config["rope_theta"] = 500_000.0
        case StepName.MD5:
            tensors["lm_head.weight"][0, 0] += 1
        case StepName.INVARIANTS:
            scale[0] = np.nan
        case StepName.WEIGHTS:
            tensors[f"{LAYER}.weight"] = codes.T
    return _save(folder, tensors, config)


def _passes(step: StepName, model: Path, source: Path) -> bool:
    """Run a step through Quark's function for it, if it has one."""
    match step:
        case StepName.FUZZY:
            values = compat_torch.fuzzy(model).values
        case StepName.AUXILIARY:
            values = compat_torch.check_auxiliary_files_copied(source, model)
        case StepName.METADATA:
            values = compat_torch.check_config_json_equal_except_quantization(
                source / "config.json", model / "config.json"
            )
        case StepName.MD5:
            values = compat_torch.check_non_quantized_tensors_md5_unchanged(source, model, {"exclude": ["lm_head"]})
        case _:
            return run_step(step, Pair(model, source, Settings(workspace=source.parent))).ok is True
    return bool(values["ok"]) and not values.get("skipped")


def _trials(root: Path) -> Iterator[tuple[str, bool]]:
    source = _save(root / "source", _source_tensors(), {})
    sound = _save_quantized(root / "sound", None)
    for step, fault in FAULTS.items():
        yield f"{step} passes a sound checkpoint", _passes(step, sound, source)
        yield f"{step} fails a damaged one ({fault})", not _passes(step, _save_quantized(root / step, step), source)


def run() -> int:
    with tempfile.TemporaryDirectory(prefix="quantvet-") as folder:
        trials = dict(_trials(Path(folder)))
    for what, held in trials.items():
        TORCH_LOG.line("self-test", f"{what}: {'ok' if held else 'FAIL'}")
    all_held = all(trials.values())
    emit(f"exported symbols self-test (__all__): {'ok' if all_held else 'FAIL'}")
    return int(not all_held)
