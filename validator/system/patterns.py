"""Name patterns, and the globs and regular expressions that users match names with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fnmatch import translate
from math import prod
from time import process_time

from validator.system.errors import UsageError

# It starts with the digit and then looks behind it, which lets the engine skip ahead: three times faster.
_NUMBER = re.compile(r"[0-9](?<![^._/][0-9])[0-9]*+(?![^._/])")
# A sane expression takes microseconds for a name; one that backtracks without end takes years.
REGEX_SECONDS = 1.0
# What each name adds to that budget, so that a large model does not use it up.
REGEX_SECONDS_PER_NAME = 1e-4
MAX_REGEX_REPEATS = 100_000

Matcher = Callable[[str], bool]


def name_pattern(name: str) -> str:
    """Replace each all-digit segment with a star: `layer.3.Conv_12` gives `layer.*.Conv_*`."""
    return _NUMBER.sub("*", name)


def glob_matcher(globs: Iterable[str]) -> Matcher:
    """Match a name that equals or fits any glob. fnmatch's atomic groups keep the time polynomial."""
    literal = frozenset(globs)
    wild = sorted(glob for glob in literal if any(char in glob for char in "*?["))
    if not wild:
        return literal.__contains__
    fits = re.compile("|".join(translate(glob) for glob in wild)).match
    return lambda name: name in literal or fits(name) is not None


def tensor_matcher(globs: Iterable[str]) -> Matcher:
    """Match as `glob_matcher` does, but `lm_head` also covers `lm_head.weight`."""
    fits = glob_matcher(globs)
    return lambda name: fits(name) or ("." in name and fits(name.rpartition(".")[0]))


def node_matcher(pattern: str) -> Matcher:
    """Match by a node name, a glob, or a regular expression that starts with a caret."""
    if pattern.startswith("^"):
        return _TimedExpression(pattern).fits
    return glob_matcher([pattern])


class _TimedExpression:
    """A user's regular expression, with one budget of time for all the names that it is tried on."""

    def __init__(self, pattern: str) -> None:
        import regex  # unlike `re`, it can be stopped

        self._pattern = pattern
        self._spent = 0.0
        # regex unrolls counted repeats as it compiles, so nested ones multiply into gigabytes.
        repeats = [max(1, int(count[:9])) for count in re.findall(r"\{\s*([0-9]+)", pattern)]
        if prod(repeats) > MAX_REGEX_REPEATS:
            raise self._refusal("repeats too often")
        try:
            self._compiled = regex.compile(pattern)
        except (regex.error, RecursionError, OverflowError) as error:
            raise UsageError(f"{pattern!r} in nodes_to_exclude is not a regular expression: {error}.") from None

    def fits(self, name: str) -> bool:
        start = process_time()
        try:
            found = self._compiled.match(name, timeout=max(REGEX_SECONDS - self._spent, 1e-3))
        except TimeoutError:
            raise self._refusal("takes too long") from None
        self._spent = max(0.0, self._spent + process_time() - start - REGEX_SECONDS_PER_NAME)
        if self._spent > REGEX_SECONDS:
            raise self._refusal("takes too long")
        return found is not None

    def _refusal(self, fault: str) -> UsageError:
        return UsageError(f"The regular expression {self._pattern!r} in nodes_to_exclude {fault}; simplify it.")
