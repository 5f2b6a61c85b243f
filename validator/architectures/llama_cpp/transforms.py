"""The steps of which every conversion is made: which tensors get which operation, and what to call its omission."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from validator.architectures.config import Setting
from validator.architectures.llama_cpp import operations
from validator.architectures.llama_cpp.operations import Factors, Operation


@dataclass(frozen=True)
class Transform:
    applies_to: str
    """A regular expression that is searched for in the GGUF name."""
    apply: Operation
    how: str
    """A word for the ledger."""
    omission: str
    """What to say of a file in which this was left undone."""
    undo: Operation | None = None
    """The inverse, if it does arithmetic. That must not depend on the place of a value which another step moves."""
    source: str = ""
    """A regular expression that the checkpoint's name must have too."""

    @property
    def computes(self) -> bool:
        """The converter rounds the result. The other transforms only move values."""
        return self.undo is not None

    def covers(self, name: str, source_name: str) -> bool:
        return bool(re.search(self.applies_to, name) and re.search(self.source, source_name))


@dataclass(frozen=True)
class Split:
    """One tensor becomes several. Earlier converters kept some of these whole, and llama.cpp still reads those."""

    kind: str
    parts: Mapping[str, Operation]


Step = Transform | Split


def offset(applies_to: str, amount: float = 1) -> Transform:
    """A gain of `amount` + w is stored as that sum."""
    add = operations.elementwise(lambda weight: weight + np.float32(amount))
    subtract = operations.elementwise(lambda gain: gain - np.float32(amount))
    return Transform(applies_to, add, "offset", f"norms lack the + {amount:.3g}", subtract)


def scale(kind: str, factors: Factors) -> Transform:
    """A multiplier of the config is folded into a layer."""
    omission = "config.json's multiplier was not folded into it"
    undo = operations.multiply(factors, undo=True)
    return Transform(rf"(^|\.){kind}\.", operations.multiply(factors), "scaled", omission, undo)


def halves(kind: str, first: str, second: str, *, axis: int, alternate: bool = False) -> Split:
    parts = enumerate((first, second))
    return Split(kind, {name: operations.share(at, 2, axis=axis, alternate=alternate) for at, name in parts})


def _permute(kinds: str, operation: Operation) -> Transform:
    # Mistral's own format, with `wq` and `wk`, is in ggml's order already.
    source = r"_proj\.|wqkv|W_pack|query_key_value"
    return Transform(rf"\.attn_{kinds}\.", operation, "permuted", "q and k were not permuted", source=source)


def _tile(applies_to: str, *, axis: int = 0, size_key: str | None = "linear_value_head_dim") -> Transform:
    operation = operations.tile_value_heads(axis=axis, size_key=size_key)
    return Transform(applies_to, operation, "reordered", "the value heads were not reordered", source="linear_attn")


def _transpose(applies_to: str, source: str, operation: Operation = operations.transpose) -> Transform:
    return Transform(applies_to, operation, "transposed", "the experts were not transposed", source=source)


PERMUTE_QK = (
    _permute("q", operations.pair_rotary_halves(lambda config, _: config.count(Setting.HEADS))),
    _permute("k", operations.pair_rotary_halves(lambda config, _: config.kv_heads)),
)
PERMUTE_QK_BY_HEAD_SIZE = _permute(
    "[qk]", operations.pair_rotary_halves(lambda config, rows: rows // (config.head_size or rows + 1))
)
PERMUTE_QK_FOR_MROPE = _permute("[qk]", operations.part_rotary_pairs)

_QKV = ("attn_q", "attn_k", "attn_v")
REGROUP_QKV = Transform(
    r"\.attn_qkv\.",
    operations.regroup_attention(slice(None)),
    "regrouped",
    "the rows of q, k and v were not regrouped",
    source="query_key_value",
)
SPLIT_QKV = Split("attn_qkv", {kind: operations.attention_part(at) for at, kind in enumerate(_QKV)})
SPLIT_GROUPED_QKV = Split(
    "attn_qkv", {kind: operations.regroup_attention(slice(at, at + 1)) for at, kind in enumerate(_QKV)}
)
SPLIT_LATENT = Split("attn_kv_b", {"attn_k_b": operations.latent_keys, "attn_v_b": operations.latent_values})
SPLIT_DELTA_NET = Split(
    "ssm_in", {"attn_qkv": operations.delta_net_parts(slice(3)), "attn_gate": operations.delta_net_parts(slice(3, 4))}
)
TILE_VALUE_HEADS = (
    _tile(r"\.(attn_qkv|attn_gate|ssm_conv1d)\."),
    _tile(r"\.ssm_(a$|alpha\.|beta\.|dt\.)", size_key=None),
    _tile(r"\.ssm_out\.", axis=1),
)

SPLIT_GATE_UP = halves("ffn_gate_up", "ffn_gate", "ffn_up", axis=0)
SPLIT_SHARED_EXPERT = halves("ffn_gate_up_shexp", "ffn_gate_shexp", "ffn_up_shexp", axis=0)
SPLIT_EXPERTS = halves("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
SPLIT_ALTERNATING_EXPERTS = halves("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1, alternate=True)
# A checkpoint that has its experts one by one has them as Linear layers, which need no transposing.
_FUSED = r"\.experts\.\w+_proj(\.weight)?$"
TRANSPOSE_EXPERTS = _transpose(r"_exps\.weight$", _FUSED)
ORIENT_EXPERTS = (
    _transpose(r"gate_up_exps\.weight$", _FUSED, operations.transpose_if_hidden_at(1)),
    _transpose(r"down_exps\.weight$", _FUSED, operations.transpose_if_hidden_at(2)),
)
UNSTACK_EXPERTS = (
    Transform(r"_exps\.weight$", operations.unstack_rows, "reshaped", "the experts were not set apart"),
    _transpose(r"down_exps\.weight$", ""),
)

NORM_PLUS_ONE = offset(r"(?<!ssm_)norm\.weight$")
TRANSPOSE_CONV1D = replace(
    _transpose(r"\.weight$", r"\.c_(attn|proj|fc2?)\.weight$"), omission="the Conv1D weights were not transposed"
)
CUT_RESERVED_POSITIONS = Transform(
    r"^position_embd\.", operations.cut_reserved_positions, "cut", "the reserved positions were not cut"
)
NEGATIVE_EXPONENTIAL = Transform(
    r"\.ssm_a$",
    operations.elementwise(lambda log: -np.exp(log)),
    "computed",
    "A_log was not turned into -exp",
    operations.elementwise(lambda value: np.log(-value)),
)
MAMBA2 = (
    NEGATIVE_EXPONENTIAL,
    Transform(r"\.ssm_norm\.", operations.group_norm, "reshaped", "the norm was not set out by group"),
)

# Those that several architectures have, and so the likeliest to be applied to another.
COMMON_TRANSFORMS = (*PERMUTE_QK, REGROUP_QKV, NORM_PLUS_ONE, TRANSPOSE_CONV1D, NEGATIVE_EXPONENTIAL)
