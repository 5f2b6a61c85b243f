"""ONNX as the registry sees it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from validator.formats import Checks, Format
from validator.system.files import read_model_file

if TYPE_CHECKING:
    from validator.formats.onnx.file.model import OnnxModel
    from validator.formats.sketch import Sketch
    from validator.tensors.tensor import Tensor


def _recognizes(path: Path, head: bytes) -> bool:
    """Protobuf has no magic number, so any file may be ONNX. The registry asks this format last."""
    return True


def _open(path: Path, workspace: Path) -> OnnxModel:
    from validator.formats.onnx.file.reader import read_onnx

    return read_model_file(read_onnx, path, workspace)


def _checks() -> Checks[OnnxModel, OnnxModel]:
    from validator.formats.onnx.checks.table import CHECKS

    return CHECKS


def _tensors(model: OnnxModel) -> Iterable[Tensor]:
    return model.tensors


def _sketch(model: OnnxModel) -> Sketch:
    from validator.formats.onnx.sketch import sketch

    return sketch(model)


ONNX = Format("ONNX", _recognizes, _open, _checks, _sketch, _tensors)
