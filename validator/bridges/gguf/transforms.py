"""What converters do to a tensor's values. Each is a lazy view, so nothing is read until it is judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from validator.architectures.config import ModelConfig, Setting, first_number
from validator.tensors.lazy import Array, Joined, Lazy, Mapped, Taken, Window, whole, with_span


@dataclass(frozen=True)
class Transform:
    applies_to: str
    """A regular expression that is searched for in the checkpoint's name for the tensor."""
    apply: Callable[[Lazy, ModelConfig], Lazy | None]
    """Gives None if the tensor's shape and the config do not fit together."""
    how: str
    """A word for the ledger."""
    omission: str
    """What to say of a file in which this was left undone."""
    computes: bool = False
    """It does arithmetic, which the converter rounds. The others only move values."""


def _pair_rotary_halves(values: Lazy, heads: int | None) -> Lazy | None:
    """Within each head of size d, put row i next to row i + d/2: ggml rotates neighbours, transformers halves."""
    rows = values.shape[0]
    if heads is None or rows % (2 * heads):
        return None
    return Taken(values, 0, np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1))


def _group_queries_keys_values(values: Lazy, heads: int | None, kv_heads: int | None) -> Lazy | None:
    """Turn rows that go (queries, key, value) for each key head into all queries, all keys, all values."""
    rows = values.shape[0]
    if heads is None or kv_heads is None or heads % kv_heads or rows % (heads + 2 * kv_heads):
        return None
    groups = np.arange(rows).reshape(kv_heads, heads // kv_heads + 2, -1)
    parts = (groups[:, :-2], groups[:, -2], groups[:, -1])
    return Joined([Taken(values, 0, part.reshape(-1)) for part in parts], 0)


def _regroup_by_head(values: Lazy, config: ModelConfig) -> Lazy | None:
    heads = config.count(Setting.HEADS)
    return _group_queries_keys_values(values, heads, heads)


def _regroup_falcon(values: Lazy, config: ModelConfig) -> Lazy | None:
    """Falcon's config has `num_kv_heads` even where it is not used, so count the key heads from the rows."""
    heads = config.count(Setting.HEADS)
    if heads is None or not config.head_size:
        return None
    kv_heads = (values.shape[0] // config.head_size - heads) // 2
    return _group_queries_keys_values(values, heads, kv_heads if kv_heads > 0 else None)


def reserved_positions(config: ModelConfig) -> int:
    """RoBERTa numbers its positions from just after the padding token's id, and llama.cpp from zero."""
    pad = first_number(config.values, "pad_token_id")
    is_roberta = config.model_type in ("roberta", "xlm-roberta")
    return int(pad.value) + 1 if pad and is_roberta else 0


def _cut_reserved_positions(values: Lazy, config: ModelConfig) -> Lazy | None:
    first = reserved_positions(config)
    if not 0 <= first < values.shape[0]:
        return None
    return Window(values, with_span(whole(values.shape), 0, first, values.shape[0])) if first else values


def _transpose(values: Lazy, config: ModelConfig) -> Lazy | None:
    return values.transposed((1, 0)) if len(values.shape) == 2 else None


def _elementwise(function: Callable[[Array], Array]) -> Callable[[Lazy, ModelConfig], Lazy]:
    return lambda values, _: Mapped(lambda part: function(part.astype(np.float32)), values)


_NOT_PERMUTED = "q and k were not permuted"
_NOT_REGROUPED = "the rows of q, k and v were not regrouped"

PERMUTE_QK = (
    Transform(
        r"\.q_proj\.(weight|bias)$",
        lambda values, config: _pair_rotary_halves(values, config.count(Setting.HEADS)),
        "permuted",
        _NOT_PERMUTED,
    ),
    Transform(
        r"\.k_proj\.(weight|bias)$",
        lambda values, config: _pair_rotary_halves(values, config.kv_heads),
        "permuted",
        _NOT_PERMUTED,
    ),
)
REGROUP_QKV = Transform(r"\.query_key_value\.", _regroup_by_head, "regrouped", _NOT_REGROUPED)
REGROUP_GROUPED_QKV = Transform(r"\.query_key_value\.", _regroup_falcon, "regrouped", _NOT_REGROUPED)
NORM_PLUS_ONE = Transform(
    r"norm\.weight$", _elementwise(lambda weight: weight + 1), "offset", "norms lack the + 1", computes=True
)
TRANSPOSE_CONV1D = Transform(
    r"\.c_(attn|proj|fc)\.weight$", _transpose, "transposed", "the Conv1D weights were not transposed"
)
CUT_RESERVED_POSITIONS = Transform(
    r"position_embeddings\.weight$", _cut_reserved_positions, "cut", "the reserved positions were not cut"
)
NEGATIVE_EXPONENTIAL = Transform(
    r"\.A_log$", _elementwise(lambda log: -np.exp(log)), "computed", "A_log was not turned into -exp", computes=True
)

ALL_TRANSFORMS = (*PERMUTE_QK, REGROUP_QKV, REGROUP_GROUPED_QKV, NORM_PLUS_ONE, TRANSPOSE_CONV1D, NEGATIVE_EXPONENTIAL)
