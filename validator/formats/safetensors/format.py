"""Checkpoints as the registry sees them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from validator.formats import Check, Checks, Format
from validator.formats.safetensors.file import names
from validator.report import StepName

if TYPE_CHECKING:
    from validator.formats.safetensors.file.checkpoint import Checkpoint
    from validator.formats.sketch import Sketch
    from validator.job import Job, Model
    from validator.report import StepResult
    from validator.tensors.tensor import Tensor

# An ONNX file starts with its ir_version, and may be called model.bin.
_ONNX_START = b"\x08"


def _recognizes(path: Path, head: bytes) -> bool:
    """Claim every folder, a checkpoint's own files, and pickles, which `open` refuses with advice."""
    if names.is_pickle(path.name) and not head.startswith(_ONNX_START):
        return True
    is_part = names.is_weights(path.name) or names.is_index(path.name) or path.name == names.CONFIG
    return is_part or path.is_dir()


def _open(path: Path, workspace: Path) -> Checkpoint:
    from validator.formats.safetensors.file.checkpoint import read_checkpoint

    return read_checkpoint(path, workspace)


def _open_source(path: Path, workspace: Path) -> Checkpoint:
    from validator.formats.safetensors.source import open_source

    return open_source(path, workspace)


def _as_source(step: str, check: Check, job: Job[Model, Checkpoint]) -> StepResult:
    from validator.formats.safetensors.checks import as_source

    return as_source.run(step, check, job)


def _checks() -> Checks[Checkpoint, Checkpoint]:
    from validator.formats.safetensors.checks.table import CHECKS

    return CHECKS


def _tensors(model: Checkpoint) -> Iterable[Tensor]:
    return (tensor for header in model.headers for tensor in header.tensors.values())


def _sketch(model: Checkpoint) -> Sketch:
    from validator.formats.safetensors.sketch import sketch

    return sketch(model)


SAFETENSORS = Format(
    "safetensors",
    _recognizes,
    _open,
    _checks,
    _sketch,
    _tensors,
    open_source=_open_source,
    as_source=_as_source,
    runs_after={StepName.MD5: StepName.WEIGHTS},
)
