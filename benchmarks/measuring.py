"""How a row is measured: our command and its peers in turn, each figure beside its target."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from benchmarks import gguf_header, jobs, table
from benchmarks.pairs import Pair
from benchmarks.table import Goal, Result
from benchmarks.timing import Cost, Job, alternate, run

# Wall time on one core over that on two.
TWO_CORE_SPEEDUP = 1.8
HEADER_TIMES_LESS = 20


@dataclass(frozen=True)
class Method:
    runs: int = 3
    with_slow_peers: bool = True
    with_one_core: bool = True


class Row(Protocol):
    @property
    def title(self) -> str: ...

    def measure(self, method: Method) -> Result: ...


@dataclass(frozen=True)
class Peer:
    """Ours must take `times_less` CPU time, or `at_most` so many times as much. With neither, it is only shown."""

    label: str
    job: Callable[[Pair], Job]
    times_less: float | None = None
    at_most: float | None = None
    is_slow: bool = False
    """It takes long enough to be run only once."""

    def goal(self, ours: Cost, theirs: Cost) -> Goal:
        shown = " / ".join(table.cells(theirs))
        if self.times_less:
            return table.less(self.label, shown, ours.cpu / theirs.cpu, self.times_less)
        return table.within(self.label, shown, ours.cpu / theirs.cpu, self.at_most)


@dataclass(frozen=True)
class PairRow:
    title: str
    write: Callable[[], Pair]
    peers: Sequence[Peer]
    limit_mib: int | None = None
    ours: Callable[[Pair], Job] = jobs.check
    repeats: int = 1
    on_one_core_too: bool = False

    def measure(self, method: Method) -> Result:
        pair = self.write()
        ours = self.ours(pair)
        quick_peers = [peer for peer in self.peers if not peer.is_slow]
        turns = [ours, *(peer.job(pair) for peer in quick_peers)]
        compares_cores = self.on_one_core_too and method.with_one_core and _cores() >= 2
        if compares_cores:
            turns.append(replace(ours, cores=1))
        if compares_cores and _cores() > 2:
            turns.append(replace(ours, cores=2))
        run(jobs.cat(pair))  # fills the page cache
        cost, *others = alternate(method.runs * self.repeats, *turns)

        goals = [peer.goal(cost, theirs) for peer, theirs in zip(quick_peers, others, strict=False)]
        if method.with_slow_peers:
            goals += [peer.goal(cost, run(peer.job(pair))) for peer in self.peers if peer.is_slow]
        if compares_cores:
            one_core, two_cores, *_ = [*others[len(quick_peers) :], cost]  # with two cores, ours ran on two
            goals.append(table.speedup(one_core, two_cores, TWO_CORE_SPEEDUP))
        if self.limit_mib:
            goals.append(table.memory(cost, self.limit_mib))
        return Result(table.cells(cost), goals)


def _cores() -> int:
    """Count the cores to which a process can be held. On macOS there are none."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


@dataclass(frozen=True)
class HeaderRow:
    """Timed inside this process, since start-up would swamp it."""

    tokens: int

    @property
    def title(self) -> str:
        return f"GGUF header, {self.tokens:,} tokens"

    def measure(self, method: Method) -> Result:
        with TemporaryDirectory() as scratch:
            ours, theirs = gguf_header.compare_header(Path(scratch), self.tokens, method.runs)
        goal = table.less("`GGUFReader`", table.two_digits(theirs), ours / theirs, HEADER_TIMES_LESS)
        return Result((table.two_digits(ours), "", ""), [goal])
