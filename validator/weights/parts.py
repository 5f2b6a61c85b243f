"""Deals a model's tensors out to the jobs of a split run."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable


def is_first(part: tuple[int, int] | None) -> bool:
    """Whether this job reports what concerns no single tensor. An unsplit run does."""
    return part is None or part[0] == 1


def names_in_part(sizes: Iterable[tuple[str, int]], part: tuple[int, int]) -> set[str]:
    """Choose the names that job I of N judges. Each tensor, largest first, goes to the job with the least work."""
    index, count = part
    totals: Counter[str] = Counter()
    for name, size in sizes:
        totals[name] += size + 1  # an empty tensor is work too
    loads = [(0, job) for job in range(1, min(count, len(totals)) + 1)]
    chosen = set()
    for name, size in totals.most_common():
        load, job = loads[0]
        heapq.heapreplace(loads, (load + size, job))
        if job == index:
            chosen.add(name)
    return chosen
