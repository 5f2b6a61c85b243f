"""Opens the data files."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any

DATA = Path(__file__).with_name("data")


@cache
def facts(name: str) -> dict[str, Any]:
    """Read `data/NAME.json`. The result is shared, so it must not be changed."""
    found: dict[str, Any] = json.loads((DATA / f"{name}.json").read_bytes())
    return found
