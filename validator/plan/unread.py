"""Models in formats that quantvet cannot read. A search names them, so that none passes in silence."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path

from validator.formats.safetensors.file.names import is_pickle
from validator.plan.names import read_name

_KINDS = {
    ".ort": "an onnxruntime model in ORT format",
    ".tflite": "a LiteRT (TensorFlow Lite) model",
    ".litertlm": "a LiteRT-LM model",
    ".xml": "an OpenVINO model",
    ".mlpackage": "a Core ML model",
    ".mlmodel": "a Core ML model",
    ".mlmodelc": "a compiled Core ML model",
    ".pte": "an ExecuTorch program",
    ".engine": "a TensorRT engine",
    ".keras": "a Keras model",
}
_FOLDER_SUFFIXES = (".mlpackage", ".mlmodelc")
# What a trainer saves beside the weights.
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state")


def kind_of(path: Path) -> str | None:
    """Say what a model in a foreign format is, by its suffix."""
    return _KINDS.get(path.suffix.lower())


def unread_model_at(file: Path, names_in: Callable[[Path], Collection[str]]) -> Path | None:
    """Give the unreadable model that a file met in a search is, or is part of."""
    if ".ml" in str(file).lower():
        for folder in reversed(file.parents):
            if folder.suffix.lower() in _FOLDER_SUFFIXES:
                return folder
    if file.name.startswith(("._", *_TRAINING_STATE)):
        return None
    match file.suffix.lower():
        case ".xml":
            is_model = f"{file.stem}.bin" in names_in(file.parent)
        case ".bin":
            is_model = "pytorch_model" in file.name or file.stem == "adapter_model"
        case _:
            is_model = kind_of(file) is not None or is_pickle(file.name)
    return file if is_model else None


def why_unread(model: Path) -> str:
    if kind := kind_of(model):
        return f"it is {kind}, a format that quantvet does not read"
    return "it holds pickled weights, which can run code and are never opened"


def seems_quantized(model: Path) -> bool:
    """A pickle in a quantized model's folder is mostly a leftover, so there only its own name counts."""
    names = (model.stem, model.parent.name) if kind_of(model) else (model.stem,)
    return any(read_name(name).is_quantized for name in names)
