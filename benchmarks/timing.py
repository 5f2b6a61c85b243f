"""What whole commands cost, in alternating runs."""

from __future__ import annotations

import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

LAUNCH = (sys.executable, "-I", "-S", str(Path(__file__).with_name("launch.py")))


class RunError(Exception):
    """A command failed or did not do its work, so its figures mean nothing."""


@dataclass(frozen=True)
class Job:
    """Commands whose times add up. `verify` gets the output of each; without it, the output is discarded."""

    folder: Path
    commands: Sequence[Sequence[str]]
    verify: Callable[[str], None] | None = None
    cores: int = 0
    """How many cores the commands may use; 0 for all."""
    exit_code: int = 0


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    peak_mib: float


def alternate(runs: int, *jobs: Job) -> list[Cost]:
    """Give each job's median cost. Taking turns spreads a machine's slow spells over all of them."""
    rounds = [[run(job) for job in jobs] for _ in range(runs)]
    return [
        Cost(median(c.cpu for c in costs), median(c.wall for c in costs), median(c.peak_mib for c in costs))
        for costs in zip(*rounds, strict=True)
    ]


def run(job: Job) -> Cost:
    costs = [_run_command(job, command) for command in job.commands]
    return Cost(sum(c.cpu for c in costs), sum(c.wall for c in costs), max(c.peak_mib for c in costs))


def _run_command(job: Job, command: Sequence[str]) -> Cost:
    with TemporaryDirectory() as scratch:
        figures = Path(scratch, "figures")
        launch = [*LAUNCH, str(figures), str(job.cores), *command]
        output = execute(launch, job.folder, keep_output=job.verify is not None, exit_code=job.exit_code)
        if job.verify:
            job.verify(output)
        return Cost(*map(float, figures.read_text().split()))


def execute(command: Sequence[str], folder: Path, *, keep_output: bool = True, exit_code: int = 0) -> str:
    stdout = subprocess.PIPE if keep_output else subprocess.DEVNULL
    done = subprocess.run(command, cwd=folder, stdout=stdout, stderr=subprocess.PIPE, text=True)
    if done.returncode != exit_code:
        said = f"{(done.stdout or '')[:2000]}{done.stderr[-2000:]}"
        raise RunError(f"exit {done.returncode} from {shlex.join(command)} in {folder}\n{said}")
    return done.stdout
