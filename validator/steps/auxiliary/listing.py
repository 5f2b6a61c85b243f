"""Which folders are compared, and which of their files are side files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath

from validator.settings import Pair
from validator.system.paths import TOOL_FOLDERS
from validator.system.patterns import glob_matcher

WEIGHTS = (
    *("*.onnx", "*.onnx.data", "*.onnx_data", "*.onnx_data_[0-9]*", "*.ort", "*.gguf", "*.imatrix", "imatrix*.dat"),
    *("*.bin", "*.pb", "*.pt", "*.pth", "*.ckpt", "*.safetensors", "*.msgpack", "*.h5", "*.ot", "*.tflite"),
    *("*.bin.index.json", "*.safetensors.index.json"),
)
# What version control, file managers and quantvet itself leave in a folder.
LITTER = (
    *(".git", ".gitattributes", ".gitignore", ".gitkeep", "*.dvc", ".DS_Store", "._*", "Thumbs.db", "desktop.ini"),
    *("quantvet.toml", "validation_report.md", "validation_report.json", "validation_report.sarif"),
)
_FAMILIAR = (".json", ".txt", ".md", ".yaml", ".yml", ".csv", ".py", ".jinja", ".png", ".jpg", "license", "notice")
_fits_weights, _fits_litter = glob_matcher(WEIGHTS), glob_matcher(LITTER)


def is_weights(name: str) -> bool:
    return _fits_weights(name.lower())


def is_familiar(path: str) -> bool:
    """Nobody gives external data such a name."""
    return path.lower().endswith(_FAMILIAR)


def side_file_filter(ignore: Iterable[str]) -> Callable[[PurePath], bool]:
    """Tell whether a relative path counts. A glob may fit the path, or the name, of a file or of a folder above it."""
    globs = [re.sub(r"^(\./)+", "", glob.replace("\\", "/")).rstrip("/") for glob in ignore]
    ignored = glob_matcher([*globs, *(glob.removeprefix("**/") for glob in globs)])

    def counts(path: PurePath) -> bool:
        if is_weights(path.name) or _fits_litter(path.name) or not TOOL_FOLDERS.isdisjoint(path.parts):
            return False
        return not any(ignored(part.as_posix()) or ignored(part.name) for part in (path, *path.parents[:-1]))

    return counts


def folders_of(pair: Pair) -> tuple[Path, Path] | str:
    """The source's folder and the quantized model's, or the reason why there is nothing to compare."""
    settings = pair.settings
    source = settings.source_model_dir or (pair.source.parent if pair.source else None)
    if source is None:
        return "there is no source folder to compare with"
    quantized = settings.quantized_model_dir or pair.quantized.parent
    named = bool(settings.source_model_dir or settings.quantized_model_dir)
    return overlap(source, quantized, named) or (source, quantized)


def overlap(source: Path, quantized: Path, named: bool) -> str | None:
    one, other = Path(os.path.realpath(source)), Path(os.path.realpath(quantized))
    if one == other:
        return "both models share one folder"
    if not named and (one.is_relative_to(other) or other.is_relative_to(one)):
        return "one model's folder lies inside the other's; name them with --source-model-dir to compare them"
    return None
