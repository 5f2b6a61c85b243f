"""One backend in a child process, held to limits of time and memory, with its failures put into words."""

from __future__ import annotations

import json
import os
import re
import time
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from validator.runners.arrays import Arrays
from validator.runners.child import server
from validator.runners.failures import MAX_MESSAGE_CHARACTERS, Cause, RunFailure
from validator.system.children import (
    Child,
    ChildFailed,
    Ending,
    Program,
    machine_memory_bytes,
    tells_of_failed_allocation,
)

MIB = 2**20
# The child's default share of the machine's memory, so that the check outlives it and can report.
CHILD_MEMORY_SHARE = 3 / 4
# This process has no limit of its own, and holds two models' outputs at once while the child is alive.
OUTPUT_MEMORY_SHARE = 3 / 16
# onnxruntime's status codes, and the places in its own source with their C++ signatures.
_NOISE = re.compile(
    r"^\w+: \[ONNXRuntimeError\] : \d+ : \w+ : |\S{1,200}\.(?:cc|cpp|h):\d+ (?:[^()\n]{0,300}\(.{0,600}?\)"
    r"(?: const)?(?: \[with .{0,300}?\])? |\w+ )"
)


@dataclass(frozen=True)
class Backend:
    script: ModuleType
    packages: tuple[str, ...]
    """What it imports, the main one first."""
    extra: str = ""
    """The extra of quantvet that installs them, unless they always come with it."""
    environment: dict[str, str] = field(default_factory=dict)

    def require(self) -> None:
        """Raise RunFailure unless the packages are installed."""
        absent = [package for package in self.packages if find_spec(package) is None]
        if absent:
            names = " ".join(absent).replace("PIL", "pillow")
            origin = f", of the extra quantvet[{self.extra}]," if self.extra else ""
            raise RunFailure(Cause.UNAVAILABLE, f"{absent[0]}{origin} is absent: pip install {names}")


@dataclass(frozen=True)
class Limits:
    seconds: float
    """For each model, to load and to run all samples."""
    memory_mib: int | None = None

    @property
    def memory_bytes(self) -> int | None:
        if self.memory_mib:
            return self.memory_mib * MIB
        return _share_of_memory(CHILD_MEMORY_SHARE)

    def out_of_time(self) -> RunFailure:
        return RunFailure(Cause.LIMIT, f"it takes longer than the limit of {self.seconds:g} s")

    def out_of_memory(self) -> RunFailure:
        if self.memory_bytes is None:
            return RunFailure(Cause.LIMIT, "it needs more memory than there is")
        return RunFailure(Cause.LIMIT, f"it needs more memory than the limit of {self.memory_bytes // MIB:,} MiB")


def _share_of_memory(share: float) -> int | None:
    total = machine_memory_bytes()
    if total is None:
        return None
    return int(total * share)


class Worker:
    """After a crash or a limit the process is gone, and `start` makes another."""

    def __init__(self, backend: Backend, folder: Path, limits: Limits) -> None:
        self._backend = backend
        self._folder = folder
        self._limits = limits
        self._child: Child | None = None
        self._seconds_left = limits.seconds

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def start(self) -> None:
        self._backend.require()
        program = Program(
            server,
            [str(self._backend.script.__file__)],
            uses_packages=True,
            environment=self._backend.environment,
            folder=self._folder,
            memory_bytes=self._limits.memory_bytes,
        )
        try:
            self._child = Child(program)
        except ChildFailed as failure:
            raise RunFailure(Cause.UNAVAILABLE, f"{self._backend.packages[0]} does not start: {failure}") from None
        self.restart_clock()

    def stop(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def restart_clock(self) -> None:
        """Allow the requests from now on the whole time limit, together."""
        self._seconds_left = self._limits.seconds

    def run(self, sample: Arrays, outputs: Path) -> Arrays:
        """Run the loaded model on a sample."""
        names = self.ask(Cause.RUN, "run", names=sample.names, inputs=str(sample.path), outputs=str(outputs))
        size = outputs.stat().st_size
        limit = _share_of_memory(OUTPUT_MEMORY_SHARE)
        if limit is not None and size > limit:
            raise RunFailure(Cause.LIMIT, f"its outputs take {size // MIB:,} MiB, too much to compare")
        return Arrays(outputs, names)

    def ask(self, cause: Cause, action: str, **arguments: Any) -> Any:
        """Call a method of the backend. `cause` is that of the RunFailure if the method raises."""
        assert self._child is not None
        request = json.dumps({"action": action, **arguments}).encode()
        started = time.monotonic()
        try:
            reply = json.loads(self._child.ask(request, seconds=self._seconds_left))
        except ChildFailed as failure:
            self.stop()
            raise self._explain(failure) from None
        self._seconds_left -= time.monotonic() - started
        if "error" not in reply:
            return reply["result"]
        if tells_of_failed_allocation(reply["error"]):
            self.stop()
            raise self._limits.out_of_memory()
        if reply["system"]:
            cause = Cause.UNAVAILABLE
        message = reply["error"].replace(f"{self._folder}{os.sep}", "")
        raise RunFailure(cause, _NOISE.sub("", message[: 8 * MAX_MESSAGE_CHARACTERS]))

    def _explain(self, failure: ChildFailed) -> RunFailure:
        if failure.ending is Ending.TIMED_OUT:
            return self._limits.out_of_time()
        if failure.ending is Ending.OUT_OF_MEMORY:
            return self._limits.out_of_memory()
        if failure.ending is Ending.KILLED:
            return RunFailure(Cause.LIMIT, "the system killed the process, as it does when memory runs out")
        return RunFailure(Cause.CRASH, f"{self._backend.packages[0]} crashed with {failure}")
