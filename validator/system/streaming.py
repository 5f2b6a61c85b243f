"""Reading files that lie on a server, by range: several large requests in flight, and a bounded cache in memory."""

from __future__ import annotations

import threading
from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from validator.system.errors import StreamError

MIB = 2**20
# Bytes in one request. At 100 MB/s a connection it outlasts a round trip of 50 ms.
PIECE = 8 * MIB
# Bytes asked for before they are read. With that round trip it allows 1 GB/s.
AHEAD = 48 * MIB
# Bytes kept. What is not ahead of the reader is behind it, for a second look at the same tensor.
KEPT = 120 * MIB
# Bytes of small tensors that stay for the whole run, beside those.
PINNED = 32 * MIB
MAX_PIECES_KEPT = 4096
MAX_REQUESTS = 16
# The least that is fetched for a read that nobody announced, such as one in a header.
LEAST = 2**15
# Ranges this close are fetched as one. Alignment and the framing of an ONNX tensor are far shorter.
NEAR = 2**12
# Reads far from the window are a look at the middle of a tensor. More than this many show that the reader has moved.
MAX_PROBES = 4

Fetch = Callable[[int, memoryview], None]
"""Fills a buffer with a file's bytes from an offset on."""


@dataclass(eq=False)
class _Piece:
    start: int
    data: bytearray
    arrived: Future[None]

    @property
    def stop(self) -> int:
        return self.start + len(self.data)


_START = attrgetter("start")


@dataclass(eq=False)
class RemoteFile:
    size: int
    fetch: Fetch
    streams: Streams
    pieces: list[_Piece] = field(default_factory=list)
    """In order, and without overlap."""
    run: range = range(0)
    """What the latest reads in a row have covered."""

    def read_into(self, offset: int, out: memoryview) -> None:
        for start in range(0, len(out), PIECE):
            self.streams.read_into(self, offset + start, out[start : start + PIECE])

    def pieces_in(self, start: int, stop: int) -> list[_Piece]:
        first = max(0, bisect_right(self.pieces, start, key=_START) - 1)
        last = bisect_right(self.pieces, stop - 1, key=_START)
        return [piece for piece in self.pieces[first:last] if piece.stop > start]

    def gaps_in(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        for piece in self.pieces_in(start, stop):
            if start < piece.start:
                yield start, piece.start
            start = piece.stop
        if start < stop:
            yield start, stop


class Span(NamedTuple):
    file: RemoteFile
    start: int
    stop: int


class _Schedule:
    """The requests that a series of reads will need, in order."""

    def __init__(self, groups: Iterable[Iterable[Span]]) -> None:
        self._requests = [request for batch in _batches(groups) for request in _interleaved(batch)]
        self._read = [0] * len(self._requests)
        self._by_file: dict[RemoteFile, list[tuple[int, int]]] = {}
        for index, request in enumerate(self._requests):
            self._by_file.setdefault(request.file, []).append((request.start, index))
        for starts in self._by_file.values():
            starts.sort()

    def index_at(self, file: RemoteFile, offset: int) -> int | None:
        starts = self._by_file.get(file, [])
        position = bisect_right(starts, (offset, len(self._requests)))
        if position and offset < self._requests[starts[position - 1][1]].stop:
            return starts[position - 1][1]
        return None

    def note_read(self, index: int, length: int) -> bool:
        """Count a read. Tell whether the reader is at this request, and not just looking at a few of its rows."""
        self._read[index] += length
        request = self._requests[index]
        return self._read[index] >= (request.stop - request.start) // 8

    def window(self, index: int) -> Iterator[Span]:
        total = 0
        for request in self._requests[index : index + 4 * MAX_REQUESTS]:
            yield request
            total += request.stop - request.start
            if total >= AHEAD:
                return


def _batches(groups: Iterable[Iterable[Span]]) -> Iterator[list[Span]]:
    """Gather groups until they fill a few requests. A span that comes again, as a tied weight does, is left out."""
    seen: set[Span] = set()
    batch: list[Span] = []
    total = 0
    for group in groups:
        for span in group:
            if span not in seen:
                seen.add(span)
                batch.append(span)
                total += span.stop - span.start
        if total >= 2 * PIECE:
            yield batch
            batch, total = [], 0
    yield batch


def _interleaved(batch: list[Span]) -> list[Span]:
    """Join neighbours and cut them into requests. Tensors are read side by side, so each advances at its own pace."""
    joined: list[Span] = []
    for span in sorted(batch, key=lambda span: (id(span.file), span.start)):
        if joined and joined[-1].file is span.file and span.start <= joined[-1].stop + NEAR:
            joined[-1] = joined[-1]._replace(stop=max(span.stop, joined[-1].stop))
        else:
            joined.append(span)
    by_share = [
        ((at - start) / (stop - start), Span(file, at, min(at + PIECE, stop)))
        for file, start, stop in joined
        for at in range(start, stop, PIECE)
    ]
    return [request for _, request in sorted(by_share, key=lambda item: item[0])]


class Streams:
    """The requests and the cache that the remote files of one run share."""

    def __init__(self) -> None:
        self.failure: StreamError | None = None
        self._pool = ThreadPoolExecutor(MAX_REQUESTS)
        self._lock = threading.Lock()
        self._by_age: OrderedDict[_Piece, RemoteFile] = OrderedDict()
        self._kept = 0
        self._pinned: list[tuple[_Piece, RemoteFile]] = []
        self._schedule = _Schedule(())
        self._window = range(0)
        """The scheduled requests that were made last."""
        self._misses = 0

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        while self._by_age:
            self._drop_oldest()

    def keep(self, spans: Iterable[Span]) -> None:
        """Fetch these now, the smallest first, and hold them until a later model needs the room."""
        room = PINNED // 2  # for each side of a pair
        wanted = []
        for span in sorted(spans, key=lambda span: span.stop - span.start):
            room -= span.stop - span.start + NEAR
            if room >= 0:
                wanted.append(span)
        with self._lock:
            for span in _interleaved(wanted):
                for piece in self._request(*span):
                    self._pinned.append((piece, self._by_age.pop(piece)))
                    self._kept -= len(piece.data)
            excess = sum(len(piece.data) for piece, _ in self._pinned) - PINNED
            while excess > 0:
                piece, file = self._pinned.pop(0)
                file.pieces.remove(piece)
                excess -= len(piece.data)

    @contextmanager
    def expecting(self, groups: Iterable[Iterable[Span]]) -> Iterator[None]:
        """Fetch ahead of a reader who takes these groups in order, and the spans of a group together."""
        outer = self._schedule
        self._schedule = _Schedule(groups)
        with self._lock:
            self._move_window(0)
        try:
            yield
        finally:
            self._schedule, self._window = outer, range(0)

    def read_into(self, file: RemoteFile, offset: int, out: memoryview) -> None:
        if self.failure:
            raise self.failure
        stop = offset + len(out)
        with self._lock:
            self._look_ahead(file, offset, stop)
            self._request(file, offset, stop)
            pieces = self._touch(file, offset, stop)
            while self._kept > KEPT or len(self._by_age) > MAX_PIECES_KEPT:
                self._drop_oldest()
        for piece in pieces:
            try:
                piece.arrived.result()
            except StreamError as error:
                self.failure = error
                raise
            low, high = max(offset, piece.start), min(stop, piece.stop)
            out[low - offset : high - offset] = memoryview(piece.data)[low - piece.start : high - piece.start]

    def _move_window(self, index: int) -> None:
        requests = list(self._schedule.window(index))
        self._window = range(index, index + len(requests))
        self._misses = 0
        for request in requests:
            self._request(*request)
            self._touch(*request)

    def _look_ahead(self, file: RemoteFile, offset: int, stop: int) -> None:
        index = self._schedule.index_at(file, offset)
        if index is not None:
            self._misses += any(file.gaps_in(offset, stop))
            has_arrived = self._schedule.note_read(index, stop - offset)
            if (has_arrived and index in self._window[1:]) or self._misses > MAX_PROBES:
                self._move_window(index)
            return
        # A reader who has come this far in a row will likely go as far again.
        goes_on = file.run.start <= offset <= file.run.stop + NEAR
        file.run = range(file.run.start, max(stop, file.run.stop)) if goes_on else range(offset, stop)
        ahead = min(AHEAD, offset - file.run.start)
        if any(file.gaps_in(offset, min(file.size, stop + ahead // 2))):
            self._request(file, offset, min(file.size, max(stop + ahead, offset + LEAST)))

    def _request(self, file: RemoteFile, start: int, stop: int) -> list[_Piece]:
        """Ask for what is not yet asked for of a range."""
        new = []
        for low, high in list(file.gaps_in(start, stop)):
            for at in range(low, high, PIECE):
                data = bytearray(min(PIECE, high - at))
                piece = _Piece(at, data, self._pool.submit(file.fetch, at, memoryview(data)))
                insort(file.pieces, piece, key=_START)
                self._by_age[piece] = file
                self._kept += len(data)
                new.append(piece)
        return new

    def _touch(self, file: RemoteFile, start: int, stop: int) -> list[_Piece]:
        pieces = file.pieces_in(start, stop)
        for piece in pieces:
            if piece in self._by_age:
                self._by_age.move_to_end(piece)
        return pieces

    def _drop_oldest(self) -> None:
        piece, file = self._by_age.popitem(last=False)
        file.pieces.remove(piece)
        self._kept -= len(piece.data)
