"""Spreads large tensors over threads, once the work proves slow enough to gain from that."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypeVar

import numpy as np

from validator.tensors.lazy import CHUNK, release_buffers

Item = TypeVar("Item")
Result = TypeVar("Result")

# More would add to peak memory and only queue for the interpreter's lock.
MAX_THREADS = 2
# numpy and file reads release that lock, but passing it on costs about a nanosecond for each value of a chunk. Work
# that takes little more than that, as checking plain rounding from the page cache does, is no faster on two threads.
SLOW_SECONDS_PER_VALUE = 3e-9
# The pace is judged after this many values.
SAMPLE = 2**25


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], sizes: Sequence[int], progress: Callable[[float], None]
) -> list[Result]:
    """Call `work` for each item, and give the results in order. `sizes` are the items' numbers of values."""
    pending = [index for index, size in reversed(list(enumerate(sizes))) if size >= CHUNK]
    threads = min(MAX_THREADS, os.cpu_count() or 1)
    total = max(1, sum(sizes))
    done = 0
    results: dict[int, Result] = {}

    def run(index: int) -> None:
        nonlocal done
        with np.errstate(all="ignore"):  # each thread has its own settings, and this restores both
            np.setbufsize(1024)  # with a buffer longer than a row, numpy copies the rows that it broadcasts
            results[index] = work(items[index])
        release_buffers()
        done += sizes[index]
        progress(done / total)

    start = perf_counter()
    while pending and (threads < 2 or done < SAMPLE or perf_counter() - start < done * SLOW_SECONDS_PER_VALUE):
        run(pending.pop())
    if pending:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(threads)
        try:
            list(pool.map(run, sorted(pending, key=lambda index: -sizes[index])))
        finally:
            pool.shutdown(cancel_futures=True)
    return [results[index] if index in results else work(item) for index, item in enumerate(items)]
