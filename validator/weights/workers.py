"""Spreads large tensors over threads, once the work proves slow enough to gain from that."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import TypeVar

import numpy as np

from validator.tensors.lazy import CHUNK, release_buffers

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds 10 to 20 MiB of buffers, and the more there are the longer they queue for the interpreter's lock.
MAX_THREADS = 8
# numpy and file reads release that lock, but passing it on costs about a nanosecond for each value of a chunk. Work
# that takes little more than that, as checking 8-bit codes from the page cache does, is no faster on two threads.
SLOW_SECONDS_PER_VALUE = 2e-9
# The pace is judged after this many values.
SAMPLE = 2**24
# Elements. With a buffer that is longer than a row, numpy copies the rows that it broadcasts.
NUMPY_BUFFER = 1024


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # a container or `taskset` may allow fewer than the machine has
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], sizes: Sequence[int], progress: Callable[[float], None]
) -> list[Result]:
    """Call `work` for each item, and give the results in order. `sizes` are the items' numbers of values."""
    threads = min(MAX_THREADS, usable_cores())
    total = max(1, sum(sizes))
    done = 0
    results: dict[int, Result] = {}

    def run(index: int) -> None:
        nonlocal done
        with np.errstate(all="ignore"):  # each thread has its own settings, and this restores both
            np.setbufsize(NUMPY_BUFFER)
            results[index] = work(items[index])
        release_buffers()
        done += sizes[index]
        progress(done / total)

    def threads_would_pay() -> bool:
        return threads > 1 and done >= SAMPLE and perf_counter() - start >= done * SLOW_SECONDS_PER_VALUE

    # The smallest set the pace, and threads take the largest first, so that they finish together.
    large = deque(sorted((index for index, size in enumerate(sizes) if size >= CHUNK), key=sizes.__getitem__))
    start = perf_counter()
    while large and not threads_would_pay():
        run(large.popleft())
    if large:
        _run_on_threads(run, large, threads)
    return [results[index] if index in results else work(item) for index, item in enumerate(items)]


def _run_on_threads(run: Callable[[int], None], pending: deque[int], threads: int) -> None:
    """Take the indices from the end. This thread is one of those that work, since it has its buffers already."""
    from concurrent.futures import ThreadPoolExecutor

    def next_index() -> int | None:
        with suppress(IndexError):
            return pending.pop()
        return None

    def work_through() -> None:
        try:
            for index in iter(next_index, None):
                run(index)
        finally:
            pending.clear()  # after an error or Ctrl-C, the other threads start nothing new

    with ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(work_through) for _ in range(threads - 1)]
        work_through()
        for other in others:
            other.result()
