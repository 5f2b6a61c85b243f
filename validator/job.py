"""What a check is given: the two open models, their settings, and a way to report progress."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from validator.report import StepResult
from validator.settings import Pair, Settings


class Model(Protocol):
    """What code outside a format's package knows of an open model."""

    @property
    def path(self) -> Path: ...

    @property
    def data_paths(self) -> Collection[Path]:
        """The external data files or further shards that the model refers to, present or not."""

    @property
    def is_quantized(self) -> bool:
        """It holds quantized operators or tensors. Half precision alone does not count."""

    def close(self) -> None: ...


Kept = TypeVar("Kept")
Quantized_co = TypeVar("Quantized_co", bound=Model, covariant=True)
Source_co = TypeVar("Source_co", bound=Model, covariant=True)

Progress = Callable[[str, float], None]
"""Told what is being done and the share of it that is finished. It may be called from any thread."""

DataPathsOf = Callable[[Path, Path], Collection[Path] | None]
"""Given a model of any format and the workspace, lists the model's further files; None if it cannot be read."""


def quiet(what: str, done: float) -> None:
    """The progress callback of a caller who shows none."""


def heartbeat(say: Callable[[str], None], seconds: float) -> Progress:
    """Make progress for a log: a line every so many seconds, and none on a short run."""
    last = time.monotonic()

    def note(what: str, done: float) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            say(f"{what} ({done:.0%})")

    return note


class Shared(ExitStack):
    """What the jobs of one source have in common, such as its outputs. It is closed after the last of them."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        if key not in self._made:
            self._made[key] = make()
        made: Kept = self._made[key]
        return made


@dataclass(frozen=True)
class Job(Generic[Quantized_co, Source_co]):
    pair: Pair
    quantized: Quantized_co
    source: Source_co | None
    """None if there is no readable source, or if this check does not know the source's format."""
    data_paths_of: DataPathsOf
    earlier: tuple[StepResult, ...] = ()
    """The steps that already ran, before any severity was overridden."""
    progress: Progress = quiet
    shared: Shared = field(default_factory=Shared)

    @property
    def settings(self) -> Settings:
        return self.pair.settings

    @property
    def reference(self) -> Source_co:
        """The source, for a step that the registry says needs one."""
        assert self.source is not None
        return self.source

    def without_source(self) -> Job[Quantized_co, Quantized_co]:
        """The same job, for a check that would know only a source of the model's own format."""
        return Job(self.pair, self.quantized, None, self.data_paths_of, self.earlier, self.progress, self.shared)
