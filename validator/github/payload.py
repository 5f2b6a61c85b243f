"""JSON from GitHub's API or the runner, in which any key may be absent or hold anything."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Payload:
    """A JSON value. Asking for what it does not hold gives an empty answer, never an error."""

    def __init__(self, value: Any = None) -> None:
        self._value = value

    def __getitem__(self, key: str) -> Payload:
        return Payload(self._value.get(key) if isinstance(self._value, Mapping) else None)

    @property
    def text(self) -> str:
        return self._value if isinstance(self._value, str) else ""

    @property
    def integer(self) -> int | None:
        return self._value if type(self._value) is int else None

    @property
    def is_true(self) -> bool:
        return self._value is True

    @property
    def is_list(self) -> bool:
        return isinstance(self._value, list)

    @property
    def items(self) -> list[Payload]:
        return [Payload(item) for item in self._value] if self.is_list else []
