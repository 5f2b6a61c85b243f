"""Tuning the process and handling its signals. Only the command does so; the library leaves its caller's alone."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from validator.formats.onnx.file.native import skip_onnx_package

# Larger than any block of weights that a check holds at once.
REUSED_ALLOCATION_BYTES = 16 * 2**20


class Terminated(BaseException):
    """SIGTERM arrived. Unwinding the stack ends children and removes scratch files."""


def prepare_process() -> None:
    is_ours = "numpy" not in sys.modules  # otherwise some other program calls the command in its own process
    if is_ours:
        _tune_for_speed()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            with suppress(OSError, ValueError):
                stream.reconfigure(errors="backslashreplace")


def _tune_for_speed() -> None:
    # Looking for garbage among modules, as they are imported and again at exit, is a fifth of a small check.
    # Each model is collected when the check is done with it.
    gc.disable()
    atexit.register(gc.freeze)
    # A pool of BLAS threads takes longer to start than a small check, and the work is spread over threads already.
    for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(name, "1")
    # Once glibc has seen a block this large freed, it keeps smaller ones for reuse instead of mapping each anew
    # (M_MMAP_THRESHOLD in mallopt(3)). The pages are never touched, so this costs no memory.
    bytes(REUSED_ALLOCATION_BYTES)
    skip_onnx_package()


@contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `Terminated`, unless the caller handles or ignores that signal itself."""
    may_handle = threading.current_thread() is threading.main_thread()
    if not may_handle or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _terminate(number: int, frame: FrameType | None) -> None:
    # `timeout` signals the process and then its group. The second signal must not cut the clean-up short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Terminated
