"""Calls a function in a forked process, which inherits the imports and takes its side effects with it."""

from __future__ import annotations

import json
import os
import signal
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 300


class ChildError(Exception):
    """The last line of what the function raised."""


def forked(function: Callable[[], Any], log: Path) -> Any:
    """Give the function's result, which must be JSON. What it prints, and its traceback, go to `log`."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        signal.alarm(TIMEOUT_SECONDS)
        with log.open("a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        try:
            answer = {"result": function()}
        except BaseException as error:
            traceback.print_exc()
            answer = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]}
        with os.fdopen(writing, "w") as pipe:
            json.dump(answer, pipe)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        answer = json.loads(pipe.read() or '{"error": "the process died"}')
    os.waitpid(child, 0)
    if "error" in answer:
        raise ChildError(answer["error"])
    return answer["result"]
