"""What converters do to a tensor's values. Each gives a lazy view, or None if the shape and the config do not fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from typing import Any, Protocol

import numpy as np

from validator.architectures.config import ModelConfig, Setting, first_number
from validator.tensors.lazy import Array, InMemory, Joined, Lazy, Mapped, Taken, Window, whole, with_span

# A read of `Taken` spans all rows between those that it needs. An index with few steps back is cut at each of them.
MAX_RUNS = 16


class Operation(Protocol):
    def __call__(self, values: Lazy, config: ModelConfig) -> Lazy | None: ...


def count(config: ModelConfig, *keys: str) -> int:
    """Read a positive whole number, or give 0."""
    declared = first_number(config.values, *keys)
    return declared.value if declared and isinstance(declared.value, int) and declared.value > 0 else 0


def span(values: Lazy, axis: int, start: int, stop: int) -> Lazy:
    return Window(values, with_span(whole(values.shape), axis, start, stop))


def _taken(values: Lazy, axis: int, index: Array) -> Lazy:
    index = index.reshape(-1)
    runs = np.split(index, np.flatnonzero(np.diff(index) < 0) + 1)
    if axis or not 1 < len(runs) <= MAX_RUNS:
        return Taken(values, axis, index)
    return Joined([Taken(values, 0, run) for run in runs], 0)


def transpose(values: Lazy, config: ModelConfig) -> Lazy | None:
    """Exchange the last two axes."""
    rank = len(values.shape)
    return values.transposed((*range(rank - 2), rank - 1, rank - 2)) if rank > 1 else None


def pair_rotary_halves(heads_of: Callable[[ModelConfig, int], int | None]) -> Operation:
    """Within each head of size d, put row i next to row i + d/2: ggml rotates neighbours, transformers halves."""

    def permute(values: Lazy, config: ModelConfig) -> Lazy | None:
        rows = values.shape[0]
        heads = heads_of(config, rows)
        if not heads or rows % (2 * heads):
            return None
        return Taken(values, 0, np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1))

    return permute


def part_rotary_pairs(values: Lazy, config: ModelConfig) -> Lazy | None:
    """The reverse, in the rotated part of a head, for GLM's vision models: ggml's M-RoPE rotates halves."""
    if "mrope_section" not in config.rope:
        return values
    share = first_number({**config.values, **config.rope}, "partial_rotary_factor")
    size = config.head_size or 0
    rotated = int(size * (share.value if share else 0.5))
    if not 0 < rotated <= size or values.shape[0] % size:
        return None
    heads = np.arange(values.shape[0]).reshape(-1, size)
    return Taken(values, 0, np.hstack([heads[:, :rotated:2], heads[:, 1:rotated:2], heads[:, rotated:]]).reshape(-1))


def _ungrouped(values: Lazy, groups: int, sizes: Sequence[int], wanted: slice) -> Lazy | None:
    """Rows come in groups, each with a part of each size. Give the wanted parts, each for all groups in turn."""
    if not groups or min(sizes) < 1 or values.shape[0] != groups * sum(sizes):
        return None
    rows = np.arange(values.shape[0]).reshape(groups, -1)
    parts = np.split(rows, np.cumsum(sizes)[:-1], axis=1)[wanted]
    return _taken(values, 0, np.concatenate([part.reshape(-1) for part in parts]))


def regroup_attention(wanted: slice) -> Operation:
    """Turn rows that go (queries, key, value) for each key head into all queries, all keys, all values.

    Falcon's config has `num_kv_heads` even where it is not used, so the key heads are counted from the rows.
    """

    def regroup(values: Lazy, config: ModelConfig) -> Lazy | None:
        heads = config.count(Setting.HEADS)
        size = config.head_size
        if not heads or not size or (groups := (values.shape[0] // size - heads) // 2) < 1:
            return None
        return _ungrouped(values, groups, (heads // groups * size, size, size), wanted)

    return regroup


def attention_part(position: int) -> Operation:
    """Take the queries, keys or values from rows that have all of each in turn."""

    def cut(values: Lazy, config: ModelConfig) -> Lazy | None:
        size = config.head_size or 0
        keys = (config.kv_heads or 0) * size
        sizes = ((config.count(Setting.HEADS) or 0) * size, keys, keys)
        return _ungrouped(values, 1, sizes, slice(position, position + 1))

    return cut


def share(position: int, parts: int, *, axis: int, alternate: bool = False) -> Operation:
    """Take one of several equal parts, which lie one after the other, or `alternate`."""

    def cut(values: Lazy, config: ModelConfig) -> Lazy | None:
        if len(values.shape) <= axis or values.shape[axis] % parts:
            return None
        length = values.shape[axis]
        if alternate:
            return Taken(values, axis, np.arange(position, length, parts))
        return span(values, axis, position * length // parts, (position + 1) * length // parts)

    return cut


def _latent_heads(values: Lazy, config: ModelConfig, *, keys: bool) -> Lazy | None:
    """`kv_b_proj` has, for each head, the rows of its keys and then those of its values."""
    key_size = count(config, "qk_nope_head_dim")
    size = key_size + count(config, "v_head_dim")
    if len(values.shape) != 2 or not 0 < key_size < size or values.shape[0] % size:
        return None
    heads = values.reshaped((values.shape[0] // size, size, values.shape[1]))
    return transpose(span(heads, 1, 0, key_size), config) if keys else span(heads, 1, key_size, size)


def latent_keys(values: Lazy, config: ModelConfig) -> Lazy | None:
    return _latent_heads(values, config, keys=True)


def latent_values(values: Lazy, config: ModelConfig) -> Lazy | None:
    return _latent_heads(values, config, keys=False)


def delta_net_parts(wanted: slice) -> Operation:
    """Qwen3-Next's `in_proj_qkvz` has a query, a key, values and gates for each key head in turn."""

    def regroup(values: Lazy, config: ModelConfig) -> Lazy | None:
        groups = count(config, "linear_num_key_heads")
        key = count(config, "linear_key_head_dim")
        value = count(config, "linear_num_value_heads") // max(groups, 1) * count(config, "linear_value_head_dim")
        return _ungrouped(values, groups, (key, key, value, value), wanted)

    return regroup


def tile_value_heads(*, axis: int, size_key: str | None) -> Operation:
    """Qwen3.5 keeps the value heads of one key head together, and ggml broadcasts them in turns. They end the axis."""

    def reorder(values: Lazy, config: ModelConfig) -> Lazy | None:
        key_heads = count(config, "linear_num_key_heads")
        value_heads = count(config, "linear_num_value_heads")
        if key_heads == value_heads:
            return values
        length = value_heads * (count(config, size_key) if size_key else 1)
        if (
            len(values.shape) <= axis
            or not key_heads
            or value_heads % key_heads
            or not 0 < length <= values.shape[axis]
        ):
            return None
        index = np.arange(values.shape[axis])
        index[-length:] = index[-length:].reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).flatten()
        return _taken(values, axis, index)

    return reorder


def transpose_if_hidden_at(axis: int) -> Operation:
    """transformers 4 saved Qwen3-VL's experts as [experts, inputs, outputs], and version 5 the other way round."""

    def orient(values: Lazy, config: ModelConfig) -> Lazy | None:
        if len(values.shape) != 3:
            return None
        return transpose(values, config) if values.shape[axis] == config.count(Setting.HIDDEN_SIZE) else values

    return orient


def unstack_rows(values: Lazy, config: ModelConfig) -> Lazy | None:
    """DBRX and Nomic keep all experts in one matrix, one below the other."""
    inner = config.values.get("ffn_config")
    experts = count(ModelConfig(inner) if isinstance(inner, dict) else config, "moe_num_experts", "num_experts")
    if len(values.shape) != 2 or not experts or values.shape[0] % experts:
        return None
    return values.reshaped((experts, values.shape[0] // experts, values.shape[1]))


def group_norm(values: Lazy, config: ModelConfig) -> Lazy | None:
    """Mamba-2's norm gets a row for each group."""
    groups = count(config, "n_groups", "mamba_n_groups") or 1
    size = prod(values.shape)
    return None if size % groups else values.reshaped((groups, size // groups))


def reserved_positions(config: ModelConfig) -> int:
    """RoBERTa numbers its positions from just after the padding token's id, and llama.cpp from zero."""
    pad = first_number(config.values, "pad_token_id")
    is_roberta = config.model_type in ("roberta", "xlm-roberta")
    return int(pad.value) + 1 if pad and is_roberta else 0


def cut_reserved_positions(values: Lazy, config: ModelConfig) -> Lazy | None:
    first = reserved_positions(config)
    if not 0 <= first < values.shape[0]:
        return None
    return span(values, 0, first, values.shape[0]) if first else values


def elementwise(function: Callable[[Array], Array]) -> Operation:
    return lambda values, config: Mapped(lambda part: function(part.astype(np.float32)), values)


Factors = Callable[[Lazy, ModelConfig], Sequence[Lazy] | None]


def multiply(factors_of: Factors, *, undo: bool = False) -> Operation:
    """Multiply by each factor in turn, in float32, as the converter does."""

    def scale(values: Lazy, config: ModelConfig) -> Lazy | None:
        factors = factors_of(values, config)
        if factors is None:
            return None
        values = Mapped(lambda part: part.astype(np.float32), values)
        for factor in factors:
            values = Mapped(np.divide if undo else np.multiply, values, factor)
        return values

    return scale


def _multipliers(config: ModelConfig, key: str) -> list[float]:
    found = config.values.get(key)
    numbers: list[Any] = found if isinstance(found, list) else [found]
    return numbers if all(type(each) in (int, float) and 0 < abs(each) < 2**63 for each in numbers) else []


def settings(*keys: str, position: int = 0) -> Factors:
    """Take a factor from each setting. Of one that is a list, take that at `position`."""

    def read(values: Lazy, config: ModelConfig) -> Sequence[Lazy] | None:
        found = [_multipliers(config, key) for key in keys]
        if min(map(len, found)) <= position:
            return None
        return [InMemory(np.array(each[position], np.float32), values.shape) for each in found]

    return read


def falcon_h1_inputs(values: Lazy, config: ModelConfig) -> Sequence[Lazy] | None:
    """Its mixer's input has rows for the gate, x, B, C and the time step, each with a multiplier of its own."""
    inner = count(config, "mamba_d_ssm")
    states = count(config, "mamba_n_groups") * count(config, "mamba_d_state")
    edges = [0, inner, 2 * inner, 2 * inner + states, 2 * (inner + states), values.shape[0]]
    multipliers = _multipliers(config, "ssm_multipliers")
    overall = settings("ssm_in_multiplier")(values, config)
    if overall is None or len(values.shape) != 2 or len(multipliers) != len(edges) - 1 or edges != sorted(edges):
        return None
    by_row = np.repeat(np.array(multipliers, np.float32), [stop - start for start, stop in pairwise(edges)])
    return [*overall, InMemory(by_row[:, None], values.shape)]
