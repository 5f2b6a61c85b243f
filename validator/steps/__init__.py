"""What a step is, and the parts of each step that are the same for every format. A format's checks call these."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from validator.report import StepName
from validator.settings import Settings


def _never(settings: Settings) -> bool:
    return False


def _no_bounds(settings: Settings) -> list[str]:
    return []


class Step(NamedTuple):
    """When a step applies. What it does is up to each format."""

    name: StepName
    needs_source: bool = False
    is_essential: bool = False
    """Without it a pass says little, so it reports a source that is missing or cannot serve."""
    bounds: Callable[[Settings], list[str]] = _no_bounds
    """Names the user's bounds that it tests."""
    covers_float_models: bool = False
    """It also runs on a float model that nothing calls quantized."""
    is_requested: Callable[[Settings], bool] = _never
    """Whether the user asked for this very work, so that leaving it undone makes the run `partial`."""
    unless_requested: str | None = None
    """For a step that runs only on request: the reason to give when there was none."""
