"""Published ONNX models for the `--run` rows, each with one input of an ordinary size."""

from __future__ import annotations

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.onnx_pairs import QUANTIZED, SOURCE
from benchmarks.onnx_writer import MODEL

INPUTS = "inputs.npz"
TOKENS = 128
# A sentence, with the padding that Piper puts between phonemes.
PHONEMES = 100


@dataclass(frozen=True)
class Published:
    repository: str
    source: str
    quantized: str | None
    """None if the source is to be quantized by onnxruntime's `quantize_dynamic`."""


MINILM = Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "onnx/model_quantized.onnx")
PIPER = Published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", None)


def write_pair(folder: Path, published: Published) -> None:
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import QuantType, quantize_dynamic

    source = folder / SOURCE / MODEL
    quantized = folder / QUANTIZED / MODEL
    source.parent.mkdir()
    quantized.parent.mkdir()
    shutil.copyfile(hf_hub_download(published.repository, published.source), source)
    if published.quantized:
        shutil.copyfile(hf_hub_download(published.repository, published.quantized), quantized)
    else:
        logging.disable(logging.WARNING)  # it warns at length of each integer tensor
        quantize_dynamic(source, quantized, weight_type=QuantType.QUInt8)
    np.savez(folder / INPUTS, **_inputs(published))


def _inputs(published: Published) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    if published == PIPER:
        return {
            "input": rng.integers(1, 100, (1, PHONEMES)),
            "input_lengths": np.array([PHONEMES]),
            "scales": np.array([0.667, 1.0, 0.8], np.float32),
        }
    ids = rng.integers(1000, 30_000, (1, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
