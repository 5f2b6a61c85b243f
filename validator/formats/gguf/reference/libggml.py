"""llama.cpp's own codecs. The library runs in a child process, so that its crash or hang is not ours."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Self

import numpy as np

from validator.formats.gguf.file.types import TensorType
from validator.formats.gguf.reference import libggml_child as child
from validator.system.children import child_environment
from validator.system.errors import UsageError
from validator.tensors.lazy import Array

# A call takes under a second, but the first for an IQ1 or IQ2 type builds search tables for up to half a minute.
TIMEOUT_SECONDS = 300.0


class LibraryError(Exception):
    """The library crashed or hung."""


class Libggml:
    """Threads take turns. After a failure every call raises LibraryError, and `failure` says what happened."""

    def __init__(self, path: Path) -> None:
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._hung = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = child_environment()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", child.__file__, os.path.abspath(path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**environment, "GGML_NO_BACKTRACE": "1"},
        )
        with contextlib.suppress(LibraryError):
            if refusal := self._exchange(None):
                self.close()
                cause = refusal.decode(errors="replace")
                raise UsageError(f"--libggml {path} cannot be loaded as llama.cpp's libggml-base library: {cause}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):  # a request may be left in the pipe
            self._process.__exit__(None, None, None)
        self._process.wait()
        self._log.close()

    def requires_importance(self, kind: TensorType) -> bool | None:
        """Whether the type's encoder would abort without an importance matrix; None if the library lacks the type."""
        name = kind.name.lower().replace("_k", "_K")
        if not (reply := self._call(child.DESCRIBE, kind, (0, 0), name.encode())):
            return None
        block, size, requires = child.DESCRIPTION.unpack(reply)
        return bool(requires) if (block, size) == (kind.block, kind.size) else None

    def encode(self, kind: TensorType, rows: Array, importance: Array | None = None) -> Array:
        """Finite float32 [rows, width] to [blocks, bytes of a block]. `importance` has a float32 for each column."""
        weights = b"" if importance is None else importance.tobytes()
        reply = self._call(child.ENCODE, kind, rows.shape, rows.tobytes(), weights)
        return np.frombuffer(reply, np.uint8).reshape(-1, kind.size)

    def decode(self, kind: TensorType, blocks: Array) -> Array:
        reply = self._call(child.DECODE, kind, (len(blocks), kind.block), blocks.tobytes())
        return np.frombuffer(reply, np.float32).reshape(-1, kind.block)

    def _call(self, operation: int, kind: TensorType, shape: tuple[int, ...], data: bytes, more: bytes = b"") -> bytes:
        return self._exchange(child.REQUEST.pack(operation, kind.code, *shape, len(data), len(more) // 4) + data + more)

    def _exchange(self, request: bytes | None) -> bytes:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        with self._lock:
            if self.failure is None:
                watchdog = threading.Timer(TIMEOUT_SECONDS, self._give_up)
                watchdog.daemon = True
                watchdog.start()
                try:
                    with contextlib.suppress(OSError):
                        if request is not None:
                            requests.write(request)
                            requests.flush()
                        if len(head := replies.read(child.REPLY.size)) == child.REPLY.size:
                            length = abs(child.REPLY.unpack(head)[0])
                            if len(reply := replies.read(length)) == length:
                                return reply
                    self.failure = self._cause()
                finally:
                    watchdog.cancel()
            raise LibraryError(self.failure)

    def _give_up(self) -> None:
        self._hung = True
        self._process.kill()

    def _cause(self) -> str:
        status = self._process.wait()
        if self._hung:
            return f"libggml gave no answer in {TIMEOUT_SECONDS:g} seconds"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        said = self._log.read().decode(errors="replace").strip().splitlines()
        ending = f"signal {-status}" if status < 0 else f"exit code {status}"
        return f"libggml crashed ({ending})" + (f": {said[-1]}" if said else "")
