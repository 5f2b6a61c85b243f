"""Typed access to a quantization config, which is untrusted JSON, and the ways in which it names modules."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from validator.system.errors import UsageError
from validator.system.patterns import Matcher, glob_matcher, node_matcher

Value = TypeVar("Value")

# Expressions that are tried one after another for each module. Real configs have a handful; plain names do not count.
MAX_EXPRESSIONS = 1_000
# No size in a config comes near this, and below it numpy's arithmetic on indices is safe.
MAX_NUMBER = 2**31
MAX_SHOWN = 80
# Module paths have fewer than ten parts. The limit keeps the search for a part of one linear.
MAX_PATH_PARTS = 32

_PLAIN_NAME = re.compile(r"[\w.]*")


class ConfigError(Exception):
    """A value that no loader accepts."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key
        self.message = message


def shown(value: object) -> str:
    """Spell a JSON value for a message, briefly."""
    if isinstance(value, Mapping):
        return "an object"
    if isinstance(value, list):
        return f"a list of {len(value):,}"
    return json.dumps(value)[:MAX_SHOWN]


@dataclass(frozen=True)
class Section:
    """A JSON object. Its getters read null as absent, and raise ConfigError for a value of another type."""

    values: Mapping[str, Any]
    path: str = "quantization_config"

    def __bool__(self) -> bool:
        return bool(self.values)

    def has(self, key: str) -> bool:
        """Tell whether the key holds anything: null, false and empty values do not count."""
        return bool(self.values.get(key))

    def error(self, key: str, expected: str) -> ConfigError:
        found = shown(self.values[key]) if key in self.values else "absent"
        return ConfigError(f"{self.path}.{key}", f"it is {found}, but must be {expected}")

    def _get(self, key: str, kind: type[Value], expected: str, default: Value | None) -> Value:
        value = self.values.get(key)
        if value is None:
            value = default
        if type(value) is not kind:
            raise self.error(key, expected)
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, str, "text", default)

    def word(self, key: str, default: str | None = None) -> str:
        """Read the name of an option, which loaders take in any letter case."""
        return self.text(key, default).lower()[:MAX_SHOWN]

    def flag(self, key: str, *, default: bool) -> bool:
        return self._get(key, bool, "true or false", default)

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = MAX_NUMBER) -> int:
        value = self._get(key, int, "a whole number", default)
        if not low <= value <= high:
            raise self.error(key, f"between {low} and {high:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= MAX_NUMBER:
            raise self.error(key, "a number")
        return value

    def group_size(self, key: str = "group_size", default: int | None = None) -> int | None:
        """Read how many weights of a row share a scale. -1, for the whole row, gives None."""
        if self.values.get(key) == -1:
            return None
        return self.integer(key, default)

    def items(self, key: str) -> list[Any]:
        return self._get(key, list, "a list", [])

    def texts(self, key: str) -> list[str]:
        items = self.items(key)
        if not all(isinstance(item, str) for item in items):
            raise self.error(key, "a list of names")
        return items

    def sizes(self, key: str) -> tuple[int, ...]:
        items = self.items(key)
        if not all(type(item) is int and 0 < item <= MAX_NUMBER for item in items):
            raise self.error(key, "a list of positive whole numbers")
        return tuple(items)

    def block(self, key: str) -> tuple[int, ...]:
        """Read the rows and columns of a block."""
        sizes = self.sizes(key)
        if len(sizes) != 2:
            raise self.error(key, "a list of two sizes")
        return sizes

    def section(self, key: str) -> Section:
        return Section(self._get(key, dict, "an object", {}), f"{self.path}.{key}")

    def sections(self, key: str) -> dict[str, Section]:
        outer = self.section(key)
        return {name: outer.section(name) for name in outer.values}

    def overlaid(self, other: Section) -> Section:
        """Apply a layer's own settings. Lists and objects, which can be large, are left behind."""
        scalars = {key: self.values[key] for key in _LAYER_SETTINGS if key in self.values}
        return Section({**scalars, **other.values}, other.path)


_LAYER_SETTINGS = ("bits", "group_size", "sym", "desc_act", "data_type", "mode", "pack_dtype")


def expression_matcher(expressions: Collection[str], key: str) -> Matcher:
    """Match names that start with any of a config's regular expressions, within a bounded time."""
    if not expressions:
        return lambda name: False
    error = ConfigError(key, "a regular expression in it is not valid, or takes too long to match")
    try:
        fits = node_matcher("^(?:" + "|".join(f"(?:{each})" for each in expressions) + ")")
    except UsageError:
        raise error from None

    def matches(name: str) -> bool:
        try:
            return fits(name)
        except UsageError:
            raise error from None

    return matches


class NameTable(Generic[Value]):
    """Settings by module: an exact name wins, and then the first regular expression that matches."""

    def __init__(self, exact: Mapping[str, Value], expressions: Mapping[str, Value], key: str) -> None:
        if len(expressions) > MAX_EXPRESSIONS:
            raise ConfigError(key, f"it has {len(expressions):,} patterns, above the limit of {MAX_EXPRESSIONS:,}")
        self._exact = exact
        self._matches_any = expression_matcher(expressions, key)
        self._rules = [(expression_matcher([each], key), value) for each, value in expressions.items()]

    @classmethod
    def of(cls, entries: Mapping[str, Value], as_expression: Callable[[str], str], key: str) -> NameTable[Value]:
        """Build from keys that are either plain module names or patterns."""
        patterns = {as_expression(name): value for name, value in entries.items() if not _PLAIN_NAME.fullmatch(name)}
        return cls(entries, patterns, key)

    def get(self, name: str) -> Value | None:
        if name in self._exact:
            return self._exact[name]
        if not self._matches_any(name):
            return None
        return next((value for matches, value in self._rules if matches(name)), None)


def path_pieces(name: str) -> list[str]:
    """List a module's name, its parents, its endings and its single parts, each cut at dots."""
    parts = name.split(".", MAX_PATH_PARTS)
    endings = [".".join(parts[start:]) for start in range(len(parts))]
    parents = [".".join(parts[:stop]) for stop in range(1, len(parts))]
    return [*endings, *parents, *parts]


class SkipList:
    """A list such as `modules_to_not_convert`. Loaders disagree on what an entry covers, so there are two tests."""

    def __init__(self, entries: Iterable[str], key: str) -> None:
        self.key = key
        self.entries = tuple(entries)
        self._names = frozenset(self.entries)
        self._prefixes = tuple(entry for entry in self.entries if entry.endswith("."))
        patterns = [entry for entry in self.entries if not _PLAIN_NAME.fullmatch(entry)]
        if len(patterns) > MAX_EXPRESSIONS:
            raise ConfigError(key, f"it has {len(patterns):,} patterns, above the limit of {MAX_EXPRESSIONS:,}")
        # transformers matches from the start of a name to the end of one of its parts.
        expressions = [rf"(?:{entry})(?:(?<=\.)|(?=\.|$))" for entry in patterns if _is_expression(entry)]
        self._fits_expression = expression_matcher(expressions, key)
        self._fits_glob = glob_matcher(f"{entry}*" for entry in patterns)

    def surely_covers(self, name: str) -> bool:
        """An entry is the module's name, a parent of it, whole parts of it, or a regular expression for it."""
        if not self._names:
            return False
        return (
            not self._names.isdisjoint(path_pieces(name))
            or name.startswith(self._prefixes)
            or self._fits_expression(name)
        )

    def may_cover(self, name: str) -> bool:
        """Some loader would skip it: vLLM looks for an entry anywhere in the name, and others take globs."""
        return self.surely_covers(name) or self._fits_glob(name) or self.names(name)

    def names(self, name: str) -> bool:
        return name in self._names or any(entry in name for entry in self.entries[:MAX_EXPRESSIONS])


def _is_expression(entry: str) -> bool:
    """A glob such as `*.gate` is no regular expression."""
    try:
        expression_matcher([entry], "")
    except ConfigError:
        return False
    return True
