"""The program that every child process runs: it confines itself, loads a script, and answers requests with it.

It is started by path and imports only the standard library. The script defines `start(*arguments)`, which returns the
function that turns a request's bytes into the reply's. `children.py` is the other end.
Given arguments, it runs a native program instead.
"""

from __future__ import annotations

import json
import os
import runpy
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable
from typing import IO

OUT_OF_MEMORY_STATUS = 77
"""The exit status once the memory limit is passed, on systems that let the allocation itself succeed."""
WATCH_INTERVAL_SECONDS = 0.1
PR_SET_PDEATHSIG = 1
_LENGTH = struct.Struct("<Q")


def write_message(stream: IO[bytes], *parts: bytes | memoryview) -> None:
    """Write the parts as one message, after their total length."""
    stream.write(_LENGTH.pack(sum(memoryview(part).nbytes for part in parts)))
    for part in parts:
        stream.write(part)
    stream.flush()


def read_message(stream: IO[bytes]) -> bytes | None:
    """Read one message, or give None if the other end closed before it was whole."""
    head = stream.read(_LENGTH.size)
    if len(head) < _LENGTH.size:
        return None
    (length,) = _LENGTH.unpack(head)
    message = stream.read(length)
    if len(message) < length:
        return None
    return message


def _forbid_core_files() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _limit_memory(limit: int) -> None:
    if sys.platform == "linux":
        import resource

        # Unlike RLIMIT_AS, this leaves out libraries and address space that is only reserved.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if hard_limit != resource.RLIM_INFINITY:
            limit = min(limit, hard_limit)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    elif sys.platform == "darwin":
        threading.Thread(target=_exit_above, args=(limit,), daemon=True).start()


def _exit_above(limit: int) -> None:
    """Exit when the peak memory passes the limit. macOS accepts a resource limit on memory, and ignores it."""
    if sys.platform == "darwin":
        import resource

        while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss <= limit:
            time.sleep(WATCH_INTERVAL_SECONDS)
        os._exit(OUT_OF_MEMORY_STATUS)


def _exit_with_parent(parent: int) -> None:
    """Exit once the parent is gone. An idle child sees its pipe close, but a busy one does not read it."""
    while os.getppid() == parent:
        time.sleep(WATCH_INTERVAL_SECONDS)
    os._exit(1)


def _become(memory_bytes: str, *command: str) -> None:
    """On Linux: turn into a native program that keeps our limits, and is killed if the parent dies."""
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if int(memory_bytes):
        _limit_memory(int(memory_bytes))
    os.execv(command[0], command)


def main() -> None:
    # A terminal sends Ctrl-C to the whole group. The parent ends us, and must not take our exit for a crash.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _forbid_core_files()
    if sys.argv[1:]:
        _become(*sys.argv[1:])
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print must not pass for a reply

    greeting = read_message(requests)
    if greeting is None:
        return
    setup = json.loads(greeting)
    if sys.platform != "win32":  # there, the parent may be the launcher of a virtual environment
        threading.Thread(target=_exit_with_parent, args=(setup["parent"],), daemon=True).start()
    if setup["import_path"] is not None:
        sys.path[:] = setup["import_path"]
    try:
        answer: Callable[[bytes], bytes] = runpy.run_path(setup["script"])["start"](*setup["arguments"])
    except Exception as error:  # native libraries fail to load with exceptions of every kind
        write_message(replies, (str(error) or repr(error)).encode(errors="replace"))
        return
    if setup["memory_bytes"]:
        _limit_memory(setup["memory_bytes"])
    write_message(replies)

    while (request := read_message(requests)) is not None:
        write_message(replies, answer(request))


if __name__ == "__main__":
    main()
