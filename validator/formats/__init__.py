"""What a format offers. Each is a package here, with one `Format` that the registry lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from validator.job import Job, Model
from validator.report import StepName, StepResult

if TYPE_CHECKING:
    from validator.formats.sketch import Sketch
    from validator.tensors.tensor import Tensor

Quantized = TypeVar("Quantized", bound=Model)
Source = TypeVar("Source", bound=Model)

Check = Callable[[Job[Any, Any]], StepResult]
Checks = Mapping[StepName, Callable[[Job[Quantized, Source]], StepResult]]
"""The function that does each step's work. A step without an entry does not apply."""


class Purpose(Enum):
    """What a file is loaded as."""

    MODEL = auto()
    PROJECTOR = auto()
    """The vision or audio tower of a multimodal model, which llama.cpp calls mmproj."""
    ADAPTER = auto()


def _unknown(model: Model) -> None:
    return None


def _as_it_is(step: str, check: Check, job: Job[Model, Any]) -> StepResult:
    return check(job)


@dataclass(frozen=True, eq=False)
class Format(Generic[Quantized]):
    """A format's functions import its code when they are called, so that a run pays only for the formats it meets."""

    name: str
    """As messages spell it."""
    recognizes: Callable[[Path, bytes], bool]
    """Whether a path is a model of this format, given the first bytes of the file. A folder has none."""
    open: Callable[[Path, Path], Quantized]
    """Opens the model at a path inside a workspace without reading its weights, or raises ReadError."""
    checks: Callable[[], Checks[Quantized, Quantized]]
    sketch: Callable[[Quantized], Sketch]
    """Reads a few values of each tensor, by which a source is found when names fail. It may raise ReadError."""
    tensors: Callable[[Quantized], Iterable[Tensor]]
    """Lists what the model stores, so that the small tensors of a streamed one can be fetched together."""
    base_model: Callable[[Quantized], str | None] = _unknown
    """The id or the URL of the repository that the model says it was made from."""
    purpose: Callable[[Quantized], Purpose] = lambda model: Purpose.MODEL
    open_source: Callable[[Path, Path], Quantized] | None = None
    """Opens a model as the float weights that it stands for, if it may hold others. The default is `open`."""
    as_source: Callable[[str, Check, Job[Model, Quantized]], StepResult] = _as_it_is
    """Runs a step's check of a model of any format against a source of this one."""
    runs_after: Mapping[StepName, StepName] = field(default_factory=dict)
    """Steps that, given a source, wait for a later one because its result saves them reading."""
