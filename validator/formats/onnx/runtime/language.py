"""The measures that users of language models go by, which are taken on the next-token logits."""

from __future__ import annotations

import re

import numpy as np

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.runtime.generated import table_rows
from validator.formats.onnx.runtime.inputs import required_inputs
from validator.runners.divergence import NO_TOKEN
from validator.runners.metrics import Differences
from validator.tensors.lazy import Array

_CACHE_OUTPUT = re.compile("present|past|cache", re.IGNORECASE)
# An output layer may be padded past the embedding, or leave out a few added tokens.
MIN_VOCABULARY_SHARE = 0.9


def is_cache_output(name: str) -> bool:
    """Whether an output only hands keys or values on to the next step."""
    return _CACHE_OUTPUT.search(name) is not None


def logits_output(model: OnnxModel, differences: Differences) -> str | None:
    """Name the output that scores each token of the vocabulary at each position, if this is a language model."""
    inputs = required_inputs(model)
    vocabulary = max((table_rows(model, wanted) for wanted in inputs), default=0)
    has_cache = any(wanted.is_cache for wanted in inputs)
    for name, difference in differences.items():
        shape = difference.shape or ()
        if "logits" not in name.lower() or len(shape) != 3 or not difference.rows:
            continue
        if has_cache or 0 < MIN_VOCABULARY_SHARE * vocabulary <= shape[-1]:
            return name
    return None


def next_tokens(tokens: Array | None, logits: Array) -> Array | None:
    """Give the token that follows each position, if these are the tokens that the logits were computed from."""
    if tokens is None or tokens.shape != logits.shape[:-1]:
        return None
    return np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=NO_TOKEN)
