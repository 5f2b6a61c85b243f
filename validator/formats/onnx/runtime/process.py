"""onnxruntime in a child process: loads a staged model, runs samples, and says how it failed."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from validator.formats.onnx.runtime import child
from validator.formats.onnx.runtime.arrays import Arrays
from validator.formats.onnx.runtime.staging import Staged
from validator.system.children import (
    START_SECONDS,
    Child,
    ChildFailed,
    Ending,
    Program,
    machine_memory_bytes,
    tells_of_failed_allocation,
)

MIB = 2**20
# Below this size, starting a pool of threads for each model costs more than the threads save.
THREADED_BYTES = 256 * MIB
# The child's default share of the machine's memory, so that the check outlives it and can report.
CHILD_MEMORY_SHARE = 3 / 4
# This process has no limit of its own, and holds two models' outputs at once while the child is alive.
OUTPUT_MEMORY_SHARE = 3 / 16
MAX_MESSAGE_CHARACTERS = 500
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
        if len(line) > MAX_MESSAGE_CHARACTERS:
            line = f"{line[:MAX_MESSAGE_CHARACTERS]}..."
        super().__init__(line)
        self.cause = cause


def _share_of_memory(share: float) -> int | None:
    total = machine_memory_bytes()
    return total and int(total * share)


class Runtime:
    """onnxruntime in a child process, holding one model at a time. After a crash the next `load` starts another."""

    def __init__(self, folder: Path, seconds: float, memory_mib: int | None, library: Path | None) -> None:
        self.folder = folder
        self.seconds = seconds
        self.memory_bytes = memory_mib * MIB if memory_mib else _share_of_memory(CHILD_MEMORY_SHARE)
        self.library = os.path.abspath(library) if library else None
        self.version = ""
        self._child: Child | None = None
        self._file_numbers = count()
        self._seconds_left = 0.0
        self._watched: Sequence[str] = ()

    def new_path(self) -> Path:
        return self.folder / str(next(self._file_numbers))

    def load(self, model: Staged, optimize: bool = False, precise: bool = False, save: Path | None = None) -> None:
        """Load a model and start its time limit. `precise` avoids kernels that saturate; `save` gets the result."""
        if self._child is None:
            self._start()
        config = {
            "session.model_external_initializers_file_folder_path": str(model.root),
            "session.intra_op.allow_spinning": "0",
            "session.x64quantprecision": str(int(precise)),
        }
        if save:
            config["session.optimized_model_external_initializers_file_name"] = f"{save.name}.data"
        self._seconds_left = self.seconds
        self._watched = model.watched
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
        size = path.stat().st_size
        limit = _share_of_memory(OUTPUT_MEMORY_SHARE)
        if limit and size > limit:
            raise RunFailure(Cause.LIMIT, f"its outputs take {size // MIB:,} MiB, too much to compare")
        return Arrays(path, names)

    def stop(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def _start(self) -> None:
        if find_spec("onnxruntime") is None:
            message = "onnxruntime, the extra quantvet[run], is absent: pip install onnxruntime"
            raise RunFailure(Cause.UNAVAILABLE, message)
        try:
            self._child = Child(Program(child, uses_packages=True, folder=self.folder, memory_bytes=self.memory_bytes))
        except ChildFailed as failure:
            raise RunFailure(Cause.UNAVAILABLE, f"onnxruntime does not start: {failure}") from None
        self._seconds_left = START_SECONDS
        self.version = self._ask(Cause.UNAVAILABLE, action="version")
        if self.library:
            self._register_library()

    def _register_library(self) -> None:
        try:
            self._ask(Cause.UNAVAILABLE, action="register", library=self.library)
        except RunFailure as error:
            self.stop()
            message = "the custom operator library does not load"
            if re.search("libc10|libtorch", str(error)):
                message += " (it links against PyTorch: put torch/lib on LD_LIBRARY_PATH)"
            raise RunFailure(Cause.UNAVAILABLE, f"{message}: {error}") from None

    def _ask(self, cause: Cause, **request: Any) -> Any:
        """Return the result of a request. `cause` is that of the failure if the child answers with an error."""
        assert self._child is not None
        started = time.monotonic()
        try:
            reply = json.loads(self._child.ask(json.dumps(request).encode(), seconds=self._seconds_left))
        except ChildFailed as failure:
            self.stop()
            raise self._explain(failure) from None
        self._seconds_left -= time.monotonic() - started
        if "error" not in reply:
            return reply["result"]
        if tells_of_failed_allocation(reply["error"]):
            self.stop()
            raise self._out_of_memory()
        if reply["system"]:
            cause = Cause.UNAVAILABLE
        message = reply["error"].replace(f"{self.folder}{os.sep}", "")
        raise RunFailure(cause, _NOISE.sub("", message[: 8 * MAX_MESSAGE_CHARACTERS]))

    def _out_of_memory(self) -> RunFailure:
        if self.memory_bytes is None:
            return RunFailure(Cause.LIMIT, "it needs more memory than there is")
        return RunFailure(Cause.LIMIT, f"it needs more memory than the limit of {self.memory_bytes // MIB:,} MiB")

    def _explain(self, failure: ChildFailed) -> RunFailure:
        if failure.ending is Ending.TIMED_OUT:
            return RunFailure(Cause.LIMIT, f"it takes longer than the limit of {self.seconds:g} s")
        if failure.ending is Ending.OUT_OF_MEMORY:
            return self._out_of_memory()
        if failure.ending is Ending.KILLED:
            return RunFailure(Cause.LIMIT, "the system killed the process, as it does when memory runs out")
        return RunFailure(Cause.CRASH, f"onnxruntime crashed with {failure}")


@contextmanager
def open_runtime(seconds: float, memory_mib: int | None = None, library: Path | None = None) -> Iterator[Runtime]:
    """`seconds` is for each model, to load and run all samples. The process and its files end with the block."""
    with TemporaryDirectory(prefix="quantvet-", ignore_cleanup_errors=True) as folder:
        runtime = Runtime(Path(os.path.realpath(folder)), seconds, memory_mib, library)
        try:
            yield runtime
        finally:
            runtime.stop()
