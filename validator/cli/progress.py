"""Progress on standard error, for long work only: a bar on a terminal, and elsewhere a line a minute."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from validator.cli.streams import inert, is_terminal, say
from validator.job import Progress, heartbeat

# Shorter work is over before a bar could be read, and is spared the import of rich.
DELAY_SECONDS = 1.0
LOG_SECONDS = 60
FRAME_SECONDS = 0.1
BAR_COLUMNS = 20
# For the spinner, the bar, the percentage and the clock.
FIXED_COLUMNS = BAR_COLUMNS + 20


@contextmanager
def progress_display() -> Iterator[Progress]:
    if not is_terminal(sys.stderr):
        yield heartbeat(say, LOG_SECONDS)
        return
    bar = _Bar()
    thread = threading.Thread(target=bar.draw_until_finished, daemon=True)
    thread.start()
    try:
        yield bar.note
    finally:
        bar.finished.set()
        thread.join()


class _Bar:
    def __init__(self) -> None:
        self.finished = threading.Event()
        self._latest = ("finding models", 0.0)

    def note(self, what: str, done: float) -> None:
        self._latest = (what, done)  # one assignment, as another thread reads it

    def draw_until_finished(self) -> None:
        if self.finished.wait(DELAY_SECONDS):
            return
        from rich import progress
        from rich.console import Console

        columns = (
            progress.SpinnerColumn("line"),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(BAR_COLUMNS),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
        )
        console = Console(stderr=True)
        with progress.Progress(*columns, console=console, auto_refresh=False, transient=True) as display:
            task = display.add_task("", total=1.0)
            while not self.finished.is_set():
                what, done = self._latest
                room = max(10, console.width - FIXED_COLUMNS)
                # A task that reaches its total stops its clock for good, though the next step is still to come.
                display.update(task, description=inert(what)[-room:], completed=min(done, 0.999), refresh=True)
                self.finished.wait(FRAME_SECONDS)
