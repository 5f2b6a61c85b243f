"""Importance matrices as llama-imatrix writes them: a GGUF file, or the older `.dat`."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from validator.formats.gguf.file.header import MAGIC, Budget, Cursor, read_header
from validator.formats.gguf.file.reader import Tensor
from validator.formats.gguf.file.types import F32
from validator.system.errors import Damage, ReadError, UsageError
from validator.system.files import open_model_file
from validator.tensors.lazy import Array


class Imatrix:
    """An entry has a vector of column weights for each matrix of a tensor: one, or one for each expert."""

    def __init__(self, path: Path, workspace: Path) -> None:
        self._sums: dict[str, tuple[int, int]] = {}
        """The offset and the number of floats."""
        self._counts: dict[str, tuple[int, int]] = {}
        self._calls: dict[str, int] = {}
        try:
            self._file = open_model_file(path, workspace)
            try:
                if self._file.read(0, 4) == MAGIC:
                    self._read_gguf()
                else:
                    self._read_dat()
                if not self._sums:
                    raise ReadError(Damage.MALFORMED, "it has no entries")
            except ReadError:
                self.close()
                raise
        except ReadError as error:
            raise UsageError(f"--imatrix {path} cannot be read as an importance matrix: {error.message}.") from None

    def close(self) -> None:
        self._file.close()

    def _read_gguf(self) -> None:
        header = read_header(self._file, Budget())
        for tensor in (Tensor(info, header) for info in header.tensors):
            name, _, part = tensor.name.rpartition(".")
            if part in ("in_sum2", "counts"):
                if tensor.type != F32 or tensor.obstacle:
                    raise ReadError(Damage.MALFORMED, tensor.obstacle or f"{tensor.name} is not F32")
                (self._sums if part == "in_sum2" else self._counts)[name] = (tensor.start, tensor.elements)

    def _read_dat(self) -> None:
        cursor = Cursor(self._file, Budget())
        entries = cursor.number("I")
        cursor.budget.spend("the number of tensors", entries)
        for _ in range(entries):
            name = cursor.name(cursor.number("I"))
            self._calls[name], length = cursor.number("i"), cursor.number("I")
            self._sums[name] = (cursor.position, length)
            cursor.skip(4 * length)

    def covers(self, name: str, width: int, matrices: int) -> bool:
        counted = name in self._calls or self._counts.get(name, (0, 0))[1] in (1, matrices)
        return counted and self._sums.get(name, (0, 0))[1] == width * matrices

    def vector(self, name: str, width: int, matrix: int) -> Array:
        """What llama-quantize gives the encoder for this matrix of a tensor that is covered."""
        sums = np.frombuffer(self._file.read(self._sums[name][0] + 4 * width * matrix, 4 * width), "<f4")
        if name in self._calls:
            weights = sums / np.float32(max(self._calls[name], 1))
        else:
            start, length = self._counts[name]
            count = np.frombuffer(self._file.read(start + 4 * (matrix % length), 4), "<f4")[0]
            weights = sums / count if count > 0 else np.ones_like(sums)  # an expert that no token reached
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise UsageError(f"The importance matrix has a negative or non-finite value for {name!r}.")
        return np.asarray(weights)
