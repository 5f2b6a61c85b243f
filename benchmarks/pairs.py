"""The pairs that are measured. Each folder is written once and kept; delete it to have it written again."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import checkpoint_writer, gguf_writer, onnx_pairs, published
from benchmarks.llama import Llama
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
    """How many models `quantized` stands for."""
    imatrix: str | None = None

    def files(self) -> list[str]:
        """List all files of both sides. Each side has a folder to itself."""
        sides = [self.folder / Path(side).parts[0] for side in (self.source, self.quantized)]
        paths = [path for side in sides for path in side.rglob("*") if path.is_file()]
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)


@dataclass(frozen=True)
class Store:
    """Writes pairs below a folder. Rows that have the same source share it."""

    folder: Path

    def onnx(self, name: str, design: Design) -> Pair:
        self._write_once(name, design, lambda folder: onnx_pairs.write_pair(folder, design))
        return Pair(self.folder / name)

    def many(self, design: Design, count: int) -> Pair:
        """Write one source, and `count` copies of its quantization."""

        def write(folder: Path) -> None:
            onnx_pairs.write_pair(folder, design)
            original = (folder / QUANTIZED).rename(folder / "original")
            for index in range(count):
                shutil.copytree(original, folder / QUANTIZED / str(index))
            shutil.rmtree(original)

        self._write_once("many", (design, count), write)
        return Pair(self.folder / "many", quantized=QUANTIZED, count=count)

    def published(self, name: str, model: published.Published) -> Pair:
        self._write_once(name, model, lambda folder: published.write_pair(folder, model))
        return Pair(self.folder / name)

    def gguf(self, model: Llama, preset: str, *, with_imatrix: bool = False) -> Pair:
        source = self._gguf_file(gguf_writer.Recipe(model))
        quantized = self._gguf_file(gguf_writer.Recipe(model, preset, with_imatrix=with_imatrix))
        if not with_imatrix:
            return Pair(self.folder, source, quantized)
        self._write_once("imatrix", model, lambda folder: gguf_writer.write_imatrix(folder / "imatrix.gguf", model))
        return Pair(self.folder, source, quantized, imatrix="imatrix/imatrix.gguf")

    def flawed_gguf(self, recipe: gguf_writer.Recipe) -> Pair:
        return Pair(self.folder, self._gguf_file(gguf_writer.Recipe(recipe.model)), self._gguf_file(recipe))

    def checkpoint_to_gguf(self, model: Llama, preset: str) -> Pair:
        quantized = self._gguf_file(gguf_writer.Recipe(model, preset, from_bfloat16=True))
        return Pair(self.folder, self._checkpoint(model, "BF16"), quantized)

    def checkpoint(self, model: Llama, scheme: checkpoint_writer.Scheme) -> Pair:
        return Pair(self.folder, self._checkpoint(model, "BF16"), self._checkpoint(model, scheme))

    def _checkpoint(self, model: Llama, scheme: checkpoint_writer.Scheme) -> str:
        name = f"checkpoint-{model.layers}x{model.hidden}-{scheme}"
        recipe = checkpoint_writer.Recipe(model, scheme)
        self._write_once(name, recipe, lambda folder: checkpoint_writer.write_checkpoint(folder, recipe))
        return name

    def _gguf_file(self, recipe: gguf_writer.Recipe) -> str:
        name = f"gguf-{recipe.preset}"
        if recipe.with_imatrix:
            name += "-imatrix"
        if recipe.flaw:
            name += f"-{recipe.flaw}"
        if recipe.from_bfloat16:
            name += "-from-BF16"
        self._write_once(name, recipe, lambda folder: gguf_writer.write_model(folder / "model.gguf", recipe))
        return f"{name}/model.gguf"

    def _write_once(self, name: str, recipe: object, write: Callable[[Path], None]) -> None:
        folder = self.folder / name
        # The stamp comes last, so a folder that was interrupted is written again.
        stamp = self.folder / f"{name}.recipe"
        if folder.exists() and stamp.exists() and stamp.read_text() == repr(recipe):
            return
        print(f"writing {folder}", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        write(folder)
        stamp.write_text(repr(recipe))
