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


def cells(cost: Cost) -> tuple[str, str, str]:
    return f"{cost.cpu:.2f}", f"{cost.wall:.2f}", f"{cost.peak_mib:.0f}"


def less(against: str, their_cost: str, ratio: float, times: float) -> Goal:
    """`ratio` is their CPU time over ours."""
    target = "no more" if times == 1 else f"at least {times:g} times less"
    figure = f"{ratio:.2f} times less" if ratio >= 1 else f"{1 / ratio:.2f} times as much"
    return Goal(against, their_cost, figure, target, ratio >= times)


def within(against: str, their_cost: str, ratio: float, times: float | None) -> Goal:
    """`ratio` is our CPU time over theirs."""
    figure = f"{ratio:.2f} times as much"
    if times is None:
        return Goal(against, their_cost, figure)
    return Goal(against, their_cost, figure, f"at most {times:g} times", ratio <= times)


def memory(cost: Cost, limit_mib: int) -> Goal:
    return Goal("memory", "", f"{cost.peak_mib:.0f} MiB", f"at most {limit_mib} MiB", cost.peak_mib <= limit_mib)


def lines(title: str, result: Result) -> list[str]:
    """A line for each goal; the first also holds the pair and what it cost us."""
    rendered, start = [], (title, *result.cost)
    for goal in result.goals:
        verdict = {True: "met", False: "**missed**", None: ""}[goal.met]
        rendered.append(f"| {' | '.join((*start, goal.against, goal.their_cost, goal.figure, goal.target, verdict))} |")
        start = ("",) * len(start)
    return rendered
