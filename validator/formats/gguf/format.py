"""GGUF as the registry sees it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from validator.formats import Checks, Format, Purpose
from validator.report import StepName
from validator.system.files import read_model_file

if TYPE_CHECKING:
    from validator.formats.gguf.file.reader import GgufModel
    from validator.formats.sketch import Sketch
    from validator.tensors.tensor import Tensor


def _recognizes(path: Path, head: bytes) -> bool:
    return path.suffix.lower() == ".gguf" or head.startswith(b"GGUF")


def _open(path: Path, workspace: Path) -> GgufModel:
    from validator.formats.gguf.file.reader import read_gguf

    return read_model_file(read_gguf, path, workspace)


def _checks() -> Checks[GgufModel, GgufModel]:
    from validator.formats.gguf.checks.table import CHECKS

    return CHECKS


def _tensors(model: GgufModel) -> Iterable[Tensor]:
    return (tensor.data for tensor in model.tensors.values() if tensor.obstacle is None)


def _sketch(model: GgufModel) -> Sketch:
    from validator.formats.gguf.sketch import sketch

    return sketch(model)


def _base_model(model: GgufModel) -> str | None:
    if model.metadata is None:
        return None
    # The last key names the model that the source was tuned from, and is right only if it was not.
    keys = ("general.source.huggingface.repository", "general.source.repo_url", "general.base_model.0.repo_url")
    return next(filter(None, map(model.metadata.text, keys)), None)


def _purpose(model: GgufModel) -> Purpose:
    if model.is_adapter:
        return Purpose.ADAPTER
    return Purpose.PROJECTOR if model.is_projector else Purpose.MODEL


GGUF = Format(
    "GGUF",
    _recognizes,
    _open,
    _checks,
    _sketch,
    _tensors,
    _base_model,
    _purpose,
    runs_after={StepName.MD5: StepName.WEIGHTS, StepName.INVARIANTS: StepName.WEIGHTS},
)
