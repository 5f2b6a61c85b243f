"""Importance matrices as llama-imatrix writes them: a GGUF file, or the older `.dat`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from validator.formats.gguf.file.cursor import Budget, Counted, Cursor
from validator.formats.gguf.file.header import MAGIC, read_header
from validator.formats.gguf.file.types import F32
from validator.system.errors import Damage, ReadError, UsageError
from validator.system.files import DataFile, read_model_file
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import Array, InMemory, Lazy
from validator.tensors.tensor import FileRange, Tensor

_SUMS = ".in_sum2"
_COUNTS = ".counts"


@dataclass(frozen=True)
class _Entry:
    """What was seen at the input of one tensor, which has one matrix, or one for each expert. Both arrays are flat."""

    sums: Lazy
    """For each matrix and column, the sum of the squared inputs."""
    counts: Lazy
    """How many inputs were summed: for each matrix, or one number for all."""


@dataclass(frozen=True)
class Imatrix:
    file: DataFile
    entries: dict[str, _Entry]

    def close(self) -> None:
        self.file.close()

    def covers(self, name: str, row_length: int, matrices: int) -> bool:
        entry = self.entries.get(name)
        if entry is None:
            return False
        return entry.sums.shape == (row_length * matrices,) and entry.counts.shape[0] in (1, matrices)

    def importance(self, name: str, row_length: int, matrix: int) -> Array:
        """Give what llama-quantize hands its encoder for one matrix of a covered tensor: a float32 for each column."""
        entry = self.entries[name]
        sums = entry.sums.flat(row_length * matrix, row_length * (matrix + 1))
        index = matrix % entry.counts.shape[0]
        count = entry.counts.flat(index, index + 1)[0]
        if not count > 0:  # an expert that no token reached
            return np.ones_like(sums)
        means: Array = sums / count
        if not (np.isfinite(means) & (means >= 0)).all():
            raise UsageError(f"The importance matrix has a negative or non-finite value for {name!r}.")
        return means


def open_imatrix(path: Path, workspace: Path) -> Imatrix:
    """Open the file that `--imatrix` names, or raise UsageError."""
    try:
        return read_model_file(lambda file, *_: _read(file), path, workspace)
    except ReadError as error:
        raise UsageError(f"--imatrix {path} cannot be read as an importance matrix: {error.message}.") from None


def _read(file: DataFile) -> Imatrix:
    is_gguf = file.read(0, len(MAGIC)) == MAGIC
    entries = _read_gguf(file) if is_gguf else _read_dat(file)
    if not entries:
        raise ReadError(Damage.MALFORMED, "it has no entries")
    return Imatrix(file, entries)


def _read_gguf(file: DataFile) -> dict[str, _Entry]:
    arrays: dict[str, Lazy] = {}
    for tensor in read_header(file, Budget()).tensors:
        if not tensor.name.endswith((_SUMS, _COUNTS)):
            continue
        if tensor.obstacle:
            raise ReadError(Damage.MALFORMED, tensor.obstacle)
        if tensor.type != F32:
            raise ReadError(Damage.MALFORMED, f"{tensor.name} is not F32")
        arrays[tensor.name] = tensor.data.reshaped((tensor.size,))
    names = [name.removesuffix(_SUMS) for name in arrays if name.endswith(_SUMS)]
    return {name: _Entry(arrays[name + _SUMS], arrays[name + _COUNTS]) for name in names if name + _COUNTS in arrays}


def _read_dat(file: DataFile) -> dict[str, _Entry]:
    cursor = Cursor(file, Budget())
    entry_count = cursor.uint32()
    cursor.budget.spend(Counted.TENSORS, entry_count)
    entries = {}
    for _ in range(entry_count):
        name = cursor.name(cursor.uint32())
        calls, length = cursor.unpack("iI")
        sums = Tensor(name, FLOAT, (length,), FileRange(file, cursor.position))
        cursor.skip(sums.nbytes)
        entries[name] = _Entry(sums, InMemory(np.array([max(calls, 1)], np.float32)))
    return entries
