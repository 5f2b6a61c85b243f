"""Fuzzes the compiled kernels under AddressSanitizer, and holds them to numpy. It needs GCC on Linux.

python -m fuzz.kernels SECONDS [FIRST_SEED]
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support import seeded_tensors as cases
from validator.kernels import build, library

SANITIZED = ["gcc", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def fuzz(folder, seconds, first_seed):
    builds = [library.load(wanted, folder) for wanted in ("", build.PORTABLE)]
    end = time.monotonic() + seconds
    unequal = 0
    for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first_seed)):
        rng = np.random.default_rng(seed)
        with cases.computing_with(None):
            name = cases.pick(rng, *cases.ENCODED, *cases.SEARCHED, *cases.GRIDS)
            compute = cases.tally_of if seed % 2 else cases.measures_of
            case = cases.block_plan(rng, name) if seed % 2 else cases.grid_pair(rng)
            expected = compute(case)
        for kernels in builds:
            with cases.computing_with(kernels):
                if differences := cases.differences(compute(case), expected):
                    unequal += 1
                    print(f"seed {seed}, {kernels.build}: {differences}", flush=True)
    print(f"{seed - first_seed + 1:,} tensors, each in both builds; {unequal} results differ from numpy's")
    return unequal > 0


def main(seconds, first_seed="0", folder=None):
    if folder:
        return fuzz(Path(folder), float(seconds), int(first_seed))
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        build.compile_kernels(Path(folder), SANITIZED)
        variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
        command = [sys.executable, "-m", "fuzz.kernels", seconds, first_seed, folder]
        return subprocess.run(command, env=os.environ | variables).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
