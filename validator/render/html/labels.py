"""Shortens names that stand side by side to what tells them apart."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from itertools import takewhile

_WORD_EDGES = re.compile(r"(?<=[/_.-])|(?=[/_.-])")
_PATH_STEPS = re.compile(r"(?<=[./])")


def distinct_parts(paths: Sequence[str]) -> list[str]:
    """Cut the words that all paths start and end with: `onnx/model_q4.onnx` becomes `q4`."""
    split = [_WORD_EDGES.split(path) for path in paths]
    leading = len(_shared_start(split))
    trailing = len(_shared_start([words[::-1] for words in split]))
    middles = ["".join(words[leading : len(words) - trailing]).strip("/_.-") for words in split]
    return [middle or posixpath.basename(path) for middle, path in zip(middles, paths, strict=True)]


def without_shared_module(patterns: Sequence[str]) -> list[str]:
    """Cut the start that all numbered name patterns share, such as `/encoder/layer.*/`."""
    modules = [_PATH_STEPS.split(pattern)[:-1] for pattern in patterns if "*" in pattern]
    if len(modules) < 2:
        return list(patterns)
    shared = "".join(_shared_start(modules))
    return [pattern.removeprefix(shared) for pattern in patterns]


def _shared_start(names: Sequence[Sequence[str]]) -> list[str]:
    alike = takewhile(lambda words: len(set(words)) == 1, zip(*names, strict=False))
    return [words[0] for words in alike]
