"""JSON that comes with a model, parsed within limits."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from validator.system import limits
from validator.system.errors import Damage, ReadError
from validator.system.files import open_model_file

# The safetensors package's own limit for a header. The index of 300,000 tensors takes a third of it.
MAX_JSON_BYTES = 100_000_000
# Parsed, `[],` takes twenty times its size, so brackets and commas are counted first. A tensor's entry has nine.
MAX_JSON_VALUES = 4_000_000

JsonObject = dict[str, Any]


def parse_object(
    text: bytes | str, what: str, make_object: Callable[[list[tuple[str, Any]]], JsonObject] | None = None
) -> JsonObject:
    """Parse a JSON object, or raise ReadError. `what` names the text in messages."""
    limits.enforce(f"the number of values in {what}", _count_values(text), MAX_JSON_VALUES)
    try:
        document = json.loads(text, object_pairs_hook=make_object)
    except RecursionError:
        raise ReadError(Damage.LIMIT, f"{what} is nested too deeply") from None
    except ValueError as error:
        raise ReadError(Damage.MALFORMED, f"{what} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ReadError(Damage.MALFORMED, f"{what} is not a JSON object")
    return document


def _count_values(text: bytes | str) -> int:
    if isinstance(text, str):
        return sum(map(text.count, ",[{"))
    return sum(map(text.count, b",[{"))


def read_bytes(path: Path, workspace: Path, limit: int) -> bytes:
    with closing(open_model_file(path, workspace)) as file:
        limits.enforce("the file's size in bytes", file.size, limit)
        return file.read(0, file.size)


def read_object(path: Path, workspace: Path) -> JsonObject:
    """Read a file that holds one JSON object, or raise a ReadError that names the file."""
    try:
        return parse_object(read_bytes(path, workspace, MAX_JSON_BYTES), "the file")
    except ReadError as error:
        raise ReadError(error.damage, error.message, path.name) from None


def as_object(value: Any) -> Mapping[str, Any]:
    """Take a JSON value that should be an object. Anything else counts as an empty one."""
    return value if isinstance(value, Mapping) else {}


def as_list(value: Any) -> list[Any]:
    """Take a JSON value that should be a list. Anything else counts as an empty one."""
    return value if isinstance(value, list) else []
