"""Starts the child process that runs models, holds it to its limits, and says how it failed."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from validator.formats.onnx.runtime import child
from validator.formats.onnx.runtime.arrays import Arrays
from validator.formats.onnx.runtime.staging import Staged
from validator.system.children import child_environment

# Below this size, starting a pool of threads for each model costs more than the threads save.
THREADED_BYTES = 256 * 2**20
START_SECONDS = 120
MAX_MESSAGE = 500
_NO_MEMORY = re.compile(r"MemoryError|bad_alloc|bad allocation|Failed to allocate memory|[Cc]annot allocate memory")
# Status codes, and the places in onnxruntime's own source with their C++ signatures.
_NOISE = re.compile(
    r"^\w+: \[ONNXRuntimeError\] : \d+ : \w+ : |\S{1,200}\.(?:cc|cpp|h):\d+ (?:[^()\n]{0,300}\(.{0,600}?\)"
    r"(?: const)?(?: \[with .{0,300}?\])? |\w+ )"
)


class Cause(Enum):
    UNAVAILABLE = auto()
    """onnxruntime, the custom operator library or room on disk cannot be had. No model is at fault."""
    LOAD = auto()
    RUN = auto()
    CRASH = auto()
    LIMIT = auto()


class RunFailure(Exception):
    """The message may quote the model, and is one printable line."""

    def __init__(self, cause: Cause, message: str) -> None:
        line = "".join(char if char.isprintable() else "?" for char in " ".join(message.split()))
        super().__init__(line if len(line) <= MAX_MESSAGE else f"{line[:MAX_MESSAGE]}...")
        self.cause = cause


def _default_memory() -> int | None:
    """Three quarters of the machine's, so that the check outlives the child and can report."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4
    except (AttributeError, ValueError, OSError):
        return None


def _import_path() -> list[str]:
    """Ours, less the working directory, where a pull request could put an onnxruntime.py."""
    here = os.path.realpath(os.getcwd())
    return [entry for entry in sys.path if os.path.isabs(entry) and os.path.realpath(entry) != here]


class Runtime:
    """onnxruntime in a child process, holding one model at a time. After a crash the next `load` starts another."""

    def __init__(self, folder: Path, seconds: float, memory_mib: int | None, library: Path | None) -> None:
        self.folder, self.seconds = folder, seconds
        self.memory = memory_mib * 2**20 if memory_mib else _default_memory()
        self.library = os.path.abspath(library) if library else None
        self.version = ""
        self._process: subprocess.Popen[str] | None = None
        self._numbers = count()
        self._log = folder / "log"
        self._left = 0.0
        self._watched: Sequence[str] = ()

    def new_path(self) -> Path:
        return self.folder / str(next(self._numbers))

    def load(self, model: Staged, optimize: bool = False, precise: bool = False, save: Path | None = None) -> None:
        """The time limit starts here. `precise` avoids kernels that saturate; `save` gets the optimized model."""
        if self._process is None:
            self._start()
        config = {
            "session.model_external_initializers_file_folder_path": str(model.root),
            "session.intra_op.allow_spinning": "0",
            "session.x64quantprecision": str(int(precise)),
        }
        if save:
            config["session.optimized_model_external_initializers_file_name"] = f"{save.name}.data"
        self._left, self._watched = self.seconds, model.watched
        self._ask(
            Cause.LOAD,
            action="load",
            model=str(model.path),
            optimize=optimize,
            threads=int(model.size < THREADED_BYTES),
            config=config,
            save=save and str(save),
            library=self.library,
        )

    def run(self, sample: Arrays) -> Arrays:
        path = self.new_path()
        request = {"names": sample.names, "inputs": str(sample.path), "outputs": str(path), "optional": self._watched}
        names = self._ask(Cause.RUN, action="run", **request)
        # This process has no limit of its own, and holds two models' outputs at once while the child is alive.
        if (size := path.stat().st_size) > (_default_memory() or size * 4) // 4:
            raise RunFailure(Cause.LIMIT, f"its outputs take {size // 2**20:,} MiB, too much to compare")
        return Arrays(path, names)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(OSError), process:  # closes the pipes, whose other end is gone, and waits
                pass

    def _start(self) -> None:
        if find_spec("onnxruntime") is None:
            raise RunFailure(
                Cause.UNAVAILABLE, "onnxruntime, the extra quantvet[run], is absent: pip install onnxruntime"
            )
        environment = child_environment()
        environment |= dict.fromkeys(("HOME", "TMPDIR", "TEMP", "TMP"), str(self.folder))
        environment["OPENBLAS_NUM_THREADS"] = "1"
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-B", child.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=self.folder,
                    env=environment,
                    encoding="ascii",
                    errors="replace",
                )
            self._left = START_SECONDS
            self.version = self._ask(Cause.UNAVAILABLE, action="start", path=_import_path(), memory=self.memory)
        except (OSError, RunFailure) as error:
            self.stop()
            raise RunFailure(Cause.UNAVAILABLE, f"onnxruntime does not start: {error}") from None
        try:
            if self.library:
                self._ask(Cause.UNAVAILABLE, action="register", library=self.library)
        except RunFailure as error:
            self.stop()
            torch = "libc10" in str(error) or "libtorch" in str(error)
            advice = " (it links against PyTorch: put torch/lib on LD_LIBRARY_PATH)" if torch else ""
            raise RunFailure(Cause.UNAVAILABLE, f"the custom operator library does not load{advice}: {error}") from None

    def _ask(self, cause: Cause, **request: Any) -> Any:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        timer, started = threading.Timer(self._left, process.kill), time.monotonic()
        timer.start()
        try:
            print(json.dumps(request), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            reply = None
            process.wait()  # the timer ends one that is still alive
        finally:
            timer.cancel()
        self._left -= time.monotonic() - started
        if reply is None or self._left <= 0:
            self.stop()
            raise self._death(process.returncode)
        if "error" not in reply:
            return reply["result"]
        if _NO_MEMORY.search(reply["error"]):
            self.stop()
            raise self._out_of_memory()
        message = reply["error"].replace(f"{self.folder}{os.sep}", "")
        raise RunFailure(Cause.UNAVAILABLE if reply["system"] else cause, _NOISE.sub("", message[: 8 * MAX_MESSAGE]))

    def _out_of_memory(self) -> RunFailure:
        limit = f"the limit of {self.memory // 2**20:,} MiB" if self.memory else "there is"
        return RunFailure(Cause.LIMIT, f"it needs more memory than {limit}")

    def _death(self, status: int) -> RunFailure:
        if self._left <= 0:
            return RunFailure(Cause.LIMIT, f"it takes longer than the limit of {self.seconds:g} s")
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - MAX_MESSAGE // 2))
            words = log.read().decode(errors="replace").strip()
        if status == child.OUT_OF_MEMORY or _NO_MEMORY.search(words):
            return self._out_of_memory()
        how = next((name.name for name in signal.Signals if name == -status), f"status {status}")
        if how == "SIGKILL":
            return RunFailure(Cause.LIMIT, "the system killed the process, as it does when memory runs out")
        return RunFailure(Cause.CRASH, f"onnxruntime crashed with {how}" + (f": {words}" if words else ""))


@contextmanager
def open_runtime(seconds: float, memory_mib: int | None = None, library: Path | None = None) -> Iterator[Runtime]:
    """`seconds` is for each model, to load and run all samples. The process and its files end with the block."""
    with TemporaryDirectory(prefix="quantvet-", ignore_cleanup_errors=True) as folder:
        runtime = Runtime(Path(os.path.realpath(folder)), seconds, memory_mib, library)
        try:
            yield runtime
        finally:
            runtime.stop()
