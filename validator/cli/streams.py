"""Standard output, standard error and `--output`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path

from validator.errors import UsageError


def say(line: str) -> None:
    """Print one line of diagnostics, in which no terminal escape or workflow command can take effect."""
    text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in line)
    text = text.replace("##[", "##\\[")
    if text.lstrip().startswith("::"):
        text = text.replace("::", "\\::", 1)
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def emit(text: str, output: str | None = None) -> None:
    """Write a command's result to standard output, or to the file `output`."""
    text = text if text.endswith("\n") else text + "\n"
    if output not in (None, "-"):
        from validator.output import write_atomically

        write_atomically(Path(output), text)
        return
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # What is still buffered would fail once more, noisily, as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader that has seen enough leaves the verdict alone
            raise UsageError(f"Standard output cannot be written: {error.strerror}.") from None
