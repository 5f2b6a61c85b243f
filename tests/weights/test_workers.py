"""Which work goes to which thread. Barriers show that threads run at once, so nothing here is timed."""

import threading

import pytest

from validator.tensors.lazy import CHUNK
from validator.weights import workers

LARGE = 2**24
count_idle_cores = workers._idle_cores.__wrapped__


@pytest.fixture(autouse=True)
def idle_cores(monkeypatch):
    """Three cores, of which the caller has one."""
    idle = threading.Semaphore(2)
    monkeypatch.setattr(workers, "_idle_cores", lambda: idle)
    yield
    assert [idle.acquire(blocking=False) for _ in range(3)] == [True, True, False]


def threads_of(work, sizes):
    calls = []

    def run(item):
        work(item)
        calls.append((item, threading.get_ident()))

    workers.in_parallel(run, dict(enumerate(sizes)), progress=lambda done: None)
    items, threads = zip(*sorted(calls), strict=True)
    assert list(items) == list(range(len(sizes)))
    return set(threads)


@pytest.mark.parametrize("sizes", [[LARGE // 2, LARGE // 2 - 1], [CHUNK - 1] * 100])
def test_a_small_model_and_small_tensors_stay_on_the_calling_thread(sizes):
    assert threads_of(str, sizes) == {threading.get_ident()}


@pytest.mark.parametrize("sizes", [[LARGE] * 6, [LARGE - 2 * CHUNK, CHUNK, CHUNK]])
def test_each_core_gets_a_thread_and_the_caller_is_one(sizes):
    all_at_work = threading.Barrier(3, timeout=30)
    threads = threads_of(lambda item: all_at_work.wait(), sizes)
    assert len(threads) == 3
    assert threading.get_ident() in threads


@pytest.mark.parametrize("shares", [2, 3])
def test_the_shares_of_a_lone_tensor_go_to_every_core(shares):
    all_at_work = threading.Barrier(shares, timeout=30)
    arrivals = []
    threads_of(lambda item: arrivals.extend(workers.in_shares(lambda _: all_at_work.wait(), range(shares))), [LARGE])
    assert sorted(arrivals) == list(range(shares))


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_on_any_thread_reaches_the_caller(in_caller):
    all_at_work = threading.Barrier(3, timeout=30)
    caller = threading.get_ident()

    def work(item):
        all_at_work.wait()
        if (threading.get_ident() == caller) == in_caller:
            raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone"):
        threads_of(work, [LARGE] * 3)


@pytest.mark.parametrize(("cores", "helpers"), [(1, 0), (4, 3), (64, 7)])
def test_at_most_eight_threads_work(monkeypatch, cores, helpers):
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    idle = count_idle_cores()
    assert sum(idle.acquire(blocking=False) for _ in range(99)) == helpers


def test_a_stream_has_one_reader(monkeypatch):
    monkeypatch.setattr(workers, "STREAMED", {"model": None})
    assert workers.in_shares(lambda _: threading.active_count(), range(3)) == [threading.active_count()] * 3


def test_progress_is_the_share_of_the_values_that_is_done(monkeypatch):
    monkeypatch.setattr(workers, "_idle_cores", lambda: threading.Semaphore(0))
    done = []
    workers.in_parallel(str, {"a": LARGE, "b": 3 * LARGE}, done.append)
    assert done == [0.25, 1]
