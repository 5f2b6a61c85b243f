"""Run a command, and write its CPU seconds, wall seconds and peak MiB to a file.

    python -I -S launch.py FIGURES CORES COMMAND...

Linux starts a process's peak RSS at that of the process that spawned it. This one stands in between, at under 10 MiB.
"""

import os
import sys
import time

if __name__ == "__main__":
    figures, cores, *command = sys.argv[1:]
    if int(cores):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    wall = time.perf_counter() - start
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    with open(figures, "w") as file:
        print(usage.ru_utime + usage.ru_stime, wall, peak, file=file)
    sys.exit(os.waitstatus_to_exitcode(status))
