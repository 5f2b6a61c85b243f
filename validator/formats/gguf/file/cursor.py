"""Bounded reading of a header: every length is checked against the file, and every count against a limit."""

from __future__ import annotations

import struct
from collections import Counter
from enum import Enum
from typing import Any

from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import DataFile

WINDOW_BYTES = 2**16


class Counted(Enum):
    """What a header can declare too much of, as messages spell it."""

    KEYS = "the number of metadata keys"
    TENSORS = "the number of tensors"
    STRINGS = "the number of strings"
    NUMBERS = "the number of numbers"
    ARRAYS = "the number of arrays"
    NAME_BYTES = "the length of all names"


# For all shards together. The largest models have 100 keys, 2,000 tensors, and a million strings in their vocabulary.
LIMITS = {
    Counted.KEYS: 50_000,
    Counted.TENSORS: 100_000,
    Counted.STRINGS: 20_000_000,
    Counted.NUMBERS: 100_000_000,
    Counted.ARRAYS: 100_000,
    Counted.NAME_BYTES: 16 * 2**20,
}


class Budget:
    """Adds up what the headers of one model declare, and raises ReadError past a limit."""

    def __init__(self) -> None:
        self._spent: Counter[Counted] = Counter()

    def spend(self, what: Counted, count: int) -> None:
        limits.enforce(what.value, self._spent[what] + count, LIMITS[what])
        self._spent[what] += count


class Cursor:
    """Reads a file from front to back through a small window. `byte_order` is `<` or `>`, as for `struct`."""

    def __init__(
        self, file: DataFile, budget: Budget, position: int = 0, byte_order: str = "<", read_ahead: int = WINDOW_BYTES
    ) -> None:
        self.file = file
        self.budget = budget
        self.position = position
        self.byte_order = byte_order
        self._read_ahead = read_ahead
        self._window = b""
        self._window_start = position

    def skip(self, length: int) -> None:
        if self.position + length > self.file.size:
            message = f"the file ends at byte {self.file.size:,}, but its header needs {self.position + length:,}"
            raise ReadError(Damage.TRUNCATED, message, self.file.name)
        self.position += length

    def take(self, length: int) -> bytes:
        start = self.position
        self.skip(length)
        if self.position > self._window_start + len(self._window):
            wanted = max(length, self._read_ahead)
            self._window = self.file.read(start, min(wanted, self.file.size - start))
            self._window_start = start
        return self._window[start - self._window_start : self.position - self._window_start]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        layout = self.byte_order + layout
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def uint32(self) -> int:
        return int(self.unpack("I")[0])

    def uint64(self) -> int:
        return int(self.unpack("Q")[0])

    def name(self, length: int) -> str:
        limits.enforce("the length of a name", length, limits.MAX_NAME_LENGTH)
        self.budget.spend(Counted.NAME_BYTES, length)
        return self.take(length).decode(errors="backslashreplace")

    def skip_strings(self, count: int) -> None:
        """Skip strings that each follow their 64-bit length. The inner loop is most of the time to open a model."""
        length_at = struct.Struct(self.byte_order + "Q").unpack_from
        while count:
            self.skip(self.uint64())  # moves the window on
            count -= 1
            window = self._window
            offset = self.position - self._window_start
            last_offset = len(window) - 8
            while count and offset <= last_offset:
                offset += 8 + length_at(window, offset)[0]
                count -= 1
            self.skip(self._window_start + offset - self.position)
