"""What is measured, beside which peers, and what it is held to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gguf_header, jobs, pairs, table
from benchmarks.onnx_pairs import deep, single, sized
from benchmarks.pairs import Pair
from benchmarks.table import Result
from benchmarks.timing import Job, alternate, run

SMALL = 50  # what --small divides sizes by
MEMORY_MIB = 150
# Four times the nodes cost four times as much if the work is linear, and sixteen if it is quadratic. The quarter on
# top is for noise, and for a graph that no longer fits the processor's caches.
LINEAR = 5
# A run of a fifth of a second is the most exposed to noise, and the cheapest to repeat.
HOOK_REPEATS = 5


@dataclass(frozen=True)
class Peer:
    """Ours must take `less` times less CPU time, or at most `most` times as much. With neither, it is only shown."""

    label: str
    job: Callable[[Pair], Job]
    less: float | None = None
    most: float | None = None


@dataclass(frozen=True)
class Row:
    title: str
    measure: Callable[[int], Result]
    """Takes the number of runs."""


def _beside(
    write: Callable[[], Pair],
    peers: tuple[Peer, ...],
    runs: int,
    limit_mib: int | None,
    ours: Callable[[Pair], Job],
) -> Result:
    pair = write()
    turns = [ours(pair), *(peer.job(pair) for peer in peers)]
    run(jobs.cat(pair))  # fills the page cache
    cost, *their_costs = alternate(runs, *turns)
    goals = []
    for peer, theirs in zip(peers, their_costs, strict=True):
        shown = " / ".join(table.cells(theirs))
        if peer.less:
            goals.append(table.less(peer.label, shown, theirs.cpu / cost.cpu, peer.less))
        else:
            goals.append(table.within(peer.label, shown, cost.cpu / theirs.cpu, peer.most))
    if limit_mib:
        goals.append(table.memory(cost, limit_mib))
    return Result(table.cells(cost), goals)


def _row(
    title: str,
    write: Callable[[], Pair],
    *peers: Peer,
    limit_mib: int | None = MEMORY_MIB,
    ours: Callable[[Pair], Job] = jobs.check,
    repeats: int = 1,
) -> Row:
    return Row(title, lambda runs: _beside(write, peers, runs * repeats, limit_mib, ours))


def _header(tokens: int, runs: int) -> Result:
    """Timed inside this process, since start-up would swamp it."""
    with TemporaryDirectory() as scratch:
        ours, theirs = gguf_header.compare_header(Path(scratch), tokens, runs)
    return Result((f"{ours:.3f}", "", ""), [table.less("`GGUFReader`", f"{theirs:.2f}", theirs / ours, 20)])


def all_rows(small: bool) -> dict[str, Row]:
    shrink, folder = (SMALL, pairs.CACHE / "pairs" / "small") if small else (1, pairs.CACHE / "pairs")
    mb_180, gb_1, gb_2, gb_3 = (size_mb // shrink for size_mb in (180, 1000, 2000, 3000))
    nodes, copies, tokens = (count // shrink for count in (100_000, 200, gguf_header.TOKENS))
    mb_12 = sized(12, external=False)
    designs = {
        "inline": sized(gb_1, external=False),
        "external": sized(gb_3),
        "nbits": sized(gb_3, "nbits4"),
        "nodes": deep(nodes),
        "nodes-quarter": deep(nodes // 4),
        "matcher": sized(mb_180, external=False),
        "hook": mb_12,
        "float16": sized(gb_3, dtype="float16"),
        "single-int8": single(gb_2, "int8"),
        "single-nbits": single(gb_2, "nbits4"),
        "compensated": sized(gb_1, "compensated"),
    }
    onnx = {name: partial(pairs.onnx, folder / name, design) for name, design in designs.items()}
    quark, cat = partial(Peer, "Quark's four commands", jobs.quark), partial(Peer, "`cat`", jobs.cat)
    quarter = Peer(f"ours on {nodes // 4:,} nodes", lambda _: jobs.check(onnx["nodes-quarter"]()), most=LINEAR)
    matcher = Peer("onnxruntime's weight matcher", jobs.matcher, less=20)
    numpy = Peer("`import numpy`", jobs.import_numpy, most=3)
    alone = Peer("ours on one pair", lambda _: jobs.check(onnx["hook"]()))
    many = partial(pairs.many, folder / "many", mb_12, copies)
    return {
        "inline": _row(f"{_size(gb_1)}, inline, INT8", onnx["inline"], quark(less=10)),
        "external": _row(f"{_size(gb_3)}, external, INT8", onnx["external"], quark(less=3), cat(most=6)),
        "nbits": _row(f"{_size(gb_3)}, external, 4-bit MatMulNBits", onnx["nbits"], cat(most=8)),
        "nodes": _row(f"{nodes:,} nodes", onnx["nodes"], quark(less=1), quarter, limit_mib=600),
        "matcher": _row(f"{_size(mb_180)}, INT8", onnx["matcher"], matcher, limit_mib=None),
        "hook": _row("12 MB, as a hook", onnx["hook"], numpy, limit_mib=None, ours=jobs.hook, repeats=HOOK_REPEATS),
        "float16": _row(f"{_size(gb_3)} of float16, INT8", onnx["float16"], cat()),
        "single-int8": _row(f"One {_size(gb_2)} tensor, INT8", onnx["single-int8"], cat()),
        "single-nbits": _row(f"One {_size(gb_2)} tensor, 4-bit MatMulNBits", onnx["single-nbits"], cat()),
        "compensated": _row(f"{_size(gb_1)}, 4-bit, error-compensated", onnx["compensated"], cat()),
        "many": _row(f"{copies} pairs, one 12 MB source", many, alone),
        "gguf": _row(f"{_size(gb_3)} GGUF, F16 to Q4_0", partial(pairs.gguf, folder / "gguf", gb_3), cat()),
        "gguf-header": Row(f"GGUF header, {tokens:,} tokens", partial(_header, tokens)),
    }


def _size(size_mb: int) -> str:
    return f"{size_mb / 1000:g} GB" if size_mb >= 1000 else f"{size_mb} MB"
