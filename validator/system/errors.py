"""The failures that are not bugs of ours: a wrong call, a file that cannot be read, and one that cannot be fetched."""

from __future__ import annotations

from enum import StrEnum


class UsageError(ValueError):
    """The call is wrong: a flag, a config file or a path. The message is one sentence that says which."""


class Damage(StrEnum):
    """Why a file or a tensor cannot be read."""

    UNREADABLE = "unreadable"
    EMPTY = "empty"
    LFS_POINTER = "lfs_pointer"
    HTML = "html"
    TRUNCATED = "truncated"
    MALFORMED = "malformed"
    LINK_ESCAPES = "link_escapes"
    LIMIT = "limit"
    DATA_MISSING = "data_missing"
    DATA_SHORT = "data_short"
    DATA_OUTSIDE = "data_outside"
    PAYLOAD_SIZE = "payload_size"


class ReadError(Exception):
    """A file or a tensor cannot be read. `file` is the file at fault, as the model or the user spells it."""

    def __init__(self, damage: Damage, message: str, file: str = "") -> None:
        super().__init__(message)
        self.damage = damage
        self.message = message
        self.file = file


class StreamError(Exception):
    """Bytes of a streamed file could not be fetched. That says nothing about the model, so no check catches it."""
