"""Runs a template or a tokenizer's patterns, which come from a pull request, in a child process with limits."""

from __future__ import annotations

import json
from typing import Any

from validator.report.words import plural
from validator.system.children import Child, ChildFailed, Ending, Program
from validator.text import worker

# With its imports, the largest published template takes an eighth of this for all sample conversations.
CPU_SECONDS = 2.0
# `tokenizers` loads a vocabulary at about 10 MB a second.
CPU_SECONDS_PER_BYTE = 5e-7
# Only for a system without a timer of processor time, or a child that waits.
WALL_SECONDS_PER_CPU_SECOND = 30
MEMORY_BYTES = 512 * 2**20
MEMORY_PER_BYTE = 100
_PROGRAM_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}


class TextError(Exception):
    """A text could not be encoded or rendered. The message says why, and may quote the model."""


class ChildUnavailable(TextError):
    """The fault is the machine's, not the model's."""


def ask(task: str, **arguments: Any) -> Any:
    """Run one of the worker's tasks, or raise TextError."""
    try:
        encoded = json.dumps(arguments).encode()
    except RecursionError:
        raise TextError("it is nested too deeply") from None
    seconds = CPU_SECONDS + len(encoded) * CPU_SECONDS_PER_BYTE
    memory = MEMORY_BYTES + len(encoded) * MEMORY_PER_BYTE
    head = f'{{"name": "{task}", "cpu_seconds": {seconds}, "arguments": '.encode()
    program = Program(worker, uses_packages=True, environment=_PROGRAM_ENVIRONMENT, memory_bytes=memory)
    try:
        with Child(program) as child:
            reply = json.loads(child.ask(head, encoded, b"}", seconds=seconds * WALL_SECONDS_PER_CPU_SECOND))
    except ChildFailed as failure:
        if failure.ending in (Ending.NOT_STARTED, Ending.KILLED):
            raise ChildUnavailable(f"the child process failed ({failure})") from None
        if failure.ending is Ending.TIMED_OUT or failure.status == "SIGPROF":
            raise TextError(f"it takes more than {plural(round(seconds), 'second')}") from None
        if failure.ending is Ending.OUT_OF_MEMORY or "memory allocation of" in failure.last_words:
            raise TextError(f"it takes more than {memory // 2**20:,} MiB") from None
        raise TextError(f"it crashes the process ({failure.status})") from None
    if "missing" in reply:
        raise ChildUnavailable(reply["missing"])
    if "failure" in reply:
        raise TextError(reply["failure"])
    return reply["result"]
