"""What the name of a file or folder says about the model in it."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Collection
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from validator.formats import Purpose
from validator.formats.safetensors.file import names as checkpoint_names
from validator.plan.address import is_remote
from validator.steps.side_files.folder import KNOWN_FILES, MODULES, NAMED_CHAT_TEMPLATES

SINGLE_FILE_SUFFIXES = (".onnx", ".gguf")
WEIGHT_SUFFIXES = (*SINGLE_FILE_SUFFIXES, checkpoint_names.WEIGHTS_SUFFIX)
MODEL_CARD = "README.md"
# Where quantizers of checkpoints record what they did, and PEFT what its adapter is.
_RECIPES = (
    "recipe.yaml",
    "quantization_config.json",
    "quanto_qmap.json",
    "quantization_map.json",
    checkpoint_names.ADAPTER_CONFIG,
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
)

_SHARD = re.compile(r"-[0-9]{5}(-of-[0-9]{5}\.gguf)$", re.IGNORECASE)
# llama.cpp's encodings hold separators (Q4_K_M, IQ2_XXS), so they are taken out before a name is split into words.
_GGUF_ENCODING = re.compile(
    r"(?<![a-z0-9])(?:[it]?q[1-8](?:[_-](?:[0148]|k|x{0,2}[sl]|m|nl))+|mxfp4_moe)(?![a-z0-9])",
)
_QUANTIZED_WORD = re.compile(
    r"""quant | quanti[sz]ed | qdq | qop | qoperator | ptq | awq | gptq | hqq | rtn | (?:matmul)?nbits
    | [qx]?u?int(?:2|4|8|16) | [iu][48] | [us]8[us]8 | q[1-8](?:fp?16)? | [2348]bits?
    | bnb4 | nf4 | (?:mx|nv)?fp[468] | mxint8 | mx[469] | bfp16 | w[0-9]+a[0-9]+ | a[0-9]+w[0-9]+""",
    re.VERBOSE,
)
_PROJECTOR_WORD = re.compile("mmproj", re.IGNORECASE)
_HALF_WORDS = frozenset({"fp16", "f16", "float16", "bf16", "bfloat16", "half"})
_FULL_WORDS = frozenset({"fp32", "f32", "float32", "float", "source", "original", "unquantized"})
# How or for what a model was quantized. A float model may carry such a word too, as for dynamic axes.
_METHOD_WORD = re.compile(
    r"""avx2? | avx512 | vnni | arm64 | cpu | dynamic | static | per | channel | perchannel | tensor | a?sym
    | weights? | only | (?:g|gs|b|blk|block)[0-9]+ | e[45]m[23](?:fn)? | ud | i1 | imat | imatrix
    | ort | quark | nncf | bnb | autoround | smoothquant | mlx""",
    re.VERBOSE,
)

Base = tuple[str, ...]
"""The words of a name that say which model it is. `model` alone says nothing, and counts as none."""


class Container(Enum):
    """How a model is stored, as far as its path tells."""

    ONNX = auto()
    GGUF = auto()
    CHECKPOINT = auto()


class Precision(Enum):
    UNSTATED = auto()
    FULL = auto()
    HALF = auto()
    QUANTIZED = auto()


class Name(NamedTuple):
    precision: Precision
    base: Base
    """Without the words for precision."""
    short_base: Base
    """For a quantized name, also without the words for the method."""
    mentions_half: bool

    @property
    def bases(self) -> tuple[Base, ...]:
        """The bases that its source may have, the closer one first."""
        return tuple(dict.fromkeys((self.base, self.short_base)))

    @property
    def is_quantized(self) -> bool:
        return self.precision is Precision.QUANTIZED


@lru_cache(maxsize=4096)
def read_name(text: str) -> Name:
    """Read a folder's name, or a file's without its suffix."""
    lowercase = unicodedata.normalize("NFC", text).lower()
    words = re.findall(r"[^\s._-]+", _GGUF_ENCODING.sub("quant", lowercase))
    precision = _precision(words)
    base = [word for word in words if _precision([word]) is Precision.UNSTATED]
    short_base = base
    if precision is Precision.QUANTIZED:
        short_base = [word for word in base if not _METHOD_WORD.fullmatch(word)]
    mentions_half = any(word in _HALF_WORDS or word.endswith(("f16", "fp16")) for word in words)
    return Name(precision, _as_base(base), _as_base(short_base), mentions_half)


def _precision(words: list[str]) -> Precision:
    if any(map(_QUANTIZED_WORD.fullmatch, words)):
        return Precision.QUANTIZED
    if not _HALF_WORDS.isdisjoint(words):
        return Precision.HALF
    if not _FULL_WORDS.isdisjoint(words):
        return Precision.FULL
    return Precision.UNSTATED


def _as_base(words: list[str]) -> Base:
    if words == ["model"]:
        return ()
    return tuple(words)


def model_name(model: Path) -> Name:
    if _is_folder(model):
        return read_name(model.name.partition("@")[0])  # an address may end in a revision
    unsplit = _SHARD.sub(".gguf", model.name)
    return read_name(unsplit.rpartition(".")[0] or unsplit)


def container_of(model: Path) -> Container:
    suffix = model.suffix.lower()
    if suffix == ".gguf":
        return Container.GGUF
    if _is_folder(model) or is_checkpoint_weights(model.name):
        return Container.CHECKPOINT
    return Container.ONNX


def is_checkpoint(model: Path) -> bool:
    return container_of(model) is Container.CHECKPOINT


def has_known_container(model: Path) -> bool:
    """Tell whether the path shows how a model is stored. A file that is named outright may have any suffix."""
    return is_model(model) or is_checkpoint(model)


def _is_folder(model: Path) -> bool:
    if model.suffix.lower() in WEIGHT_SUFFIXES:
        return False
    return is_remote(model) or os.path.isdir(model)


def can_be_source(source: Container, model: Container) -> bool:
    return source in (model, Container.CHECKPOINT)


def is_model(path: Path) -> bool:
    """Tell a file of weights by its name. An importance matrix and the `._` companions of macOS are none."""
    return has_model_suffix(path) and not is_named_imatrix(path)


def has_model_suffix(path: Path) -> bool:
    return path.suffix.lower() in WEIGHT_SUFFIXES and not path.name.startswith("._")


def is_named_imatrix(path: Path) -> bool:
    if path.suffix.lower() != ".gguf":
        return False
    name = model_name(path)
    return "imatrix" in name.base and not name.is_quantized


def purpose_by_name(file: Path) -> Purpose:
    """Go by the names that llama.cpp's converters give: `mmproj-Name-F16.gguf` and `Name-F16-LoRA.gguf`."""
    if _PROJECTOR_WORD.search(file.name):
        return Purpose.PROJECTOR
    # A merged model is often named after its LoRA too, but has its type last.
    return Purpose.ADAPTER if file.stem.lower().endswith("lora") else Purpose.MODEL


def as_text_model(file: Path) -> Path:
    """Name a projector as the model that it belongs to would be named."""
    return file.with_name("-" + _PROJECTOR_WORD.sub("", file.name)) if _PROJECTOR_WORD.search(file.name) else file


def is_checkpoint_weights(name: str) -> bool:
    return checkpoint_names.is_weights(name) or checkpoint_names.is_index(name)


def holds_checkpoint(names: Collection[str]) -> bool:
    """Tell whether a folder with these files is a checkpoint, even one that has lost its config.json."""
    has_standard_name = "model.safetensors" in names or "model.safetensors.index.json" in names
    return has_standard_name or checkpoint_names.holds_checkpoint(names)


def holds_pickled_checkpoint(names: Collection[str]) -> bool:
    return any(name.startswith("pytorch_model") and checkpoint_names.is_pickle(name) for name in names)


def is_loader_file(path: Path) -> bool:
    """Tell the config, tokenizer and recipe files that are read along with a model's weights."""
    return path.name in (*KNOWN_FILES, *_RECIPES, MODULES) or path.parent.name == NAMED_CHAT_TEMPLATES


def is_shard(path: Path) -> bool:
    return _SHARD.search(path.name) is not None


def first_shard(path: Path) -> Path:
    """Give the file that stands for a split GGUF model, whether or not it exists."""
    if is_shard(path):
        return path.with_name(_SHARD.sub(r"-00001\1", path.name))
    return path
