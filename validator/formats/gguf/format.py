"""GGUF as the registry sees it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from validator.formats import Checks, Format
from validator.system.files import read_model_file

if TYPE_CHECKING:
    from validator.formats.gguf.file.reader import GgufModel


def _recognizes(path: Path, head: bytes) -> bool:
    return path.suffix.lower() == ".gguf" or head.startswith(b"GGUF")


def _open(path: Path, workspace: Path) -> GgufModel:
    from validator.formats.gguf.file.reader import read_gguf

    return read_model_file(read_gguf, path, workspace)


def _checks() -> Checks[GgufModel, GgufModel]:
    from validator.formats.gguf.checks.table import CHECKS

    return CHECKS


GGUF = Format("GGUF", _recognizes, _open, _checks)
