"""Everything that an exporter may have made of a checkpoint's tensors: copies, joins, splits and products."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from validator.architectures.config import ModelConfig, Setting
from validator.architectures.families import Family, family_of
from validator.architectures.llama_cpp.operations import span
from validator.bridges.samples import squeezed
from validator.tensors.lazy import InMemory, Joined, Lazy, Mapped, boxes, broadcast_index
from validator.tensors.tensor import Tensor
from validator.weights.derived import Derived
from validator.weights.pair import Hypothesis

# Sibling projections that optimizers and builders join into one matrix, under the name that genai gives it.
_JOINS = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv", ("query", "key", "value")),
    ("qkv", ("q_lin", "k_lin", "v_lin")),
    ("qkv", ("q", "k", "v")),
    ("kv_proj", ("k_proj", "v_proj")),
    ("kv", ("key", "value")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
)
_FUSED_QKV = re.compile(r"(qkv_proj|qkv|Wqkv|c_attn|in_proj)(?=[._](weight|bias)$)")
_FUSED_GATE_UP = re.compile(r"gate_up_proj(?=\.(weight|bias)$)")
_NORM_WEIGHT = re.compile(r"norm\.weight$")
PLUS_ONE = "offset"
# The endings of weight normalization's magnitude and direction, in PyTorch's two spellings.
_WEIGHT_NORMS = (
    (".weight_g", ".weight_v"),
    (".parametrizations.weight.original0", ".parametrizations.weight.original1"),
)


@dataclass(slots=True, eq=False, kw_only=True)
class Candidate(Derived):
    """Its values have no axes of length one. A Linear layer's weight is [outputs, inputs]."""

    reader: str | None = None
    """The one operator that may read it, if there is such."""

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def source_name(self) -> str:
        return " + ".join(tensor.name for tensor in self.sources)


def find_candidates(parameters: Mapping[str, Tensor], config: ModelConfig) -> list[Candidate]:
    family = family_of(config)
    if not family.is_known and any(_widens(tensor) for name, tensor in parameters.items() if ".c_fc." in name):
        family = replace(family, has_conv1d=True)
    copies = {name: _copy(tensor, family) for name, tensor in parameters.items()}
    derived = [
        *_joins(copies),
        *_splits(copies, config),
        *_normalized_weights(parameters),
        *_offset_gains(copies, family),
    ]
    return [*copies.values(), *derived]


def _widens(tensor: Tensor) -> bool:
    """The first matrix of an MLP has more outputs than inputs, which shows how it is laid out."""
    return len(tensor.shape) == 2 and tensor.shape[1] > tensor.shape[0]


def _copy(tensor: Tensor, family: Family) -> Candidate:
    values: Lazy = tensor.reshaped(squeezed(tensor.shape))
    if len(values.shape) == 2 and family.is_conv1d(tensor.name):
        values = values.transposed((1, 0))
    return Candidate(tensor.name, values, (tensor,))


def _joins(copies: Mapping[str, Candidate]) -> Iterator[Candidate]:
    for name, copy in copies.items():
        *path, module, kind = ("", "", *name.split("."))
        for joined, siblings in _JOINS:
            if module not in siblings:
                continue
            parent = "".join(f"{part}." for part in path if part)
            parts = [copies.get(f"{parent}{sibling}.{kind}") for sibling in siblings]
            is_first = next(filter(None, parts), None) is copy
            if is_first and (candidate := _join(f"{parent}{joined}.{kind}", copy, parts)):
                yield candidate


def _join(name: str, first: Candidate, parts: Sequence[Candidate | None]) -> Candidate | None:
    present = [part for part in parts if part]
    if any(part.values.shape[1:] != first.values.shape[1:] for part in present):
        return None
    if len(present) < len(parts) and len(first.values.shape) > 1:
        return None
    # Whisper's keys have no bias, and a joined bias has zeros in its place.
    zeros = InMemory(np.zeros((), np.float32), first.values.shape)
    values = Joined([part.values if part else zeros for part in parts], 0)
    return Candidate(name, values, tuple(part.sources[0] for part in present), "merged")


def _splits(copies: Mapping[str, Candidate], config: ModelConfig) -> Iterator[Candidate]:
    heads = config.count(Setting.HEADS) or 1
    kv_heads = config.kv_heads or 1
    for name, copy in copies.items():
        if _FUSED_QKV.search(name):
            shares = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
            yield from _split(copy, {_FUSED_QKV.sub(part, name): share for part, share in shares.items()})
        elif _FUSED_GATE_UP.search(name):
            yield from _split(copy, {_FUSED_GATE_UP.sub(part, name): 1 for part in ("gate_proj", "up_proj")})


def _split(fused: Candidate, shares: Mapping[str, int]) -> Iterator[Candidate]:
    rows_a_share, left_over = divmod(fused.shape[0], sum(shares.values()))
    if left_over:
        return
    for (name, share), stop in zip(shares.items(), accumulate(shares.values()), strict=True):
        rows = span(fused.values, 0, (stop - share) * rows_a_share, stop * rows_a_share)
        yield Candidate(name, rows, fused.sources, "split")


def _offset_gains(copies: Mapping[str, Candidate], family: Family) -> Iterator[Candidate]:
    """Gemma's norms multiply by 1 + their weight, and exporters fold the 1 in."""
    for name, copy in copies.items():
        is_norm = family.is_known or _NORM_WEIGHT.search(name)
        if is_norm and 1 in family.gain_offsets(name):
            values = Mapped(lambda weight: weight.astype(np.float32) + 1, copy.values)
            omitted = [Hypothesis(expected=copy.values, sentence="norms lack the + 1")]
            yield Candidate(name, values, copy.sources, PLUS_ONE, magnitude=values, mistakes=omitted.copy)


def _normalized_weights(parameters: Mapping[str, Tensor]) -> Iterator[Candidate]:
    """Weight normalization keeps a weight as magnitude * direction / norm(direction). Exporters fold that."""
    for name, magnitude in parameters.items():
        for ending, other_ending in _WEIGHT_NORMS:
            module = name.removesuffix(ending)
            direction = parameters.get(module + other_ending) if module != name else None
            if direction is not None and _broadcasts(magnitude, direction):
                values = _normalized(magnitude, direction).reshaped(squeezed(direction.shape))
                yield Candidate(f"{module}.weight", values, (direction, magnitude), "folded", magnitude=values)


def _broadcasts(small: Tensor, large: Tensor) -> bool:
    sizes = zip(small.shape, large.shape, strict=False)
    return len(small.shape) == len(large.shape) and all(ours in (1, theirs) for ours, theirs in sizes)


def _normalized(magnitude: Tensor, direction: Tensor) -> Lazy:
    axes = tuple(axis for axis, size in enumerate(magnitude.shape) if size == 1)
    squares = np.zeros(magnitude.shape)
    for box in boxes(direction.shape):
        part = direction.full(box).astype(np.float64)
        squares[broadcast_index(magnitude.shape, box)] += np.square(part).sum(axes, keepdims=True)
    factors = (magnitude.array() / np.sqrt(squares)).astype(np.float32)
    return Mapped(np.multiply, direction, InMemory(factors, direction.shape))
