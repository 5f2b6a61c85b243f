"""The header of one GGUF file. Values stay on disk until they are asked for.

The layout is that of https://github.com/ggml-org/ggml/blob/master/docs/gguf.md.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile

MAGIC = b"GGUF"
VERSIONS = (2, 3)
# The format reached version 3 in 2023. The next few numbers may yet be given out; any other is damage.
FUTURE_VERSIONS = (4, 5)
DEFAULT_ALIGNMENT = 32
WINDOW = 2**16

# For all shards together. The largest models have 100 keys, 2,000 tensors, and a million strings in their vocabulary.
LIMITS = {
    "the number of metadata keys": 50_000,
    "the number of tensors": 100_000,
    "the number of strings": 20_000_000,
    "the number of numbers": 100_000_000,
    "the number of arrays": 100_000,
    "the length of all names": 16 * 2**20,
}

UINT32, STRING, ARRAY = 4, 8, 9
KINDS = (
    *("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "FLOAT32"),
    *("BOOL", "STRING", "ARRAY", "UINT64", "INT64", "FLOAT64"),
)
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_INTEGERS = frozenset((0, 1, 2, 3, 4, 5, 10, 11))


class Budget:
    """Counts what the headers of one model declare."""

    def __init__(self) -> None:
        self._spent = dict.fromkeys(LIMITS, 0)

    def spend(self, what: str, count: int) -> None:
        limits.enforce(what, self._spent[what] + count, LIMITS[what])
        self._spent[what] += count


class Cursor:
    """Reads a file from front to back through a small window. Every length is checked against the file first."""

    def __init__(
        self, file: DataFile, budget: Budget, position: int = 0, order: str = "<", window: int = WINDOW
    ) -> None:
        self.file, self.budget, self.position, self.order = file, budget, position, order
        self._start, self._window, self._ahead = position, b"", window

    def skip(self, length: int) -> None:
        if self.position + length > self.file.size:
            message = f"the file ends at byte {self.file.size:,}, but its header needs {self.position + length:,}"
            raise ReadError(Damage.TRUNCATED, message, self.file.name)
        self.position += length

    def take(self, length: int) -> bytes:
        start = self.position
        self.skip(length)
        if self.position > self._start + len(self._window):
            self._start, self._window = (
                start,
                self.file.read(start, min(max(length, self._ahead), self.file.size - start)),
            )
        return self._window[start - self._start : self.position - self._start]

    def number(self, code: str) -> Any:
        return struct.unpack(self.order + code, self.take(struct.calcsize(self.order + code)))[0]

    def name(self, length: int) -> str:
        limits.enforce("the length of a name", length, limits.MAX_NAME_LENGTH)
        self.budget.spend("the length of all names", length)
        return self.take(length).decode(errors="backslashreplace")

    def skip_values(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in _SCALARS:
            self.skip(count * struct.calcsize(self.order + _SCALARS[kind]))
            self.budget.spend("the number of numbers", count)
        elif kind == STRING:
            self.budget.spend("the number of strings", count)
            self._skip_strings(count)
        elif kind == ARRAY:
            self.budget.spend("the number of arrays", count)
            limits.enforce("the nesting of arrays", depth, limits.MAX_NESTING)
            for _ in range(count):
                self.skip_values(self.number("I"), self.number("Q"), depth + 1)
        else:
            raise ReadError(Damage.MALFORMED, f"{kind} is not a type of value", self.file.name)

    def _skip_strings(self, count: int) -> None:
        length_at = struct.Struct(self.order + "Q").unpack_from
        while count:
            self.skip(self.number("Q"))  # moves the window on
            count -= 1
            window, at = self._window, self.position - self._start
            last = len(window) - 8
            while count and at <= last:
                at += 8 + length_at(window, at)[0]
                count -= 1
            self.skip(self._start + at - self.position)


class Value(NamedTuple):
    """Where a metadata value lies."""

    file: DataFile
    order: str
    kind: int
    start: int
    stop: int

    @property
    def type_name(self) -> str:
        if self.kind != ARRAY:
            return KINDS[self.kind]
        return f"array of {KINDS[self._cursor().number('I')]}"

    @property
    def length(self) -> int:
        """The number of items in an array."""
        return int(self._cursor(4).number("Q"))

    def _cursor(self, skip: int = 0) -> Cursor:
        return Cursor(self.file, Budget(), self.start + skip, self.order, min(WINDOW, self.stop - self.start))

    def integer(self) -> int | None:
        return int(self._cursor().number(_SCALARS[self.kind])) if self.kind in _INTEGERS else None

    def text(self) -> str | None:
        """A string, cut off at the limit for names."""
        if self.kind != STRING:
            return None
        cursor = self._cursor()
        return cursor.take(min(cursor.number("Q"), limits.MAX_NAME_LENGTH)).decode(errors="backslashreplace")

    def items(self) -> Iterator[bytes | float]:
        """Each number or string, in order and whatever the byte order. Long strings come in pieces."""
        return _items(self._cursor(), self.kind, 1)

    def pieces(self) -> Iterator[bytes]:
        """The stored bytes."""
        for start in range(self.start, self.stop, WINDOW):
            yield self.file.read(start, min(WINDOW, self.stop - start))


def _items(cursor: Cursor, kind: int, count: int) -> Iterator[bytes | float]:
    if kind in _SCALARS:
        for start in range(0, count, WINDOW):
            layout = struct.Struct(f"{cursor.order}{min(WINDOW, count - start)}{_SCALARS[kind]}")
            yield from layout.unpack(cursor.take(layout.size))
        return
    for _ in range(count):
        if kind == ARRAY:
            yield from _items(cursor, cursor.number("I"), cursor.number("Q"))
        else:
            length = cursor.number("Q")
            for start in range(0, max(length, 1), WINDOW):
                yield cursor.take(min(WINDOW, length - start))


class TensorInfo(NamedTuple):
    name: str
    dims: tuple[int, ...]
    """The length of a row first, which is the reverse of numpy's order."""
    code: int
    offset: int
    """From the start of the file's data section."""


@dataclass(frozen=True)
class Header:
    """Of a version from the future, only the version is known."""

    file: DataFile
    version: int
    big_endian: bool
    values: dict[str, Value] = field(default_factory=dict)
    tensors: tuple[TensorInfo, ...] = ()
    repeated_keys: tuple[str, ...] = ()
    alignment: int = DEFAULT_ALIGNMENT
    data_start: int = 0

    def integer(self, key: str) -> int | None:
        return self.values[key].integer() if key in self.values else None

    def text(self, key: str) -> str | None:
        return self.values[key].text() if key in self.values else None


def read_header(file: DataFile, budget: Budget) -> Header:
    cursor = Cursor(file, budget)
    if not MAGIC.startswith(magic := file.read(0, min(4, file.size))):
        raise ReadError(Damage.MALFORMED, f"the file starts with {magic!r}, not with the magic {MAGIC!r}", file.name)
    cursor.skip(4)
    version = cursor.number("I")
    if big_endian := version != 0 and version & 0xFFFF == 0:
        version, cursor.order = int.from_bytes(version.to_bytes(4, "little"), "big"), ">"
    if version in FUTURE_VERSIONS:
        return Header(file, version, big_endian)
    if version not in VERSIONS:
        raise ReadError(Damage.MALFORMED, f"its GGUF version is {version}, but llama.cpp loads only 2 and 3", file.name)
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    budget.spend("the number of tensors", tensor_count)
    budget.spend("the number of metadata keys", key_count)

    values: dict[str, Value] = {}
    repeated = []
    for _ in range(key_count):
        key = cursor.name(cursor.number("Q"))
        try:
            kind, start = cursor.number("I"), cursor.position
            cursor.skip_values(kind)
            limits.enforce("the size of the header", cursor.position, limits.MAX_GRAPH_BYTES)
        except ReadError as error:
            raise ReadError(error.damage, f"in the value of {key}, {error.message}", file.name) from None
        if key in values:
            repeated.append(key)
        values.setdefault(key, Value(file, cursor.order, kind, start, cursor.position))
    tensors = tuple(_tensor_info(cursor) for _ in range(tensor_count))
    alignment = _alignment(values.get("general.alignment"))
    data_start = cursor.position + -cursor.position % alignment
    return Header(file, version, big_endian, values, tensors, tuple(repeated), alignment, data_start)


def _tensor_info(cursor: Cursor) -> TensorInfo:
    name, rank = cursor.name(cursor.number("Q")), cursor.number("I")
    limits.enforce(f"the rank of {name}", rank, limits.MAX_RANK)
    *dims, code, offset = struct.unpack(f"{cursor.order}{rank}QIQ", cursor.take(8 * rank + 12))
    size = 1
    for dim in dims:
        size *= max(dim, 1)
    if size >= 2**63:
        raise ReadError(Damage.MALFORMED, f"the shape of {name}, {dims}, does not fit in 64 bits", cursor.file.name)
    return TensorInfo(name, tuple(dims), code, offset)


def _alignment(value: Value | None) -> int:
    if value is None:
        return DEFAULT_ALIGNMENT
    alignment = value.integer()
    if value.kind != UINT32 or not alignment or alignment & (alignment - 1):
        found = value.type_name if alignment is None else f"the {value.type_name} {alignment}"
        message = f"general.alignment is {found}, but must be a UINT32 power of two"
        raise ReadError(Damage.MALFORMED, message, value.file.name)
    return alignment
