"""Opens the data files."""

from __future__ import annotations

import json
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

DATA = Path(__file__).with_name("data")


@cache
def facts(name: str) -> dict[str, Any]:
    """Read `data/NAME.json`. The result is shared, so it must not be changed."""
    found: dict[str, Any] = json.loads((DATA / f"{name}.json").read_bytes())
    return found


@lru_cache(maxsize=256)
def fact(name: str, *path: str) -> Any:
    """Read one entry of `data/NAME.json`, or None. It must not be changed.

    Each entry starts a line, indented by its depth, so the hundreds that a run has no use for are never parsed.
    """
    text = (DATA / f"{name}.json").read_text(encoding="utf-8")
    start, stop = 0, len(text)
    for depth, key in enumerate(path, 1):
        label = f"\n{' ' * depth}{json.dumps(key)}:"
        if (found := text.find(label, start, stop)) < 0:
            return None
        start = found + len(label)
        stop = text.find(f"\n{' ' * depth}}}", start)
    return json.JSONDecoder().raw_decode(text, start)[0]
