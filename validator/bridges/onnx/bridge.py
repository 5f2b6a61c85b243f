"""The bridge from a checkpoint to ONNX, as the registry sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from validator.bridges import Bridge
from validator.formats import Checks
from validator.formats.onnx.format import ONNX
from validator.formats.safetensors.format import SAFETENSORS

if TYPE_CHECKING:
    from validator.formats.onnx.file.model import OnnxModel
    from validator.formats.safetensors.file.checkpoint import Checkpoint


def _checks() -> Checks[OnnxModel, Checkpoint]:
    from validator.bridges.onnx.table import CHECKS

    return CHECKS


CHECKPOINT_TO_ONNX = Bridge(ONNX, SAFETENSORS, _checks)
