"""Asks llama.cpp what a GGUF file computes."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.architectures.vocabularies import TEXT

LLAMA = Path(os.environ.get("LLAMA_CPP_PREFIX") or Path(__file__).parents[2] / ".tools")
_COMPLAINT = re.compile(r"error loading model[^:]*: (.*)|(GGML_ASSERT.*)|what\(\): (.*)")
_EMBEDDING_FLAGS = ("--embedding", "--pooling", "none", "--embd-normalize", "-1")


class RefusedError(Exception):
    """llama.cpp does not run the file."""


@dataclass(frozen=True)
class Behaviour:
    tokens: list[int]
    output: np.ndarray
    """The logits of the last token, or its embedding."""


def behaviour(model: Path, *, embeds: bool, attempts: int = 1) -> Behaviour:
    """Run the file. One that is refused without a word is tried again, up to `attempts` times in all."""
    with tempfile.TemporaryDirectory() as folder:
        call = [LLAMA / "bin/llama-debug", "-m", model, "-p", TEXT, "-t", "1", "-c", "512", "--no-warmup"]
        call += ["-fit", "off", "-fa", "off", "-ctk", "f32", "-ctv", "f32", *(_EMBEDDING_FLAGS if embeds else ())]
        call += ["--save-logits", "--logits-output-dir", folder]
        done = subprocess.run(call, capture_output=True, stdin=subprocess.DEVNULL, text=True, errors="replace")
        saved = {path.name.endswith("-tokens.bin"): path for path in Path(folder).glob("*.bin")}
        if done.returncode or len(saved) != 2:
            complaint = _COMPLAINT.search(done.stderr)
            if complaint is None and attempts > 1:
                return behaviour(model, embeds=embeds, attempts=attempts - 1)
            raise RefusedError(complaint[complaint.lastindex] if complaint else f"exit status {done.returncode}")
        tokens = np.fromfile(saved[True], np.int32).tolist()
        output = np.fromfile(saved[False], np.float32)
    return Behaviour(tokens, output.reshape(len(tokens), -1)[-1] if embeds else output)


def agreement(expected: np.ndarray, found: np.ndarray) -> float:
    """Give the ratio of signal to error in dB, from 0 to 200. NaN counts as 0."""
    length = min(len(expected), len(found))
    expected = expected[:length].astype(np.float64)
    with np.errstate(all="ignore"):
        decibels = 10 * np.log10(np.sum(expected**2) / np.sum((expected - found[:length]) ** 2))
    return float(np.clip(np.nan_to_num(decibels), 0, 200))
