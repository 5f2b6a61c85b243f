"""What the child processes that run native code are given."""

from __future__ import annotations

import os

# What the interpreter and the dynamic loader need to start. Nothing else is passed on: tokens have many names.
_INHERITED = ("PATH", "SYSTEMROOT", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH")


def child_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}
