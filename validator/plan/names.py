"""What the name of a file or folder says about the model in it."""

from __future__ import annotations

import re
import unicodedata
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

MODEL_SUFFIXES = (".onnx", ".gguf")
WEIGHT_SUFFIXES = (*MODEL_SUFFIXES, ".safetensors")

_SHARD = re.compile(r"-[0-9]{5}(-of-[0-9]{5}\.gguf)$", re.IGNORECASE)
# llama.cpp's encodings hold separators (Q4_K_M, IQ2_XXS), so they are taken out before a name is split into words.
_ENCODING = re.compile(r"(?<![a-z0-9])(?:[it]?q[1-8](?:[_-](?:[0148]|k|x{0,2}[sl]|m|nl))+|mxfp4_moe)(?![a-z0-9])")
_QUANTIZED = re.compile(
    r"quant|quanti[sz]ed|qdq|qop|qoperator|ptq|awq|gptq|hqq|rtn|(?:matmul)?nbits|[qx]?u?int(?:2|4|8|16)|[iu][48]"
    r"|[us]8[us]8|q[1-8](?:fp?16)?|bnb4|nf4|(?:mx|nv)?fp[468]|mxint8|mx[469]|bfp16|w[0-9]+a[0-9]+|a[0-9]+w[0-9]+"
    r"|[2348]bits?"
)
_HALF = frozenset({"fp16", "f16", "float16", "bf16", "bfloat16", "half"})
_FULL = frozenset({"fp32", "f32", "float32", "float", "source", "original", "unquantized"})
# How or for what a model was quantized. A float model may carry such a word too, as for dynamic axes.
_DETAIL = re.compile(
    r"avx2?|avx512|vnni|arm64|cpu|dynamic|static|per|channel|perchannel|tensor|a?sym|weights?|only|ort|quark|nncf"
    r"|(?:g|b|blk|block)[0-9]+|e[45]m[23](?:fn)?|ud|i1|imat|imatrix"
)


Base = tuple[str, ...]


class Kind(Enum):
    PLAIN = auto()
    FULL = auto()
    HALF = auto()
    QUANTIZED = auto()


class Name(NamedTuple):
    kind: Kind
    bases: tuple[Base, ...]
    """The words without those for precision; then, for a quantized name, also without those for the method."""
    mentions_half: bool


@lru_cache(maxsize=4096)
def read_name(text: str) -> Name:
    """Read a folder's name, or a file's without its suffix."""
    words = re.findall(r"[^\s._-]+", _ENCODING.sub("quant", unicodedata.normalize("NFC", text).lower()))
    base = tuple(word for word in words if word not in _HALF | _FULL and not _QUANTIZED.fullmatch(word))
    bases = [base]
    if any(map(_QUANTIZED.fullmatch, words)):
        kind = Kind.QUANTIZED
        bases.append(tuple(word for word in base if not _DETAIL.fullmatch(word)))
    else:
        kind = Kind.HALF if _HALF.intersection(words) else Kind.FULL if _FULL.intersection(words) else Kind.PLAIN
    half = any(word in _HALF or word.endswith(("f16", "fp16")) for word in words)
    return Name(kind, tuple(() if base == ("model",) else base for base in bases), half)


def model_name(path: Path) -> Name:
    return read_name(_SHARD.sub(".gguf", path.name).rpartition(".")[0] or path.name)


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def is_model(path: Path) -> bool:
    """It has a model's suffix, and is neither an importance matrix nor the `._` companion that macOS writes."""
    if path.suffix.lower() not in MODEL_SUFFIXES or path.name.startswith("._"):
        return False
    name = model_name(path)
    return not (is_gguf(path) and name.kind is not Kind.QUANTIZED and "imatrix" in name.bases[0])


def is_shard(path: Path) -> bool:
    return _SHARD.search(path.name) is not None


def first_shard(path: Path) -> Path:
    """The file that stands for a split GGUF model, whether or not it exists."""
    return path.with_name(_SHARD.sub(r"-00001\1", path.name)) if is_shard(path) else path
