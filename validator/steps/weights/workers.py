"""Spreads large tensors over threads. numpy and file reads release the interpreter's lock."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from validator.tensors.lazy import CHUNK

Item = TypeVar("Item")
Result = TypeVar("Result")

# More would add to peak memory and only queue for the lock.
MAX_THREADS = 2
# Below this many values in all, starting threads takes longer than they save.
WORTHWHILE = 2**24


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], sizes: Sequence[int], progress: Callable[[float], None]
) -> list[Result]:
    """`work` for each item, in order. `sizes` are their numbers of values."""
    large = [index for index, size in enumerate(sizes) if size >= CHUNK]
    threads = min(MAX_THREADS, os.cpu_count() or 1, len(large))
    total, done = max(1, sum(sizes)), 0
    results: dict[int, Result] = {}

    def run(index: int) -> None:
        nonlocal done
        with np.errstate(all="ignore"):  # each thread has its own settings, and this restores both
            np.setbufsize(1024)  # with a buffer longer than a row, numpy copies the rows that it broadcasts
            results[index] = work(items[index])
        done += sizes[index]
        progress(done / total)

    if large:
        # Once glibc has seen a block this large freed, it keeps smaller ones for reuse instead of unmapping each.
        np.empty(16 * 2**20, np.uint8)
    if threads > 1 and total >= WORTHWHILE:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(threads)
        try:
            list(pool.map(run, sorted(large, key=lambda index: -sizes[index])))
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        for index in large:
            run(index)
    return [results[index] if index in results else work(item) for index, item in enumerate(items)]
