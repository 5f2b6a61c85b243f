"""Measures what each rounding costs the outputs, and ranks the nodes to leave in float."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.runtime.advice.roundings import Roundings
from validator.formats.onnx.runtime.advice.simulation import Simulation, Switch
from validator.formats.onnx.runtime.bench import Bench, Runs
from validator.formats.onnx.runtime.language import is_cache_output
from validator.runners.metrics import Difference, Differences, decibels

# Every trial runs all samples, and a ranking settles with a few.
MAX_SAMPLES = 16
MAX_NODES = 40
# A costly group of roundings is split into this many. Measuring all of n roundings then takes 4n/3 trials.
GROUP_PARTS = 4
# A group below this share of the whole cost is not split, and the list ends once this share is left, 20 dB down.
NEGLIGIBLE_COST = 0.01
# The share of the time for finding the costs. The rest is for measuring the prefixes of the list.
COST_TIME_SHARE = 2 / 3
# A power ratio. The real model and the simulation round alike, but not identically; beyond this, something is missing.
UNSIMULATED_RATIO = 2
# The cost of a trial with NaNs, above that of any finite one that matters.
NOT_FINITE_COST = 1e6


class Quality(NamedTuple):
    """That of the worst output."""

    sqnr_db: float
    cosine: float


class Prefix(NamedTuple):
    """What to expect once this node and all before it are left in float."""

    node: Node
    quality: Quality
    size_bytes: int


@dataclass(frozen=True)
class Advice:
    start: Quality
    """Of the quantized model, on the samples that were used."""
    prefixes: tuple[Prefix, ...]
    ran_out_of_time: bool


class _Group(NamedTuple):
    switches: Sequence[Switch]
    cost: float


class _Clock:
    def __init__(self, seconds: float, progress: Callable[[float], None]) -> None:
        self.ran_out = False
        self._start = time.monotonic()
        self._seconds = seconds
        self._progress = progress

    def is_past(self, share: float) -> bool:
        """Whether this share of the time is used up. It also reports the progress."""
        used = (time.monotonic() - self._start) / self._seconds if self._seconds > 0 else math.inf
        self._progress(min(used, 1))
        self.ran_out |= used > share
        return used > share


def advise(bench: Bench, runs: Runs, roundings: Roundings, seconds: float, progress: Callable[[float], None]) -> Advice:
    """Rank the nodes within about so many seconds; the first few trials are always made. Raises RunFailure."""
    clock = _Clock(seconds, progress)
    picked = slice(None, None, math.ceil(len(bench.samples) / MAX_SAMPLES))
    real = bench.differences(runs.source[picked], runs.quantized[picked])
    named = [rounding for rounding in roundings.all if all(node.name for node in rounding.owners)]
    if not named or not _scores(real):
        return Advice(_quality(real, {}), (), ran_out_of_time=False)
    simulation = Simulation(bench, named, bench.samples[picked], runs.source[picked])
    all_on = simulation.measure(simulation.switches)
    unsimulated = {
        name: difference.error - all_on[name].error
        for name, difference in real.items()
        if difference.error > UNSIMULATED_RATIO * all_on[name].error
    }
    costs = _costs(simulation, _Group(simulation.switches, _cost(all_on)), clock)

    prefixes = []
    excluded: set[Node] = set()
    measured = {frozenset(simulation.switches): all_on}
    for nodes in _ranked(costs):
        for node in nodes:
            excluded.add(node)
            on = frozenset(switch for switch in simulation.switches if not switch <= excluded)
            if on not in measured:
                measured[on] = simulation.measure(on)
            prefixes.append(Prefix(node, _quality(measured[on], unsimulated), roundings.size_without(excluded)))
        if clock.is_past(1):
            break
    return Advice(_quality(real, {}), _up_to_best(prefixes), clock.ran_out)


def _costs(simulation: Simulation, everything: _Group, clock: _Clock) -> dict[Switch, float]:
    """Measure the error that each rounding causes alone, by splitting the costliest group while time lasts.

    Turning one rounding off instead would show nothing where a second ruins the same values. The members of a group
    that is never split share its cost evenly.
    """
    groups = [everything]
    while splittable := [group for group in groups if len(group.switches) > 1]:
        costliest = max(splittable, key=lambda group: group.cost)
        if costliest.cost <= NEGLIGIBLE_COST * sum(group.cost for group in groups):
            break
        groups.remove(costliest)
        groups += (_Group(part, _cost(simulation.measure(set(part)))) for part in _split(costliest.switches))
        if clock.is_past(COST_TIME_SHARE):
            break
    costs = {switch: group.cost / len(group.switches) for group in groups for switch in group.switches}
    return {switch: costs[switch] for switch in everything.switches}


def _split(switches: Sequence[Switch]) -> Iterator[Sequence[Switch]]:
    length = math.ceil(len(switches) / GROUP_PARTS)
    for start in range(0, len(switches), length):
        yield switches[start : start + length]


def _ranked(costs: Mapping[Switch, float]) -> Iterator[list[Node]]:
    """Yield the nodes to exclude next: each time those that remove the most cost for each node, as costs add up."""
    left = dict(costs)
    floor = NEGLIGIBLE_COST * sum(costs.values())
    count = 0
    while count < MAX_NODES and sum(left.values()) > floor:
        by_node: dict[Node, list[Switch]] = {}
        for switch in left:
            for node in switch:
                by_node.setdefault(node, []).append(switch)
        gains = {switch: _cost_within(switch, left, by_node) / len(switch) for switch in left}
        best = max(gains, key=gains.__getitem__)
        count += len(best)
        yield sorted(best, key=lambda node: (-left.get(frozenset({node}), 0), node.name))
        left = _after_excluding(best, left)


def _cost_within(nodes: Switch, costs: Mapping[Switch, float], by_node: Mapping[Node, list[Switch]]) -> float:
    """Sum the costs of the roundings that go once these nodes are excluded."""
    return math.fsum(costs[switch] for switch in {each for node in nodes for each in by_node[node] if each <= nodes})


def _after_excluding(nodes: Switch, costs: Mapping[Switch, float]) -> dict[Switch, float]:
    """Key the costs that are left by the nodes that would still have to be excluded."""
    left: dict[Switch, float] = {}
    for switch, cost in costs.items():
        if remaining := switch - nodes:
            left[remaining] = left.get(remaining, 0) + cost
    return left


def _scores(differences: Differences) -> dict[str, Difference]:
    """Keep the outputs that measure quality. Labels flip in steps, and a cache is only a means to the logits."""
    floats = {name: each for name, each in differences.items() if each.signal > 0 and not each.is_labels}
    return {name: each for name, each in floats.items() if not is_cache_output(name)} or floats


def _cost(differences: Differences) -> float:
    if any(difference.not_finite for difference in differences.values()):
        return NOT_FINITE_COST
    return sum(difference.error / difference.signal for difference in _scores(differences).values())


def _quality(differences: Differences, unsimulated: Mapping[str, float]) -> Quality:
    """`unsimulated` is the error of each output that no exclusion is known to remove, taken as independent noise."""
    sqnrs = []
    cosines = []
    for name, difference in _scores(differences).items():
        noise = unsimulated.get(name, 0)
        sqnrs.append(decibels(difference.signal, difference.error + noise))
        cosines.append(difference.cosine / math.sqrt(1 + noise / difference.signal))
    return Quality(min(sqnrs, default=-math.inf), min(cosines, default=0))


def _up_to_best(prefixes: Sequence[Prefix]) -> tuple[Prefix, ...]:
    if not prefixes:
        return ()
    best = max(prefixes, key=lambda prefix: prefix.quality.sqnr_db)
    return tuple(prefixes[: prefixes.index(best) + 1])
