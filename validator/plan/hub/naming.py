"""Reports name a model from the Hub by its address, never by its place in this machine's cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any


def replaced_throughout(value: Any, names: Mapping[str, str]) -> Any:
    """Copy a report, or any part of one, with each key of `names` replaced by its value wherever text holds it."""
    if type(value) is str:
        for old, new in names.items():
            value = value.replace(old, new)
        return value
    if is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: replaced_throughout(getattr(value, field.name), names) for field in fields(value)}
        return replace(value, **parts)
    if isinstance(value, dict):
        return {key: replaced_throughout(item, names) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(replaced_throughout(item, names) for item in value)
    return value
