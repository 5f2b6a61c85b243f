"""`--run` on language models: memory on a model with the shapes of an 8B one, and time beside llama-perplexity."""

from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import jobs
from benchmarks.gguf_writer import llama_cpp_file
from benchmarks.llama import Llama
from benchmarks.measuring import PairRow, Peer, Row
from benchmarks.pairs import Pair, Store
from benchmarks.timing import Job

# The peak is that of the larger process. With half of 1.5 GiB for each, this and transformers' stay under it together.
MEMORY_MIB = 768
PRESETS = ("Q8_0", "Q5_0", "Q4_K_M", "Q4_1", "Q4_0")
SMALL = Llama(hidden=1024, feed_forward=3584, vocabulary=49_152, layers=6)
# llama-perplexity wants two passages at least.
PASSAGE, PASSAGES = 512, 2


def language_rows(store: Store) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for layers in (1, 4):
        write = partial(store.checkpoint, Llama(4096, 14_336, 128_256, layers), "W4A16")
        title = f"`--run` on {layers} of an 8B model's layers, W4A16, 256 tokens"
        rows[f"run-8b-{layers}"] = PairRow(title, write, [], MEMORY_MIB, ours=partial(_check, 256, 1))
    rows["run-gguf"] = PairRow(
        f"`--run` on five GGUF files against F16, {PASSAGE * PASSAGES:,} tokens",
        partial(_variants, store),
        [Peer("`llama-perplexity`", _llama_perplexity, at_most=1.5)],
        ours=partial(_check, PASSAGE, PASSAGES),
    )
    return rows


def _variants(store: Store) -> Pair:
    own = Store(store.folder / "variants")
    pairs = [own.gguf(SMALL, preset) for preset in PRESETS]
    folder = own.folder / "all"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for preset, pair in zip(PRESETS, pairs, strict=True):
        (folder / f"{preset}.gguf").hardlink_to(own.folder / pair.quantized)
    return Pair(own.folder, pairs[0].source, folder.name, count=len(PRESETS))


def _write_text(folder: Path, tokens: int) -> str:
    """The generated vocabulary has a token for `a`, `b` and `ab`, so each of these words is one token."""
    words = np.random.default_rng(0).choice(["a", "ab"], tokens + tokens // 8)
    (folder / "text.txt").write_text("".join(words))
    return "text.txt"


def _check(length: int, passages: int, pair: Pair) -> Job:
    (pair.folder / "run.toml").write_text(f"run.dims = {{ sequence = {length}, batch = {passages} }}")
    options = ["--config", "run.toml"]
    if pair.source.endswith(".gguf"):
        options += ["--llama-cpp", str(llama_cpp_file("bin"))]
    return jobs.check_outputs(pair, _write_text(pair.folder, length * passages), options)


def _llama_perplexity(pair: Pair) -> Job:
    program = str(llama_cpp_file("bin/llama-perplexity"))
    common = [program, "-c", str(PASSAGE), "--chunks", str(PASSAGES), "--kl-divergence-base", "base.kld"]
    models = [f"{pair.quantized}/{preset}.gguf" for preset in PRESETS]
    base = [*common, "-m", pair.source, "-f", _write_text(pair.folder, PASSAGE * PASSAGES)]
    return Job(pair.folder, [base, *([*common, "-m", model, "--kl-divergence"] for model in models)])
