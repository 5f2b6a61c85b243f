"""The keys and values of a GGUF header. Values stay on disk until they are asked for."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from itertools import zip_longest

import numpy as np

from validator.formats.gguf.file.cursor import WINDOW_BYTES, Budget, Counted, Cursor
from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile
from validator.tensors.lazy import Array


class ValueType(IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


# The letter by which `struct` and numpy know each type of fixed size.
_INTEGERS = {
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
}
_NUMBERS = {**_INTEGERS, ValueType.FLOAT32: "f", ValueType.FLOAT64: "d"}
_SCALARS = {**_NUMBERS, ValueType.BOOL: "?"}


def _read_type(cursor: Cursor) -> ValueType:
    code = cursor.uint32()
    try:
        return ValueType(code)
    except ValueError:
        raise ReadError(Damage.MALFORMED, f"{code} is not a type of value", cursor.file.name) from None


def _size_of(scalar: ValueType) -> int:
    return struct.calcsize("<" + _SCALARS[scalar])


@dataclass(frozen=True)
class Value:
    """Where a metadata value lies. A value that is no array counts as one item."""

    file: DataFile
    byte_order: str
    is_array: bool
    item_type: ValueType
    length: int
    start: int
    """The offset of the first item."""
    stop: int

    @property
    def type_name(self) -> str:
        if self.is_array:
            return f"array of {self.item_type.name}"
        return self.item_type.name

    def cursor(self) -> Cursor:
        return Cursor(self.file, Budget(), self.start, self.byte_order, min(WINDOW_BYTES, self.stop - self.start))

    def items(self) -> Iterator[bytes | float]:
        """Yield each number or string, with nested arrays flattened. Long strings come in pieces."""
        return _read_items(self.cursor(), self.item_type, self.length)

    def byte_chunks(self) -> Iterator[bytes]:
        for start in range(self.start, self.stop, WINDOW_BYTES):
            yield self.file.read(start, min(WINDOW_BYTES, self.stop - start))

    def has_same_bytes(self, other: Value) -> bool:
        if (self.type_name, self.byte_order, self.length) != (other.type_name, other.byte_order, other.length):
            return False
        return all(ours == theirs for ours, theirs in zip_longest(self.byte_chunks(), other.byte_chunks()))


def locate_value(cursor: Cursor) -> Value:
    """Walk past the value at the cursor, checking all its lengths, and say where it lies."""
    item_type = _read_type(cursor)
    is_array = item_type is ValueType.ARRAY
    length = 1
    if is_array:
        cursor.budget.spend(Counted.ARRAYS, 1)
        item_type = _read_type(cursor)
        length = cursor.uint64()
    start = cursor.position
    _skip_items(cursor, item_type, length, depth=1)
    return Value(cursor.file, cursor.byte_order, is_array, item_type, length, start, cursor.position)


def _skip_items(cursor: Cursor, item_type: ValueType, count: int, depth: int) -> None:
    if item_type is ValueType.STRING:
        cursor.budget.spend(Counted.STRINGS, count)
        cursor.skip_strings(count)
    elif item_type is ValueType.ARRAY:
        cursor.budget.spend(Counted.ARRAYS, count)
        limits.enforce("the nesting of arrays", depth, limits.MAX_NESTING)
        for _ in range(count):
            _skip_items(cursor, _read_type(cursor), cursor.uint64(), depth + 1)
    else:
        cursor.skip(count * _size_of(item_type))
        cursor.budget.spend(Counted.NUMBERS, count)


def _read_items(cursor: Cursor, item_type: ValueType, count: int) -> Iterator[bytes | float]:
    if item_type is ValueType.STRING:
        for _ in range(count):
            length = cursor.uint64()
            for start in range(0, max(length, 1), WINDOW_BYTES):
                yield cursor.take(min(WINDOW_BYTES, length - start))
    elif item_type is ValueType.ARRAY:
        for _ in range(count):
            yield from _read_items(cursor, _read_type(cursor), cursor.uint64())
    else:
        for start in range(0, count, WINDOW_BYTES):
            yield from cursor.unpack(f"{min(WINDOW_BYTES, count - start)}{_SCALARS[item_type]}")


def _read_text(cursor: Cursor) -> str:
    return cursor.take(cursor.uint64()).decode(errors="backslashreplace")


def _split_texts(array: Value) -> Iterator[str]:
    """Read the array at once: a vocabulary has too many strings for a call each. Their lengths were checked."""
    stored = array.file.read(array.start, array.stop - array.start)
    length_at = struct.Struct(array.byte_order + "Q").unpack_from
    stop = 0
    for _ in range(array.length):
        start = stop + 8
        stop = start + length_at(stored, stop)[0]
        yield stored[start:stop].decode("utf-8", "backslashreplace")


class Metadata(Mapping[str, Value]):
    """The keys of a header, in its order. Each typed getter gives None for a key that is absent or of another type."""

    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Value:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    @property
    def architecture(self) -> str | None:
        return self.text("general.architecture")

    def integer(self, key: str) -> int | None:
        if value := self._find(key, *_INTEGERS, is_array=False):
            return int(next(value.items()))
        return None

    def number(self, key: str) -> float | None:
        if value := self._find(key, *_NUMBERS, is_array=False):
            return float(next(value.items()))
        return None

    def boolean(self, key: str) -> bool | None:
        if value := self._find(key, ValueType.BOOL, is_array=False):
            return bool(next(value.items()))
        return None

    def text(self, key: str) -> str | None:
        if value := self._find(key, ValueType.STRING, is_array=False):
            return _read_text(value.cursor())
        return None

    def texts(self, key: str) -> list[str] | None:
        """Read an array of strings, such as the tokens or the merges."""
        if value := self._find(key, ValueType.STRING, is_array=True):
            return list(_split_texts(value))
        return None

    def numbers(self, key: str) -> Array | None:
        """Read an array of numbers or booleans, such as the tokens' scores or types."""
        if value := self._find(key, *_SCALARS, is_array=True):
            stored = value.file.read(value.start, value.stop - value.start)
            return np.frombuffer(stored, value.byte_order + _SCALARS[value.item_type])
        return None

    def length(self, key: str) -> int | None:
        """Count the items of an array without reading them."""
        if value := self._find(key, *ValueType, is_array=True):
            return value.length
        return None

    def _find(self, key: str, *item_types: ValueType, is_array: bool) -> Value | None:
        value = self._values.get(key)
        if value and value.is_array == is_array and value.item_type in item_types:
            return value
        return None
