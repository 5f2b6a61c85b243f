"""Matches experts that one side keeps in one tensor, and the other one by one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf, prod

import numpy as np

from validator.formats.safetensors.match.types import Match
from validator.formats.safetensors.modules import parent
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.formats.safetensors.weight import Weight
from validator.tensors.lazy import Box, Lazy, Taken, Window, boxes

_FUSED_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<part>\w+_proj)(?P<bias>_bias)?")
# Granite's fused experts, under the names that they have elsewhere.
_GRANITE_STACKS = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
_STACKED_BY_MLX = re.compile(r"(?P<block>.*)\.switch_mlp\.(?P<part>\w+\.weight)")


def regrouped_experts(matches: Sequence[Match], added: Iterable[Weight]) -> frozenset[str]:
    """Name the source's expert weights that the model seems to hold in an arrangement that is not known here.

    That is so where none of a block's experts has a counterpart, and the model has experts of its own in that block.
    """
    experts = [match for match in matches if _belongs_to_experts(match.source)]
    understood = {_block_number(match.name) for match in experts if match.stored}
    regrouped = {_block_number(weight.name) for weight in added if _belongs_to_experts(weight)} - understood
    return frozenset(match.name for match in experts if _block_number(match.name) in regrouped)


def _belongs_to_experts(weight: Weight) -> bool:
    if ".experts." in weight.name:
        return not weight.name.endswith("bias")  # which keeps its form where the matrices do not
    return len(weight.tensor.shape) == 3 and min(weight.tensor.shape) > 1


def _block_number(name: str) -> str | None:
    return next(filter(str.isdigit, name.split(".")), None)


def pieces_of_fused_experts(free: Mapping[str, Weight], lacking: Mapping[str, Weight]) -> Iterator[Match]:
    """Match the Linear layers into which quantizers split `experts.gate_up_proj` and `experts.down_proj`."""
    for name, fused in lacking.items():
        parsed = _FUSED_EXPERTS.fullmatch(_as_fused_experts(name))
        if parsed is None or not _is_stack(fused, most=len(free)):
            continue
        parts = ("gate_proj", "up_proj") if parsed["part"] == "gate_up_proj" else (parsed["part"],)
        kind = "bias" if parsed["bias"] else "weight"
        if f"{parsed['experts']}.0.{parts[0]}.{kind}" not in free:
            continue
        for part in parts:
            pieces = [free.get(f"{parsed['experts']}.{number}.{part}.{kind}") for number in range(fused.shape[0])]
            yield from _one_part_of_each_expert(fused, part, kind, pieces)


def _as_fused_experts(name: str) -> str:
    for ending, usual in _GRANITE_STACKS.items():
        if name.endswith(f".{ending}"):
            return name.removesuffix(ending) + usual
    return name


def _is_stack(weight: Weight, *, most: int) -> bool:
    """Tell a plain tensor with a matrix or a vector for each of at most `most` experts."""
    return weight.is_plain and len(weight.shape) in (2, 3) and 0 < min(weight.shape) <= weight.shape[0] <= most


def _one_part_of_each_expert(fused: Weight, part: str, kind: str, pieces: list[Weight | None]) -> Iterator[Match]:
    # The first expert decides how all are cut, so that one that is transposed cannot pass.
    likeness = [_likeness(view, pieces[0]) for view in _ways_to_cut(fused, 0, part)]
    best = likeness.index(max(likeness))
    for number, piece in enumerate(pieces):
        name = f"{parent(_as_fused_experts(fused.name))}.{number}.{part}.{kind}"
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


def pieces_of_stacks(free: Mapping[str, Weight], lacking: Mapping[str, Weight]) -> Iterator[Match]:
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
