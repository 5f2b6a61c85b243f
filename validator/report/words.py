"""Counts and lists as they stand in a sentence."""

from __future__ import annotations

from collections.abc import Sequence


def plural(count: int, noun: str) -> str:
    """`1 tensor`, `2,048 tensors`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def and_more(text: str, others: int) -> str:
    """`conv1 and 9 more`, or the text alone if there are no others."""
    if others > 0:
        return f"{text} and {others:,} more"
    return text


def first_few(names: Sequence[str], limit: int = 3) -> str:
    """`a, b, c and 9 more`. A finding that says so gives all the names as its `related`."""
    return and_more(", ".join(names[:limit]), len(names) - limit)
