"""A progress bar on standard error, for terminals and long work only."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from validator.cli.streams import inert, is_terminal
from validator.job import Progress, quiet

# Shorter work is over before a bar could be read, and is spared the import of rich.
DELAY_SECONDS = 1.0
FRAME_SECONDS = 0.1


@contextmanager
def progress_display() -> Iterator[Progress]:
    if not is_terminal(sys.stderr):
        yield quiet
        return
    latest, finished = ("finding models", 0.0), threading.Event()

    def note(what: str, done: float) -> None:
        nonlocal latest
        latest = (what, done)

    def draw() -> None:
        if finished.wait(DELAY_SECONDS):
            return
        from rich import progress
        from rich.console import Console

        columns = (
            progress.SpinnerColumn("line"),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(20),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
        )
        console = Console(stderr=True)
        with progress.Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=1.0)
            while not finished.is_set():
                what, done = latest
                room = max(10, console.width - 40)
                # A task that reaches its total stops its clock for good, though the next step is still to come.
                bar.update(task, description=inert(what)[-room:], completed=min(done, 0.999), refresh=True)
                finished.wait(FRAME_SECONDS)

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield note
    finally:
        finished.set()
        thread.join()
