"""Open a header with a large vocabulary, beside the gguf package's GGUFReader."""

from __future__ import annotations

import statistics
import time
from pathlib import Path

import gguf
import numpy as np

from benchmarks.gguf_writer import save
from validator.registry import open_model

TOKENS = 150_000


def write_vocabulary(path: Path, tokens: int) -> None:
    """As many merges as tokens, as a byte-pair tokenizer has."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{index:x}" for index in range(tokens)])
    writer.add_token_types([1] * tokens)
    writer.add_token_merges([f"to ken{index:x}" for index in range(tokens)])
    writer.add_tensor("output_norm.weight", np.ones(256, np.float32))
    save(writer)


def compare_header(folder: Path, tokens: int = TOKENS, runs: int = 3) -> tuple[float, float]:
    """The median CPU seconds of quantvet and of GGUFReader, in alternating runs."""
    path = Path(folder, "vocabulary.gguf")
    write_vocabulary(path, tokens)
    openers = (lambda: open_model(path).close(), lambda: gguf.GGUFReader(path))
    seconds: tuple[list[float], list[float]] = ([], [])
    for _ in range(runs):
        for opener, times in zip(openers, seconds, strict=True):
            start = time.process_time()
            opener()
            times.append(time.process_time() - start)
    return statistics.median(seconds[0]), statistics.median(seconds[1])
