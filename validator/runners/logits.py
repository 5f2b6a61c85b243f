"""A language model's scores for one passage, in a temporary file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import CHUNK, Array

Tokens = tuple[int, ...]


class Logits(NamedTuple):
    """A row of float32 for each token, with a score for each token of the vocabulary to come next."""

    tokens: Tokens
    width: int
    path: Path
    offset: int = 0

    def rows(self, count: int) -> Iterator[Array]:
        """Read so many rows at a time."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, len(self.tokens), count):
                size = min(count, len(self.tokens) - start) * self.width
                yield np.fromfile(file, np.float32, size).reshape(-1, self.width)

    @property
    def rows_in_chunk(self) -> int:
        return max(1, CHUNK // self.width)
