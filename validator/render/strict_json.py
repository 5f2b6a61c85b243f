"""JSON as text."""

from __future__ import annotations

import json
from typing import Any

# A list longer than this gets a line for each item, which keeps a table of 100,000 tensors small and quick to write.
LONG_LIST = 100
_INDENT = "  "
_on_one_line = json.JSONEncoder(allow_nan=False).encode


def json_text(value: Any) -> str:
    """Write strict JSON in printable ASCII, which is safe on a terminal and in a workflow's log."""
    # GitHub's runner takes `##[` anywhere in a line for a command. In JSON it can only stand inside a string.
    return _indented(value, "\n").replace("##[", "##\\u005b") + "\n"


def _indented(value: Any, margin: str) -> str:
    if not (isinstance(value, dict | list) and value):
        return _on_one_line(value)
    inner = margin + _INDENT
    if isinstance(value, dict):
        members = (f"{inner}{_on_one_line(key)}: {_indented(item, inner)}" for key, item in value.items())
        return "{" + ",".join(members) + margin + "}"
    if len(value) > LONG_LIST:
        items = (inner + _on_one_line(item) for item in value)
    else:
        items = (inner + _indented(item, inner) for item in value)
    return "[" + ",".join(items) + margin + "]"
