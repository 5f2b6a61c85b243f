"""How many threads are worth starting."""

import os


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # a container or `taskset` may allow fewer than the machine has
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
