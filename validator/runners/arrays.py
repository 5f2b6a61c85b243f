"""Named arrays in a temporary file: one sample's inputs, or its outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import Array


class Arrays(NamedTuple):
    path: Path
    names: list[str]

    @classmethod
    def write(cls, path: Path, arrays: Mapping[str, Array]) -> Arrays:
        with path.open("wb") as file:
            for array in arrays.values():
                np.save(file, array, allow_pickle=False)
        return cls(path, list(arrays))

    def items(self) -> Iterator[tuple[str, Array]]:
        """Read one array at a time."""
        with self.path.open("rb") as file:
            for name in self.names:
                yield name, np.load(file, allow_pickle=False)

    def offsets(self) -> dict[str, int]:
        found = {}
        with self.path.open("rb") as file:
            for name in self.names:
                found[name] = file.tell()
                np.load(file, allow_pickle=False)
        return found

    def at(self, offset: int) -> Array:
        with self.path.open("rb") as file:
            file.seek(offset)
            array: Array = np.load(file, allow_pickle=False)
        return array
