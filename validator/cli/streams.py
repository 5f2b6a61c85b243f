"""Standard output, standard error and `--output`."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from validator.render import render
from validator.render.escape import inert_line, printable
from validator.report import Report
from validator.rules.catalogue import all_rules
from validator.system.errors import UsageError

MAX_LINE = 4000


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def inert(text: str) -> str:
    """Make one line in which no terminal escape or workflow command can take effect."""
    return inert_line(printable(text, MAX_LINE))


def say(line: str) -> None:
    """Print one line of diagnostics."""
    if sys.stderr is None:
        return
    try:
        print(inert(line), file=sys.stderr, flush=True)
    except OSError:
        abandon(sys.stderr)


def abandon(stream: TextIO) -> None:
    """Drop what a stream still buffers after a failed write, or it would fail again at exit and change the code."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def emit(text: str, output: str | None = None) -> None:
    """Write a command's result to standard output, or to the file `output`. Files and pipes get UTF-8."""
    if not text.endswith("\n"):
        text += "\n"
    try:
        if output is None or output == "-":
            _write_to_stdout(text)
        else:
            from validator.system.output import write_atomically

            write_atomically(Path(os.path.expanduser(output)), text)
    except OSError as error:
        abandon(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # a reader that has seen enough leaves the verdict alone
            raise UsageError(f"Standard output cannot be written: {error.strerror}.") from None


def _write_to_stdout(text: str) -> None:
    if sys.stdout is None:
        return
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    sys.stdout.write(text)
    sys.stdout.flush()


def show(report: Report, format_: str, output: str | None) -> None:
    """Emit a report. A terminal gets it in colour and at its own width."""
    if output in (None, "-") and is_terminal(sys.stdout):
        colour = not os.environ.get("NO_COLOR")
        emit(render(report, format_, rules=all_rules, colour=colour, width=_terminal_width()))
    else:
        emit(render(report, format_, rules=all_rules), output)


def _terminal_width() -> int | None:
    try:
        return os.get_terminal_size(sys.stdout.fileno()).columns or None
    except OSError:
        return None
