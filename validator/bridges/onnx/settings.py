"""Settings that each tower of a model may have for itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from validator.system.documents import as_list


def numbers_under(word: str, values: Mapping[str, Any]) -> set[float]:
    """Collect the numbers of all keys that contain a word, with those of each tower's own config."""
    sections = [values, *(value for value in values.values() if isinstance(value, Mapping))]
    return {
        number
        for section in sections
        for key, value in section.items()
        if word in key
        for number in as_list(value) or [value]
        if type(number) in (int, float) and 0 <= number < 2**63
    }
