"""The pairs that are measured, each written once and kept under .bench/pairs. Delete a folder to have it rewritten."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import gguf_pair, onnx_pairs
from benchmarks.onnx_pairs import QUANTIZED, SOURCE, Design
from benchmarks.onnx_writer import MODEL

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / ".bench"


@dataclass(frozen=True)
class Pair:
    """The other paths are relative to `folder`, in which every command runs."""

    folder: Path
    source: str = f"{SOURCE}/{MODEL}"
    quantized: str = f"{QUANTIZED}/{MODEL}"
    count: int = 1

    def files(self) -> list[str]:
        paths = (path for side in (SOURCE, QUANTIZED) for path in (self.folder / side).rglob("*"))
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())


def onnx(folder: Path, design: Design) -> Pair:
    _write_once(folder, design, lambda: onnx_pairs.write_pair(folder, design))
    return Pair(folder)


def many(folder: Path, design: Design, count: int) -> Pair:
    """One source, and `count` copies of its quantization."""

    def write() -> None:
        onnx_pairs.write_pair(folder, design)
        original = (folder / QUANTIZED).rename(folder / "original")
        for index in range(count):
            shutil.copytree(original, folder / QUANTIZED / str(index))
        shutil.rmtree(original)

    _write_once(folder, (design, count), write)
    return Pair(folder, quantized=QUANTIZED, count=count)


def gguf(folder: Path, size_mb: int) -> Pair:
    pair = Pair(folder, f"{SOURCE}/model.gguf", f"{QUANTIZED}/model.gguf")

    def write() -> None:
        for written, name in zip(gguf_pair.write_pair(folder, size_mb), (pair.source, pair.quantized), strict=True):
            (folder / name).parent.mkdir()
            written.rename(folder / name)

    _write_once(folder, size_mb, write)
    return pair


def _write_once(folder: Path, recipe: object, write: Callable[[], None]) -> None:
    # The stamp comes last, so a pair that was interrupted is written again.
    stamp = folder / "recipe.txt"
    if stamp.exists() and stamp.read_text() == repr(recipe):
        return
    print(f"writing {folder}", file=sys.stderr)
    if folder.exists():
        shutil.rmtree(folder)
    write()
    stamp.write_text(repr(recipe))
