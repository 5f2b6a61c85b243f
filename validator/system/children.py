"""Runs native code in a child process, so that its crash, hang or hunger for memory is not ours.

A child gets no secrets and cannot import from the working directory. It never outlives this process: `close` kills it,
and it exits by itself if we are killed first.
"""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from types import ModuleType
from typing import Self

from validator.system import child_main

# Importing torch from a cold disk takes about a minute.
START_SECONDS = 120.0
LAST_WORDS_BYTES = 300
# What the interpreter and the dynamic loader need to start. Nothing else is passed on: tokens have many names.
_INHERITED = ("PATH", "SYSTEMROOT", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH")
_ALWAYS_SET = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1"}
_FOLDER_VARIABLES = ("HOME", "TMPDIR", "TEMP", "TMP")
_FAILED_ALLOCATION = re.compile(
    r"MemoryError|bad_alloc|bad allocation|Failed to allocate memory|[Cc]an(?:not|'t) allocate memory"
)


class Ending(Enum):
    NOT_STARTED = auto()
    """The process could not be made, or its script's `start` raised."""
    TIMED_OUT = auto()
    OUT_OF_MEMORY = auto()
    KILLED = auto()
    """Something else sent SIGKILL, as the system does when it runs out of memory."""
    CRASHED = auto()


class ChildFailed(Exception):
    """The child is gone."""

    def __init__(self, ending: Ending, status: str = "", last_words: str = "") -> None:
        super().__init__(": ".join(filter(None, (status, last_words))))
        self.ending = ending
        self.status = status
        """How it exited, such as `SIGSEGV` or `status 3`."""
        self.last_words = last_words
        """What `start` raised, or the end of what the child printed. It may quote a model: escape it."""


@dataclass(frozen=True)
class Program:
    """What a child runs, and within which limits."""

    script: ModuleType
    """It is run by path and imports nothing from this package. Its `start(*arguments)` returns the function that
    answers a request's bytes with the reply's."""
    arguments: Sequence[str] = ()
    uses_packages: bool = False
    """It imports more than the standard library. Without this it starts sooner."""
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    """Its working, home and temporary folder."""
    memory_bytes: int | None = None
    """Holds from the moment that `start` returns."""


class Child:
    """A running child process. Threads may share it, and take turns. Once it has failed, every call fails alike."""

    def __init__(self, program: Program) -> None:
        """Start the process and wait for its script's `start`, or raise ChildFailed."""
        self._lock = threading.Lock()
        self._timed_out = False
        self._failure: ChildFailed | None = None
        self._log = tempfile.TemporaryFile(dir=program.folder)  # noqa: SIM115 (closed by `close`)
        try:
            self._process = subprocess.Popen(
                _command(program),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=program.folder,
                env=_environment(program),
            )
        except OSError as error:
            self._log.close()
            raise ChildFailed(Ending.NOT_STARTED, last_words=str(error)) from None
        try:
            if refusal := self.ask(_greeting(program), seconds=START_SECONDS):
                raise ChildFailed(Ending.NOT_STARTED, last_words=refusal.decode())
        except BaseException:  # Ctrl-C too: nobody else can close a half-made child
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the process and wait for it. A call that another thread has under way fails."""
        self._process.kill()
        self._process.wait()
        with self._lock:
            self._failure = self._failure or ChildFailed(Ending.KILLED, "it was closed")
            with suppress(OSError), self._log, self._process:  # closes the pipes, where a request may be left
                pass

    def ask(self, *request: bytes | memoryview, seconds: float) -> bytes:
        """Send the parts as one request and return the reply. Raise ChildFailed if none comes within `seconds`."""
        with self._lock:
            if self._failure is None:
                reply = self._exchange(request, seconds)
                if reply is not None:
                    return reply
                self._failure = self._explain_exit()
            raise self._failure

    def _exchange(self, request: Sequence[bytes | memoryview], seconds: float) -> bytes | None:
        """Return the reply, or None once the process has exited without giving one in time."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        watchdog = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._time_out)
        watchdog.daemon = True
        watchdog.start()
        try:
            with suppress(OSError):  # the pipe broke
                child_main.write_message(self._process.stdin, *request)
                reply = child_main.read_message(self._process.stdout)
                if reply is not None and not self._timed_out:
                    return reply
            self._process.wait()  # the watchdog ends one that closed its pipe and lives on
            return None
        finally:
            watchdog.cancel()

    def _time_out(self) -> None:
        self._timed_out = True
        self._process.kill()

    def _explain_exit(self) -> ChildFailed:
        code = self._process.returncode
        status = exit_status(code)
        log_size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(0, log_size - LAST_WORDS_BYTES))
        last_words = self._log.read().decode(errors="replace").strip()

        if self._timed_out:
            ending = Ending.TIMED_OUT
        elif code == child_main.OUT_OF_MEMORY_STATUS or tells_of_failed_allocation(last_words):
            ending = Ending.OUT_OF_MEMORY
        elif status == "SIGKILL":
            ending = Ending.KILLED
        else:
            ending = Ending.CRASHED
        return ChildFailed(ending, status, last_words)


def tells_of_failed_allocation(message: str) -> bool:
    """Whether an error message of Python, C++, onnxruntime or torch says that memory ran out."""
    return _FAILED_ALLOCATION.search(message) is not None


def machine_memory_bytes() -> int | None:
    """The machine's physical memory, where the system tells it."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return None


@contextmanager
def native_program(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], memory_bytes: int | None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program in `folder`, confined as a child is, until the block ends. Raises OSError.

    What it prints goes to the files `stdout` and `stderr` there.
    """
    if sys.platform == "linux":
        command = [sys.executable, "-I", "-B", "-S", child_main.__file__, str(memory_bytes or 0), *command]
    variables = _environment(Program(child_main, environment=environment, folder=folder))
    with (
        (folder / "stdout").open("wb") as stdout,
        (folder / "stderr").open("wb") as stderr,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, cwd=folder, env=variables
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def exit_status(code: int) -> str:
    """Say how a process ended, as `SIGSEGV` or `status 3`."""
    return next((name.name for name in signal.Signals if name == -code), f"status {code}")


def _command(program: Program) -> list[str]:
    flags = ["-I", "-B"]
    if not program.uses_packages:
        flags.append("-S")
    return [sys.executable, *flags, child_main.__file__]


def _environment(program: Program) -> dict[str, str]:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    if program.folder is not None:
        environment |= dict.fromkeys(_FOLDER_VARIABLES, str(program.folder))
    return {**environment, **program.environment, **_ALWAYS_SET}


def _greeting(program: Program) -> bytes:
    setup = {
        "script": program.script.__file__,
        "arguments": list(program.arguments),
        "parent": os.getpid(),
        "import_path": _import_path() if program.uses_packages else None,
        "memory_bytes": program.memory_bytes,
    }
    return json.dumps(setup).encode()


def _import_path() -> list[str]:
    """Our own import path without the working directory, where a pull request could put an onnxruntime.py."""
    here = os.path.realpath(os.getcwd())
    return [entry for entry in sys.path if os.path.isabs(entry) and os.path.realpath(entry) != here]
