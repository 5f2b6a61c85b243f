"""Name patterns, and the globs and regular expressions that users match names with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from fnmatch import translate
from time import process_time

from validator.system.errors import UsageError

# It starts with the digit and then looks behind it, which lets the engine skip ahead: three times faster.
_NUMBER = re.compile(r"[0-9](?<![^._/][0-9])[0-9]*+(?![^._/])")
# A sane expression takes microseconds for a name; one that backtracks without end takes years.
REGEX_SECONDS = 1.0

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
    """Like `glob_matcher`, but `lm_head` also covers `lm_head.weight`."""
    fits = glob_matcher(globs)
    return lambda name: fits(name) or ("." in name and fits(name.rpartition(".")[0]))


def node_matcher(pattern: str) -> Matcher:
    """A node name, a glob, or a regular expression that starts with a caret."""
    if not pattern.startswith("^"):
        return glob_matcher([pattern])
    import regex  # unlike `re`, it can be stopped

    # regex unrolls counted repeats as it compiles, so nested ones multiply into gigabytes.
    size = 1
    for count in re.findall(r"\{\s*([0-9]+)", pattern):
        size *= max(1, int(count[:9]))
    if size > 100_000:
        raise UsageError(f"The regular expression {pattern!r} in nodes_to_exclude repeats too often; simplify it.")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise UsageError(f"{pattern!r} in nodes_to_exclude is not a regular expression: {error}.") from None
    spent = 0.0

    def fits(name: str) -> bool:
        # The budget covers all names together, and grows by far more per name than a sane match takes.
        nonlocal spent
        start = process_time()
        try:
            found = compiled.match(name, timeout=max(REGEX_SECONDS - spent, 1e-3))
        except TimeoutError:
            found, spent = None, float("inf")
        spent = max(0.0, spent + process_time() - start - 1e-4)
        if spent > REGEX_SECONDS:
            raise UsageError(f"The regular expression {pattern!r} in nodes_to_exclude takes too long; simplify it.")
        return found is not None

    return fits
