"""The measures that users of language models go by, which are taken on the next-token logits."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.runtime.generated import table_rows
from validator.formats.onnx.runtime.metrics import Differences
from validator.formats.onnx.runtime.samples import required_inputs
from validator.tensors.lazy import CHUNK, Array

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


def mean_kl_divergence(pairs: Iterable[tuple[Array, Array]]) -> float | None:
    """Return KL(reference || other) of the next-token distributions, in nats, averaged over all positions."""
    total = 0.0
    positions = 0
    for reference, other in pairs:
        if reference.shape != other.shape or not reference.size:
            continue
        width = reference.shape[-1]
        reference_rows = reference.reshape(-1, width)
        other_rows = other.reshape(-1, width)
        step = max(1, CHUNK // width)
        for start in range(0, len(reference_rows), step):
            expected = _log_softmax(reference_rows[start : start + step])
            found = _log_softmax(other_rows[start : start + step])
            probability = np.exp(expected)
            total += float(np.sum(probability * (expected - found), where=probability > 0))
        positions += len(reference_rows)
    if not positions:
        return None
    return total / positions


def _log_softmax(rows: Array) -> Array:
    shifted = rows.astype(np.float64) - rows.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result
