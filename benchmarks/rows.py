"""What is measured, beside which peers, and what it is held to."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Literal

from benchmarks import gguf_header, jobs, llama, published
from benchmarks.gguf_writer import Recipe
from benchmarks.language_rows import language_rows
from benchmarks.measuring import HeaderRow, PairRow, Peer, Row
from benchmarks.onnx_pairs import deep, single, sized
from benchmarks.pairs import CACHE, Store
from benchmarks.streaming import StreamRow

GRAPH_MEMORY_MIB = 500
ONNX_MEMORY_MIB = 100
MEMORY_MIB = 150
# Four times the tensors cost four times as much if the work is linear, and sixteen if it is quadratic. The quarter on
# top is for noise, and for a model that no longer fits the processor's caches.
LINEAR = 5
# A run of a fifth of a second is the most exposed to noise, and the cheapest to repeat.
HOOK_REPEATS = 5

CAT = Peer("`cat`", jobs.cat)
QUARK = Peer("Quark's four commands", jobs.quark, is_slow=True)


def all_rows(scale: float = 1.0) -> dict[str, Row]:
    """List the rows by name, with every generated size multiplied by `scale`."""
    store = Store(CACHE / "pairs" / f"scale-{scale:g}")
    return {
        **_large_onnx_rows(store, scale),
        **_small_onnx_rows(store, scale),
        **_gguf_rows(store, scale),
        **_checkpoint_rows(store, scale),
        **language_rows(Store(CACHE / "pairs" / "language")),
        **_run_rows(Store(CACHE / "pairs" / "published")),
    }


def _size(size_mb: float) -> str:
    return f"{size_mb / 1000:g} GB" if size_mb >= 1000 else f"{size_mb:g} MB"


def _cat(times: float) -> Peer:
    return replace(CAT, at_most=times)


def _large_onnx_rows(store: Store, scale: float) -> dict[str, Row]:
    one, two, three = (gigabytes * 1000 * scale for gigabytes in (1, 2, 3))
    return {
        "inline": PairRow(
            f"{_size(one)} ONNX, inline, INT8",
            partial(store.onnx, "inline", sized(one, external=False)),
            [replace(QUARK, times_less=10)],
            MEMORY_MIB,
        ),
        "external": PairRow(
            f"{_size(three)} ONNX, INT8",
            partial(store.onnx, "external", sized(three)),
            [_cat(3), replace(QUARK, times_less=3)],
            ONNX_MEMORY_MIB,
        ),
        "nbits": PairRow(
            f"{_size(three)} ONNX, 4-bit",
            partial(store.onnx, "nbits", sized(three, "nbits4")),
            [_cat(4)],
            ONNX_MEMORY_MIB,
        ),
        "compensated": PairRow(
            f"{_size(one)} ONNX, 4-bit, error-compensated",
            partial(store.onnx, "compensated", sized(one, "compensated")),
            [_cat(6)],
            MEMORY_MIB,
            on_one_core_too=True,
        ),
        "float16": PairRow(
            f"{_size(three)} float16 ONNX, INT8",
            partial(store.onnx, "float16", sized(three, dtype="float16")),
            [_cat(4)],
            MEMORY_MIB,
        ),
        "single-int8": PairRow(
            f"One {_size(two)} tensor, INT8",
            partial(store.onnx, "single-int8", single(two, "int8")),
            [CAT],
            MEMORY_MIB,
            on_one_core_too=True,
        ),
        "single-nbits": PairRow(
            f"One {_size(two)} tensor, 4-bit",
            partial(store.onnx, "single-nbits", single(two, "nbits4")),
            [CAT],
            MEMORY_MIB,
            on_one_core_too=True,
        ),
    }


def _small_onnx_rows(store: Store, scale: float) -> dict[str, Row]:
    nodes = round(100_000 * scale)
    copies = max(2, round(200 * scale))
    small = sized(12, external=False)
    small_pair = partial(store.onnx, "hook", small)
    quarter = partial(store.onnx, "nodes-quarter", deep(nodes // 4))
    return {
        "nodes": PairRow(
            f"{nodes:,} nodes",
            partial(store.onnx, "nodes", deep(nodes)),
            [
                replace(QUARK, times_less=1.5),
                Peer(f"ours on {nodes // 4:,} nodes", lambda _: jobs.check(quarter()), at_most=LINEAR),
            ],
            GRAPH_MEMORY_MIB,
        ),
        "matcher": PairRow(
            f"{_size(180 * scale)} ONNX, INT8",
            partial(store.onnx, "matcher", sized(180 * scale, external=False)),
            [Peer("onnxruntime's weight matcher", jobs.matcher, times_less=20, is_slow=True)],
        ),
        "hook": PairRow(
            "12 MB ONNX, as a hook",
            small_pair,
            [Peer("`import numpy`", jobs.import_numpy, at_most=2)],
            ours=jobs.hook,
            repeats=HOOK_REPEATS,
        ),
        "many": PairRow(
            f"{copies} pairs, one 12 MB source",
            partial(store.many, small, copies),
            [Peer("ours on one pair", lambda _: jobs.check(small_pair()))],
            MEMORY_MIB,
        ),
    }


def _gguf_rows(store: Store, scale: float) -> dict[str, Row]:
    size_mb = 3000 * scale

    def row(preset: str, times_cat: float, *, with_imatrix: bool = False) -> PairRow:
        title = f"{_size(size_mb)} F16 GGUF to {preset}"
        if with_imatrix:
            title += ", made with an imatrix"
        write = partial(store.gguf, llama.sized(size_mb), preset, with_imatrix=with_imatrix)
        quantize = Peer("`llama-quantize`", partial(jobs.llama_quantize, preset), is_slow=True)
        return PairRow(title, write, [_cat(times_cat), quantize], MEMORY_MIB, on_one_core_too=True)

    def flawed(preset: str, flaw: Literal["wrong", "tuned"]) -> PairRow:
        write = partial(store.flawed_gguf, Recipe(llama.sized(size_mb), preset, flaw=flaw))
        return PairRow(f"{_size(size_mb)} F16 GGUF to {preset}, {flaw} throughout", write, [_cat(12)], MEMORY_MIB)

    return {
        "gguf-q8_0": row("Q8_0", 4),
        "gguf-q4_0": row("Q4_0", 4),
        "gguf-q4_k_m": row("Q4_K_M", 4),
        "gguf-imatrix": row("Q4_K_M", 4, with_imatrix=True),
        "gguf-iq4_xs": replace(row("IQ4_XS", 12, with_imatrix=True), peers=[_cat(12)], on_one_core_too=False),
        "gguf-iq3_s": replace(row("IQ3_S", 12, with_imatrix=True), peers=[_cat(12)], on_one_core_too=False),
        "gguf-tuned": flawed("Q4_0", "tuned"),
        "gguf-wrong": replace(flawed("Q4_K_M", "wrong"), ours=jobs.check_wrong),
        "gguf-header": HeaderRow(round(gguf_header.TOKENS * scale)),
    }


def _checkpoint_rows(store: Store, scale: float) -> dict[str, Row]:
    size_mb = 3000 * scale
    model = llama.sized(size_mb)
    title = f"{_size(size_mb)} BF16 checkpoint to"
    tensors = round(100_000 * scale)
    quarter = partial(store.checkpoint, llama.with_tensors(tensors // 4), "FP8")
    large = partial(PairRow, limit_mib=MEMORY_MIB, on_one_core_too=True)
    return {
        "checkpoint-q4_k_m": large(f"{title} Q4_K_M", partial(store.checkpoint_to_gguf, model, "Q4_K_M"), [_cat(4)]),
        "checkpoint-w4a16": large(f"{title} packed W4A16", partial(store.checkpoint, model, "W4A16"), [_cat(4)]),
        "checkpoint-fp8": large(f"{title} FP8", partial(store.checkpoint, model, "FP8"), [_cat(4)]),
        "checkpoint-gptq": large(
            f"{_size(size_mb / 3)} BF16 checkpoint to GPTQ, error-compensated",
            partial(store.checkpoint, llama.sized(size_mb / 3), "GPTQ"),
            [_cat(6)],
        ),
        "stream": StreamRow(f"{title} Q4_K_M, streamed", partial(store.checkpoint_to_gguf, model, "Q4_K_M")),
        "checkpoint-tensors": PairRow(
            f"A checkpoint of {tensors:,} small tensors, to FP8",
            partial(store.checkpoint, llama.with_tensors(tensors), "FP8"),
            [Peer(f"ours on {tensors // 4:,} tensors", lambda _: jobs.check(quarter()), at_most=LINEAR)],
            GRAPH_MEMORY_MIB,
        ),
    }


def _run_rows(store: Store) -> dict[str, Row]:
    once = [Peer("loading and running both once", jobs.run_both, at_most=3)]
    minilm = partial(store.published, "minilm", published.MINILM)
    piper = partial(store.published, "piper", published.PIPER)
    return {
        "run-minilm": PairRow("`--run` on MiniLM, INT8", minilm, once, ours=jobs.check_outputs),
        "run-piper": PairRow("`--run` on a Piper voice, INT8", piper, once, ours=jobs.check_outputs),
    }
