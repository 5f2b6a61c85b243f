"""Pairs each weight of the source with its counterpart in the quantized checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import inf, prod

import numpy as np

from validator.formats.safetensors.dispensable import tied_embedding
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import Weight, layout_of
from validator.formats.safetensors.modules import is_tied_copy, leaf, parent, with_llama_parts
from validator.steps.side_files.config import ModelConfig
from validator.tensors.lazy import Box, Lazy, Taken, Window, boxes

TRANSPOSE = (1, 0)
# Parts of a name that only say which class wraps which, and change from one version of transformers to the next.
_WRAPPERS = frozenset({"model", "language_model", "transformer", "vision_model"})
_OLDER_PARTS = {"gamma": "weight", "beta": "bias"}
# GPT-2's Conv1D keeps [inputs, outputs]. Quantizers turn it into a Linear.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
_FUSED_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<part>\w+_proj)(?P<bias>_bias)?")
_STACKED_BY_MLX = re.compile(r"(?P<block>.*)\.switch_mlp\.(?P<part>\w+\.weight)")


@dataclass(frozen=True, slots=True)
class Match:
    name: str
    """In the source; for a piece of a fused tensor, as the model has it."""
    source: Weight
    stored: Weight | None
    expected: Lazy
    """The source's values, laid out as the counterpart is."""
    is_copy: bool = False
    """The source ties this weight to another, and does not store it."""


@dataclass(frozen=True)
class Matching:
    matches: list[Match]
    added: list[Weight]
    """The model's weights that no weight of the source accounts for."""


def _canonical(name: str) -> str:
    *path, part = with_llama_parts(name).split(".")
    return ".".join([*(each for each in path if each not in _WRAPPERS), _OLDER_PARTS.get(part, part)])


def match_weights(source: Checkpoint, model: Checkpoint) -> Matching:
    """Match by name, then by the names that transformers and MLX give the same weights, whole or in pieces."""
    originals = layout_of(source).weights
    stored = layout_of(model).weights
    has_conv1d = ModelConfig(dict(source.config)).model_type in _CONV1D_MODELS
    free = {_canonical(name): weight for name, weight in stored.items() if name not in originals}

    whole: dict[str, Match] = {}
    lacking: dict[str, Weight] = {}
    for name, original in originals.items():
        counterpart = stored.get(name) or free.pop(_canonical(name), None)
        whole[name] = Match(name, original, counterpart, _laid_out(original, counterpart, has_conv1d=has_conv1d))
        if counterpart is None:
            lacking.setdefault(_canonical(name), original)

    pieces = [*_pieces_of_fused_experts(free, lacking), *_pieces_of_stacks(free, lacking)]
    for piece in pieces:
        whole.pop(piece.source.name, None)
    matches = [*whole.values(), *pieces, *_tied_copies(free.values(), source)]
    return Matching(matches, _unclaimed(stored, matches))


def _unclaimed(stored: Mapping[str, Weight], matches: list[Match]) -> list[Weight]:
    claimed = {match.stored.name for match in matches if match.stored}
    return [weight for name, weight in stored.items() if name not in claimed]


def _laid_out(original: Weight, stored: Weight | None, *, has_conv1d: bool) -> Lazy:
    """Give the source's values in the layout of a quantized layer, which is always one [outputs, inputs] matrix."""
    values = original.values
    if not (stored and stored.layer and original.is_plain):
        return values
    if has_conv1d and len(values.shape) == 2 and leaf(parent(original.name)) in _CONV1D_MODULES:
        return values.transposed(TRANSPOSE)
    if (prod(values.shape[:-1]), *values.shape[-1:]) == stored.shape:
        return values.reshaped(stored.shape)
    return values


def _tied_copies(free: Iterable[Weight], source: Checkpoint) -> Iterator[Match]:
    """Match a head that the quantizer untied, or wrote out, with the source's embedding."""
    copies = [weight for weight in free if is_tied_copy(weight.name)]
    if copies and (tensor := tied_embedding(source)):
        embedding = layout_of(source).weights[tensor.name]
        for copy in copies:
            yield Match(copy.name, embedding, copy, embedding.values, is_copy=True)


def _pieces_of_fused_experts(free: Mapping[str, Weight], lacking: Mapping[str, Weight]) -> Iterator[Match]:
    """Match the Linear layers into which quantizers split `experts.gate_up_proj` and `experts.down_proj`."""
    for name, fused in lacking.items():
        parsed = _FUSED_EXPERTS.fullmatch(name)
        if parsed is None or not _is_stack(fused, most=len(free)):
            continue
        parts = ("gate_proj", "up_proj") if parsed["part"] == "gate_up_proj" else (parsed["part"],)
        kind = "bias" if parsed["bias"] else "weight"
        if f"{parsed['experts']}.0.{parts[0]}.{kind}" not in free:
            continue
        for part in parts:
            pieces = [free.get(f"{parsed['experts']}.{number}.{part}.{kind}") for number in range(fused.shape[0])]
            yield from _one_part_of_each_expert(fused, part, kind, pieces)


def _is_stack(weight: Weight, *, most: int) -> bool:
    """Tell a plain tensor with a matrix or a vector for each of at most `most` experts."""
    return weight.is_plain and len(weight.shape) in (2, 3) and 0 < min(weight.shape) <= weight.shape[0] <= most


def _one_part_of_each_expert(fused: Weight, part: str, kind: str, pieces: list[Weight | None]) -> Iterator[Match]:
    # The first expert decides how all are cut, so that one that is transposed cannot pass.
    likeness = [_likeness(view, pieces[0]) for view in _ways_to_cut(fused, 0, part)]
    best = likeness.index(max(likeness))
    for number, piece in enumerate(pieces):
        name = f"{parent(fused.name)}.{number}.{part}.{kind}"
        yield Match(name, fused, piece, _ways_to_cut(fused, number, part)[best])


def _ways_to_cut(fused: Weight, number: int, part: str) -> list[Lazy]:
    """List the views that may be one expert's matrix. Architectures transpose, and some interleave gate and up."""
    rest: Box = tuple((0, size) for size in fused.shape[1:])
    expert = Window(fused.tensor, ((number, number + 1), *rest)).reshaped(fused.shape[1:])
    views = [expert, expert.transposed(TRANSPOSE)] if len(expert.shape) == 2 else [expert]
    if part in ("gate_proj", "up_proj"):
        position = int(part == "up_proj")
        views = [half for view in views for half in _halves(view, position)]
    return views


def _halves(view: Lazy, position: int) -> list[Lazy]:
    half = view.shape[0] // 2
    rest = tuple((0, size) for size in view.shape[1:])
    in_one_run = Window(view, ((position * half, (position + 1) * half), *rest))
    return [in_one_run, Taken(view, 0, np.arange(position, 2 * half, 2, dtype=np.int32))]


def _likeness(expected: Lazy, piece: Weight | None) -> float:
    if piece is None or piece.obstacle or piece.shape != expected.shape or not prod(piece.shape):
        return -inf
    box = next(boxes(piece.shape))
    return float(np.nan_to_num(np.vdot(expected.full(box), piece.encoded.decode(box))))


def _pieces_of_stacks(free: Mapping[str, Weight], lacking: Mapping[str, Weight]) -> Iterator[Match]:
    """Match each expert of the source with its rows of MLX's stacked `switch_mlp`."""
    for name, stack in free.items():
        stacked = _STACKED_BY_MLX.fullmatch(name)
        if stacked is None or stack.layer is None:
            continue
        experts: list[Weight] = []
        while expert := lacking.get(f"{stacked['block']}.experts.{len(experts)}.{stacked['part']}"):
            experts.append(expert)
        shapes = {expert.shape for expert in experts}
        if len(shapes) != 1 or (len(experts) * experts[0].shape[0], *experts[0].shape[1:]) != stack.shape:
            continue
        for number, expert in enumerate(experts):
            piece = stack.rows(number * expert.shape[0], (number + 1) * expert.shape[0])
            yield Match(expert.name, expert, piece, expert.values)
