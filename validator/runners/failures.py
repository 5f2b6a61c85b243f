"""How a run can fail, and whose fault that is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

MAX_MESSAGE_CHARACTERS = 500


class Cause(Enum):
    UNAVAILABLE = auto()
    """A package, the custom operator library or room on disk cannot be had. No model is at fault."""
    LOAD = auto()
    RUN = auto()
    CRASH = auto()
    LIMIT = auto()


class RunFailure(Exception):
    """The message may quote the model, and is one printable line."""

    def __init__(self, cause: Cause, message: str) -> None:
        line = "".join(char if char.isprintable() else "?" for char in " ".join(message.split()))
        if len(line) > MAX_MESSAGE_CHARACTERS:
            line = f"{line[:MAX_MESSAGE_CHARACTERS]}..."
        super().__init__(line)
        self.cause = cause


class Blocked(Exception):
    """The models cannot be compared, and neither is shown to be at fault. The message says why."""


class ModelFailed(Exception):
    """One of the two models did not run to its end."""

    def __init__(self, message: str, cause: Cause, *, is_source: bool) -> None:
        super().__init__(message)
        self.cause = cause
        self.is_source = is_source


@contextmanager
def blaming(*, is_source: bool, input_advice: str = "") -> Iterator[None]:
    """Turn a RunFailure into ModelFailed or, where it shows no fault of a model, into Blocked.

    `input_advice` is added if the source rejects its inputs.
    """
    try:
        yield
    except RunFailure as failure:
        if failure.cause is Cause.UNAVAILABLE:
            raise Blocked(str(failure)) from None
        role = "source" if is_source else "quantized model"
        verb = {Cause.LOAD: "does not load", Cause.RUN: "fails to run"}.get(failure.cause, "cannot be run")
        message = f"the {role} {verb}: {failure}"
        if not is_source or failure.cause not in (Cause.LOAD, Cause.RUN):
            raise ModelFailed(message, failure.cause, is_source=is_source) from None
        raise Blocked(message + (input_advice if failure.cause is Cause.RUN else "")) from None
