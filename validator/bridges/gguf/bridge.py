"""The bridge from a checkpoint to GGUF, as the registry sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from validator.bridges import Bridge
from validator.formats import Checks
from validator.formats.gguf.format import GGUF
from validator.formats.safetensors.format import SAFETENSORS

if TYPE_CHECKING:
    from validator.formats.gguf.file.reader import GgufModel
    from validator.formats.safetensors.file.checkpoint import Checkpoint


def _checks() -> Checks[GgufModel, Checkpoint]:
    from validator.bridges.gguf.table import CHECKS

    return CHECKS


CHECKPOINT_TO_GGUF = Bridge(GGUF, SAFETENSORS, _checks)
