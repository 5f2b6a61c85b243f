"""When work goes to threads. The clock is a stand-in, so nothing here is timed."""

import itertools
import threading

import pytest

from validator.tensors.lazy import CHUNK
from validator.weights import workers

PACE = 2e-9 * 2**24


@pytest.mark.parametrize(
    ("cores", "sizes", "seconds", "on_threads"),
    [
        (2, [2**25, 2**24], PACE, [True, False]),
        (3, [2**25, 2**24 + 1], 2 * PACE, [True, False]),
        (2, [2**25, 2**24], 0.99 * PACE, [False, False]),
        (2, [2**25, 2**24 - 1], 2 * PACE, [False, False]),
        (1, [2**25, 2**24], 2 * PACE, [False, False]),
        (2, [2**25, 2**24 - CHUNK, CHUNK], PACE, [True, False, False]),
        (2, [2**25, 2**24 - 1, CHUNK - 1], 2 * PACE, [False, False, False]),
    ],
)
def test_threads_take_over_once_enough_large_tensors_proved_slow(monkeypatch, cores, sizes, seconds, on_threads):
    clock = itertools.chain([0], itertools.repeat(seconds))
    monkeypatch.setattr(workers, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    caller = threading.get_ident()

    def work(item):
        return item, threading.get_ident() != caller

    results = workers.in_parallel(work, range(len(sizes)), sizes, progress=lambda done: None)
    assert results == list(enumerate(on_threads))
