"""Typed access to parsed settings, with errors that give the file, the line and the cause."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NoReturn

from validator.system.errors import UsageError
from validator.system.limits import MAX_NAME_LENGTH

# fnmatch scans the rest of a glob anew for each bracket.
MAX_BRACKETS = 32
# Compiling patterns takes seconds for each megabyte. Plain names cost nothing, and may be many more.
MAX_PATTERN_CHARACTERS = 32_768
MAX_PATH_LENGTH = 1024


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word[:100].strip().lower(), list(known), 1, cutoff)), None)


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """Give the end of a sentence about an unknown word."""
    if near := nearest(word, known):
        return f"did you mean `{near}`?"
    return otherwise


def out_of_range(value: float, low: float, high: float) -> str | None:
    """Say what `value` must be, if it is not."""
    is_finite = abs(value) < 1e300  # math.isfinite overflows on a huge integer
    if is_finite and low <= value <= high:
        return None
    if math.isfinite(high):
        return f"between {low:g} and {high:g}"
    if math.isfinite(low):
        return f"at least {low:g}"
    return "finite"


@dataclass(frozen=True)
class Table:
    """A mapping from a file. A key that is null counts as absent."""

    values: Mapping[str, Any]
    name: str
    text: str = ""
    start: int = 0
    index: int | None = None
    """Which table of a TOML array this is; the array's first header is at `start`."""

    def find(self, key: str) -> int:
        """Find where a key stands in the text. The parsers keep no positions, so this is a search."""
        start = self._own_start()
        assignment = re.compile(rf"""(?<![\w-]){re.escape(key[:200])}["']?[ \t]*[:=\].]""")
        for found in assignment.finditer(self.text, start):
            before_on_line = self.text[max(0, found.start() - 200) : found.start()].rpartition("\n")[2]
            if "#" not in before_on_line:
                return found.start()
        return start

    def _own_start(self) -> int:
        if not self.index:
            return self.start
        line_start = self.text.rfind("\n", 0, self.start) + 1
        headers = re.compile(r"(?m)^[ \t]*\[\[").finditer(self.text, line_start)
        return next((header.start() for header in islice(headers, self.index, None)), self.start)

    def where(self, key: str) -> str:
        if not self.text:
            return self.name
        line = self.text.count("\n", 0, self.find(key)) + 1
        return f"{self.name}, line {line}"

    def fail(self, key: str, cause: str) -> NoReturn:
        if not cause.endswith(("?", ".")):
            cause += "."
        raise UsageError(f"{self.where(key)}: `{key[:100]}` {cause}")

    def _wrong(self, key: str, expected: str) -> NoReturn:
        match self.values[key]:
            case Mapping():
                found = "a table"
            case list():
                found = "this list"
            case value:
                found = repr(value)[:60]
        self.fail(key, f"must be {expected}, not {found}")

    def allow(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known:
                self.fail(key, f"is not a known key; {suggestion(key, known, 'the keys are ' + ', '.join(known))}")

    def strings(self, key: str) -> tuple[str, ...]:
        """Read a list of strings, or one string that stands for a list of one."""
        items = _as_list(self.values.get(key))
        # Exporters number their tensors, and people leave the quotes off such names.
        if not all(isinstance(item, str) or type(item) is int for item in items):
            self._wrong(key, "a string or a list of strings")
        strings = tuple(str(item) for item in items if item != "")
        self.limit_patterns(key, strings)
        return strings

    def limit(self, key: str, what: str, found: int, limit: int) -> None:
        if found > limit:
            self.fail(key, f"has {found:,} {what}, above the limit of {limit:,}")

    def limit_patterns(self, key: str, strings: Collection[str]) -> None:
        patterns = [text for text in strings if re.search(r"^\^|[*?\[]", text)]
        self.limit(key, "characters in a name", max(map(len, strings), default=0), MAX_NAME_LENGTH)
        self.limit(key, "characters of patterns", sum(map(len, patterns)), MAX_PATTERN_CHARACTERS)
        self.limit(key, "brackets in a pattern", max((text.count("[") for text in patterns), default=0), MAX_BRACKETS)

    def paths(self, key: str) -> tuple[str, ...]:
        """Read paths or globs of paths, with forward slashes."""
        items = self.strings(key)
        for item in items:
            self.limit(key, "characters in a path", len(item), MAX_PATH_LENGTH)
            if re.search(r"[\x00-\x1f\ud800-\udfff]", item):
                self.fail(key, f"holds a control character, as a lone backslash makes one ({item!r}); write / instead")
        return tuple(item.strip().replace("\\", "/") for item in items if item.strip())

    def path(self, key: str) -> str | None:
        items = self.paths(key)
        if len(items) > 1:
            self._wrong(key, "one path")
        return next(iter(items), None)

    def flag(self, key: str) -> bool | None:
        value = self.values.get(key)
        if isinstance(value, str):
            value = {"true": True, "false": False}.get(value.strip().lower(), value)
        if value is not None and not isinstance(value, bool):
            self._wrong(key, "true or false")
        return value

    def number(self, key: str, low: float = -math.inf, high: float = math.inf) -> float | None:
        value = self.values.get(key)
        if value is None:
            return None
        if isinstance(value, str):
            value = _unquoted_number(value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            self._wrong(key, "a number")
        if expected := out_of_range(value, low, high):
            self._wrong(key, expected)
        return value

    def integer(self, key: str, low: float = -math.inf, high: float = math.inf) -> int | None:
        value = self.number(key, low, high)
        if value is None:
            return None
        if value != int(value):
            self._wrong(key, "a whole number")
        return int(value)

    def table(self, key: str) -> Table:
        value = self.values.get(key)
        if value is None:
            return Table({}, self.name)
        if not isinstance(value, Mapping):
            self._wrong(key, "a table of keys and values")
        return replace(self, values=value, start=self.find(key), index=None)

    def tables(self, key: str) -> list[Table]:
        items = _as_list(self.values.get(key))
        if not all(isinstance(item, Mapping) for item in items):
            self._wrong(key, f"a list of tables, each under [[{key}]]")
        start = self.find(key)
        return [replace(self, values=item, start=start, index=index) for index, item in enumerate(items)]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _unquoted_number(text: str) -> int | float | str:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text
