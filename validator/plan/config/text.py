"""Turning a settings file into values, however its editor encoded it."""

from __future__ import annotations

import io
import json
import re
from pathlib import Path
from typing import Any

from validator.plan.config.table import Table
from validator.system.errors import ReadError, UsageError
from validator.system.files import resolve
from validator.system.limits import MAX_CONFIG_BYTES
from validator.system.paths import within

# The parsers of TOML and YAML are written in Python, and take seconds for each megabyte.
MAX_SLOW_CHARACTERS = 2**18
_PADDING = "\ufeff\x1a"  # what editors leave at the ends of a file
_BACKSLASHES = "write a path with / and any other backslash twice"
_DEEP_KEY = r"""(?m)(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){64}"""


def read_bytes(path: Path, workspace: Path) -> bytes:
    try:
        if within(path, workspace):
            resolve(path, path.parent, workspace)
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except ReadError as error:
        raise UsageError(f"{path.as_posix()} is not read: {error.message}.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path.as_posix()} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise UsageError(f"{path.as_posix()} is larger than {MAX_CONFIG_BYTES >> 20} MiB, the limit for settings.")
    return data


def decode(data: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().strip(_PADDING)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: the text is neither UTF-8 nor UTF-16; save it as UTF-8.") from None
    if text.startswith("version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer; run `git lfs pull`.")
    return text


def read_text(path: Path, workspace: Path) -> str:
    return decode(read_bytes(path, workspace), path.as_posix())


def _invalid(name: str, text: str, line: int, language: str, cause: object) -> UsageError:
    """Give the parser's own words, unless the line shows a slip of copying and pasting."""
    content = "".join(text.split("\n")[line - 1 : line])
    if content.lstrip().startswith("```"):
        cause = "remove the Markdown fence"
    elif "\u201c" in content or "\u201d" in content:
        cause = "it takes straight quotes, not curly ones"
    return UsageError(f"{name}, line {line}: this is not valid {language} ({cause}).")


def _limit_size(text: str, name: str) -> None:
    if len(text) > MAX_SLOW_CHARACTERS:
        raise UsageError(f"{name} is larger than {MAX_SLOW_CHARACTERS >> 10} KiB, the limit for TOML and YAML.")


def parse_json(text: str, name: str) -> Table:
    def unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(items)
        for key, value in items:
            if values[key] is not value and values[key] != value:
                first = Table({}, name, text).find(key)
                Table({}, name, text, first + len(key)).fail(key, "is given twice; keep one")
        return values

    if not text.strip():
        raise UsageError(f"{name} is empty.")
    try:
        values = json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise _invalid(name, text, error.lineno, "JSON", _json_cause(error)) from None
    except UsageError:
        raise
    except (RecursionError, ValueError):
        raise UsageError(f"{name} is nested too deeply, or holds a number that is too long.") from None
    if not isinstance(values, dict):
        raise UsageError(f"{name}, line 1: a JSON object is expected, in braces.")
    return Table(values, name, text)


def _json_cause(error: json.JSONDecodeError) -> str:
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos :]
    if "escape" in error.msg:
        return _BACKSLASHES
    if rest.startswith(("//", "/*", "#")):
        return "it allows no comments"
    if "trailing comma" in error.msg or (before.endswith(",") and rest.startswith(("]", "}"))):
        return "it allows no comma after the last item"
    if rest.startswith("'"):
        return 'it takes only double quotes, "'
    return f"{error.msg.removesuffix(' at').lower()} at column {error.colno}"


def parse_toml(text: str, name: str) -> Table:
    import tomllib

    _limit_size(text, name)
    # tomllib takes quadratic time in the parts of one dotted key.
    if deep := re.search(_DEEP_KEY, text):
        line = text.count("\n", 0, deep.end()) + 1
        raise UsageError(f"{name}, line {line}: the key is nested too deeply.")
    try:
        return Table(tomllib.loads(text), name, text)
    except tomllib.TOMLDecodeError as error:
        cause, _, where = str(error).rpartition(" (at ")
        found = re.match(r"line ([0-9]+)", where)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        if any(word in cause for word in ("'\\'", "hex value", "Escaped")):
            cause = _BACKSLASHES
        raise _invalid(name, text, line, "TOML", cause[:1].lower() + cause[1:]) from None
    except (RecursionError, ValueError):
        raise UsageError(f"{name} is nested too deeply, or holds a number that is too long.") from None


def parse_yaml(text: str, name: str, wanted: frozenset[str]) -> Table:
    """Read the `wanted` keys of the top two levels. Nothing else is built, so aliases and tags have no effect."""
    from validator.plan.config.yaml_keys import InvalidYaml, read_keys

    _limit_size(text, name)
    try:
        return Table(read_keys(text, name, wanted), name, text)
    except InvalidYaml as error:
        cause = _BACKSLASHES if error.in_double_quotes and "\\" in text else error.cause
        raise _invalid(name, text, error.line, "YAML", cause) from None
