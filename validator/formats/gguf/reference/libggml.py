"""llama.cpp's own codecs. The library runs in a child process, so that its crash or hang is not ours."""

from __future__ import annotations

import os
from enum import Enum, auto
from pathlib import Path
from typing import Self

import numpy as np

from validator.formats.gguf.file.types import GgmlType
from validator.formats.gguf.reference import libggml_child
from validator.system.children import Child, ChildFailed, Ending, Program
from validator.system.errors import UsageError
from validator.tensors.lazy import Array, Shape

# A call takes under a second, but the first for an IQ1 or IQ2 type builds search tables for up to half a minute.
TIMEOUT_SECONDS = 300.0


class LibraryError(Exception):
    """The library crashed or hung."""


class Support(Enum):
    """What a library can do with a type."""

    NONE = auto()
    NEEDS_IMATRIX = auto()
    """It decodes the type, but its encoder aborts without an importance matrix."""
    FULL = auto()


class Libggml:
    """Threads take turns. After a failure every call raises LibraryError, and `failure` says what happened."""

    def __init__(self, path: Path) -> None:
        """Load the library, or raise UsageError if the file is none."""
        self.path = path
        self.failure: str | None = None
        self._child: Child | None = None
        self._support: dict[GgmlType, Support] = {}
        program = Program(libggml_child, [os.path.abspath(path)], environment={"GGML_NO_BACKTRACE": "1"})
        try:
            self._child = Child(program)
        except ChildFailed as error:
            if error.ending is Ending.NOT_STARTED:
                message = f"--libggml {path} cannot be loaded as llama.cpp's libggml-base library: {error.last_words}."
                raise UsageError(message) from None
            self.failure = _describe_failure(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.close()

    def support(self, ggml_type: GgmlType) -> Support:
        if ggml_type not in self._support:
            self._support[ggml_type] = self._ask_support(ggml_type)
        return self._support[ggml_type]

    def _ask_support(self, ggml_type: GgmlType) -> Support:
        name = ggml_type.name.lower().replace("_k", "_K")  # as ggml spells it
        reply = self._call(libggml_child.DESCRIBE, ggml_type, (0, 0), name.encode())
        if not reply:
            return Support.NONE
        block_values, block_bytes, needs_imatrix = libggml_child.DESCRIPTION.unpack(reply)
        if (block_values, block_bytes) != (ggml_type.block_values, ggml_type.block_bytes):
            return Support.NONE
        return Support.NEEDS_IMATRIX if needs_imatrix else Support.FULL

    def encode(self, ggml_type: GgmlType, rows: Array, importance: Array | None = None) -> Array:
        """Turn finite float32 rows into [blocks, bytes of a block]. `importance` has a float32 for each column."""
        parts = [part.tobytes() for part in (rows, importance) if part is not None]
        reply = self._call(libggml_child.ENCODE, ggml_type, rows.shape, *parts)
        return np.frombuffer(reply, np.uint8).reshape(-1, ggml_type.block_bytes)

    def decode(self, ggml_type: GgmlType, blocks: Array) -> Array:
        shape = (len(blocks), ggml_type.block_values)
        reply = self._call(libggml_child.DECODE, ggml_type, shape, blocks.tobytes())
        return np.frombuffer(reply, np.float32).reshape(shape)

    def _call(self, operation: int, ggml_type: GgmlType, shape: Shape, data: bytes, importance: bytes = b"") -> bytes:
        if self._child is None:
            raise LibraryError(self.failure)
        head = libggml_child.REQUEST.pack(operation, ggml_type.code, *shape, len(data))
        try:
            return self._child.ask(head, data, importance, seconds=TIMEOUT_SECONDS)
        except ChildFailed as error:
            self.failure = _describe_failure(error)
            raise LibraryError(self.failure) from None


def _describe_failure(error: ChildFailed) -> str:
    if error.ending is Ending.TIMED_OUT:
        return "libggml gave no answer in time"
    last_line = error.last_words.splitlines()[-1:]
    return ": ".join([f"libggml crashed ({error.status})", *last_line])
