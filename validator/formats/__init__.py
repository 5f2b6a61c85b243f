"""Readers. They describe a file and judge nothing."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Protocol

from validator.system.errors import ReadError
from validator.system.files import open_model_file


class Model(Protocol):
    """What the engine, pairing and the format-neutral steps know of an open model."""

    @property
    def format(self) -> str:
        """`onnx` or `gguf`."""

    @property
    def path(self) -> Path: ...

    @property
    def data_paths(self) -> Collection[Path]:
        """The external data files or further shards that the model refers to, present or not."""

    @property
    def is_quantized(self) -> bool:
        """It holds quantized operators or tensors. Half precision alone does not count."""

    def close(self) -> None: ...


def open_model(path: Path, workspace: Path = Path()) -> Model:
    """Open a model without reading its weights, or raise ReadError."""
    file = open_model_file(path, workspace)
    try:
        if path.suffix.lower() == ".gguf" or file.read(0, min(4, file.size)) == b"GGUF":
            from validator.formats.gguf.file.reader import read_gguf

            return read_gguf(file, path, workspace)
        from validator.formats.onnx.file.reader import read_onnx

        return read_onnx(file, path, workspace)
    except ReadError:
        file.close()
        raise


def data_paths_of(path: Path, workspace: Path) -> tuple[Path, ...] | None:
    """The further files that a model refers to, or None if it cannot be read."""
    try:
        with closing(open_model(path, workspace)) as model:
            return tuple(model.data_paths)
    except ReadError:
        return None
