"""Spreads tensors over the cores, and the parts of a tensor over those that are left with nothing to do."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import filterfalse
from typing import TypeVar

import numpy as np

from validator.system.cores import usable_cores
from validator.system.files import STREAMED
from validator.tensors.lazy import CHUNK, release_buffers

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds 10 to 20 MiB of buffers, and the more there are the longer they queue for the interpreter's lock.
MAX_THREADS = 8
# Values. They take a few milliseconds, and less is not worth a thread's buffers.
WORTH_A_THREAD = 2**24
# Elements. With a buffer that is longer than a row, numpy copies the rows that it broadcasts.
NUMPY_BUFFER = 1024


@cache
def _idle_cores() -> threading.Semaphore:
    return threading.Semaphore(min(MAX_THREADS, usable_cores()) - 1)


def in_parallel(work: Callable[[Item], object], sizes: Mapping[Item, int], progress: Callable[[float], None]) -> None:
    """Call `work` for each item. `sizes` has the items, each with its number of values."""
    total = max(1, sum(sizes.values()))
    done = 0

    def run(item: Item) -> None:
        nonlocal done
        work(item)
        release_buffers()
        done += sizes[item]
        progress(done / total)

    # Small tensors are all Python, which runs on one thread at a time.
    is_large = {item: size >= CHUNK and total >= WORTH_A_THREAD for item, size in sizes.items()}
    in_shares(run, list(filter(is_large.get, sizes)))
    for item in filterfalse(is_large.get, sizes):
        work(item)


def in_shares(work: Callable[[Item], Result], shares: Sequence[Item]) -> list[Result]:
    """Call `work` for each share, and give the results in order. Any core that is or becomes idle joins in."""
    if len(shares) < 2 or STREAMED:  # a stream has room to fetch ahead of one reader
        return [work(share) for share in shares]
    pending = deque(enumerate(shares))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    helpers: list[threading.Thread] = []
    idle = _idle_cores()

    def next_share() -> tuple[int, Item] | None:
        with suppress(IndexError):
            return pending.popleft()
        return None

    def work_through(recruit: Callable[[], None]) -> None:
        try:
            with np.errstate(all="ignore"):  # each thread has its own settings, and this restores both
                np.setbufsize(NUMPY_BUFFER)
                for index, share in iter(next_share, None):
                    recruit()
                    results[index] = work(share)
        finally:
            pending.clear()  # after an error or Ctrl-C, the other threads start nothing new

    def help_out() -> None:
        try:
            work_through(recruit=lambda: None)
        except BaseException as error:  # the caller raises it
            errors.append(error)
        finally:
            idle.release()

    def recruit() -> None:
        for _ in range(len(pending)):
            if not idle.acquire(blocking=False):
                return
            helpers.append(threading.Thread(target=help_out))
            helpers[-1].start()

    try:
        work_through(recruit)
    finally:
        _wait_for(helpers, idle)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(shares))]


def _wait_for(helpers: list[threading.Thread], idle: threading.Semaphore) -> None:
    """Lend this thread's core to the others until they are done."""
    if not helpers:
        return
    idle.release()
    try:
        for helper in helpers:
            helper.join()
    finally:
        idle.acquire()
