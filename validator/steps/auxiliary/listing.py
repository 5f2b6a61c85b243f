"""Which folders are compared, and which of their files are side files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath

from validator.settings import Pair
from validator.steps.side_files.folder import KNOWN_FILES
from validator.system.paths import TOOL_FOLDERS, absolute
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
    "validation_report.html",
)
_FAMILIAR = (".json", ".txt", ".md", ".yaml", ".yml", ".csv", ".py", ".jinja", ".png", ".jpg", "license", "notice")
_fits_weights = glob_matcher(WEIGHTS)
_fits_litter = glob_matcher(LITTER)


def is_weights(name: str) -> bool:
    return _fits_weights(name.lower())


def is_familiar(path: str) -> bool:
    """Tell a name that nobody gives to a model's external data."""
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
    """Give the source's folder and the quantized model's, or the reason why there is nothing to compare."""
    settings = pair.settings
    source = settings.source_model_dir
    if source is None and pair.source:
        source = _own_folder(pair.source)
    if source is None:
        return "there is no source folder to compare with"
    # A checkpoint's side files are a known few, so folders inside it do not get mixed up with them.
    from_checkpoint = pair.source is not None and _is_checkpoint(pair.source)
    default = home_of(pair.quantized) if from_checkpoint else _own_folder(pair.quantized)
    quantized = settings.quantized_model_dir or default
    named = bool(settings.source_model_dir or settings.quantized_model_dir)
    return overlap(source, quantized, named=named or from_checkpoint) or (source, quantized)


def home_of(model: Path) -> Path:
    """Find the folder with a model's side files. In a model repository they lie above `onnx/`."""
    own = _own_folder(model)
    if own == model or any(os.path.lexists(own / name) for name in KNOWN_FILES):
        return own
    # The second parent allows for `onnx/int8/model.onnx`.
    for steps_up, folder in enumerate(absolute(model).parents[:2], start=1):
        if folder.name.lower() == "onnx":
            return Path(os.path.normpath(own.joinpath(*[os.pardir] * steps_up)))
    return own


def _own_folder(model: Path) -> Path:
    return model if os.path.isdir(model) else model.parent


def _is_checkpoint(model: Path) -> bool:
    return os.path.isdir(model) or model.suffix.lower() in (".safetensors", ".json")


def overlap(source: Path, quantized: Path, *, named: bool) -> str | None:
    """Say why the two folders cannot be compared, if they share files. Nested ones can be, once they are named."""
    one = Path(os.path.realpath(source))
    other = Path(os.path.realpath(quantized))
    if one == other:
        return "both models share one folder"
    nested = one.is_relative_to(other) or other.is_relative_to(one)
    if nested and not named:
        return "one model's folder lies inside the other's; name them with --source-model-dir to compare them"
    return None
