"""What a step is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from validator.report import StepResult
from validator.settings import Pair, Settings

Model = TypeVar("Model")

Progress = Callable[[str, float], None]
"""Told what is being done and the share of it that is finished. It may be called from any thread."""


def quiet(what: str, done: float) -> None:
    """The progress callback of a caller who shows none."""


@dataclass(frozen=True)
class Job(Generic[Model]):
    pair: Pair
    quantized: Model
    source: Model | None
    earlier: tuple[StepResult, ...] = ()
    """The steps that already ran, before any severity was overridden."""
    progress: Progress = quiet

    @property
    def settings(self) -> Settings:
        return self.pair.settings

    @property
    def reference(self) -> Model:
        """The source, for a step that the registry says needs one."""
        assert self.source is not None
        return self.source
