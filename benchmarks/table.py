"""Figures beside their targets, as the lines of a Markdown table."""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.timing import Cost

HEADER = (
    "| Pair | CPU s | Wall s | Peak MiB | Against | Its CPU s / wall s / MiB | Figure | Target | Result |\n"
    "|---|--:|--:|--:|---|--:|--:|---|---|"
)


@dataclass(frozen=True)
class Goal:
    against: str
    their_cost: str
    figure: str
    target: str = ""
    met: bool | None = None
    """None for a figure that has no target."""


@dataclass(frozen=True)
class Result:
    cost: tuple[str, str, str]
    goals: list[Goal]


def two_digits(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}"


def cells(cost: Cost) -> tuple[str, str, str]:
    return two_digits(cost.cpu), two_digits(cost.wall), two_digits(cost.peak_mib)


def _times(ratio: float) -> str:
    return f"{two_digits(ratio)} times as much" if ratio >= 1 else f"{two_digits(1 / ratio)} times less"


def less(against: str, their_cost: str, ratio: float, times: float) -> Goal:
    """`ratio` is our CPU time over theirs."""
    return Goal(against, their_cost, _times(ratio), f"at least {times:g} times less", met=ratio <= 1 / times)


def within(against: str, their_cost: str, ratio: float, times: float | None) -> Goal:
    """`ratio` is our CPU time over theirs."""
    if times is None:
        return Goal(against, their_cost, _times(ratio))
    return Goal(against, their_cost, _times(ratio), f"at most {times:g} times", met=ratio <= times)


def speedup(one_core: Cost, two_cores: Cost, times: float) -> Goal:
    ratio = one_core.wall / two_cores.wall
    figure = f"{two_digits(ratio)} times as fast on two"
    return Goal(
        "ours on one core", " / ".join(cells(one_core)), figure, f"at least {times:g} times", met=ratio >= times
    )


def memory(cost: Cost, limit_mib: int) -> Goal:
    figure = f"{two_digits(cost.peak_mib)} MiB"
    return Goal("memory", "", figure, f"at most {limit_mib} MiB", met=cost.peak_mib <= limit_mib)


def lines(title: str, result: Result) -> list[str]:
    """Write a line for each goal; the first also holds the pair and what it cost us."""
    rendered = []
    start = (title, *result.cost)
    for goal in result.goals or [Goal("", "", "")]:
        verdict = {True: "met", False: "**missed**", None: ""}[goal.met]
        rendered.append(f"| {' | '.join((*start, goal.against, goal.their_cost, goal.figure, goal.target, verdict))} |")
        start = ("",) * len(start)
    return rendered
