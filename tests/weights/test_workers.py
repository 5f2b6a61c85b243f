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
    handed_over = []

    def run_on_threads(run, pending, threads):
        handed_over.extend(pending)
        real(run, pending, threads)

    real = workers._run_on_threads
    monkeypatch.setattr(workers, "_run_on_threads", run_on_threads)
    items = range(len(sizes))
    assert workers.in_parallel(str, items, sizes, progress=lambda done: None) == [str(item) for item in items]
    assert [item in handed_over for item in items] == on_threads


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(workers, "SAMPLE", 0)
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)


def test_each_core_gets_a_thread_and_the_caller_is_one(three_threads):
    all_at_work = threading.Barrier(3, timeout=30)

    def work(item):
        all_at_work.wait()
        return threading.get_ident()

    threads = workers.in_parallel(work, range(6), [CHUNK] * 6, progress=lambda done: None)
    assert len(set(threads)) == 3
    assert threading.get_ident() in threads


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_on_any_thread_reaches_the_caller(three_threads, in_caller):
    all_at_work = threading.Barrier(3, timeout=30)
    caller = threading.get_ident()

    def work(item):
        all_at_work.wait()
        if (threading.get_ident() == caller) == in_caller:
            raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        workers.in_parallel(work, range(3), [CHUNK] * 3, progress=lambda done: None)
