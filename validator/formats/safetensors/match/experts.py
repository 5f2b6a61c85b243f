"""Matches experts that one side keeps in one tensor, and the other one by one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, prod

import numpy as np

from validator.architectures.roles import parent
from validator.formats.safetensors.match.types import Match
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.formats.safetensors.weight import Weight
from validator.tensors.lazy import Box, Lazy, Taken, Window, boxes

_FUSED_EXPERTS = re.compile(r"(?P<experts>.*\.experts)\.(?P<part>\w+_proj)(?P<bias>_bias)?")
_GATED = "gate_up_proj"
_GATED_PARTS = ("gate_proj", "up_proj")
# Granite's fused experts, under the names that they have elsewhere.
_GRANITE_STACKS = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
_STACKED_BY_MLX = re.compile(r"(?P<block>.*)\.switch_mlp\.(?P<part>\w+\.weight)")


@dataclass(frozen=True, kw_only=True)
class _Fusion:
    """How an architecture keeps all experts in one tensor."""

    transposed: bool = False
    """Each matrix is [inputs, outputs]."""
    interleaved: bool = False
    """The outputs of gate and up alternate, instead of filling a half each."""

    def cut(self, fused: Weight, number: int, part: str) -> Lazy:
        """Give one expert's matrix or bias for `part`, as a Linear has it."""
        rest: Box = tuple((0, size) for size in fused.shape[1:])
        view = Window(fused.tensor, ((number, number + 1), *rest)).reshaped(fused.shape[1:])
        if self.transposed and len(view.shape) == 2:
            view = view.transposed(TRANSPOSE)
        if part not in _GATED_PARTS or _GATED not in _as_fused_experts(fused.name):
            return view
        return self._half(view, _GATED_PARTS.index(part))

    def _half(self, view: Lazy, position: int) -> Lazy:
        half = view.shape[0] // 2
        if self.interleaved:
            return Taken(view, 0, np.arange(position, 2 * half, 2, dtype=np.int32))
        rest = tuple((0, size) for size in view.shape[1:])
        return Window(view, ((position * half, (position + 1) * half), *rest))


# By `model_type`. Values cannot show that a quantizer cut all experts wrongly, so they only choose among these.
_FUSIONS = {
    "gpt_oss": (_Fusion(transposed=True, interleaved=True),),
    "granitemoe": (_Fusion(),),
    "llama4": (_Fusion(transposed=True),),
    "llama4_text": (_Fusion(transposed=True),),
    "qwen3_vl_moe": (_Fusion(), _Fusion(transposed=True)),  # as transformers 5 and 4 save it
}
_ANY_FUSION = (
    _Fusion(),
    _Fusion(interleaved=True),
    _Fusion(transposed=True),
    _Fusion(transposed=True, interleaved=True),
)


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


def pieces_of_fused_experts(
    free: Mapping[str, Weight], lacking: Mapping[str, Weight], model_type: str
) -> Iterator[Match]:
    """Match the Linear layers into which quantizers split `experts.gate_up_proj` and `experts.down_proj`."""
    fusions = _FUSIONS.get(model_type, _ANY_FUSION)
    for name, fused in lacking.items():
        parsed = _FUSED_EXPERTS.fullmatch(_as_fused_experts(name))
        if parsed is None or not _is_stack(fused, most=len(free)):
            continue
        parts = _GATED_PARTS if parsed["part"] == _GATED else (parsed["part"],)
        kind = "bias" if parsed["bias"] else "weight"
        if f"{parsed['experts']}.0.{parts[0]}.{kind}" not in free:
            continue
        for part in parts:
            pieces = [free.get(f"{parsed['experts']}.{number}.{part}.{kind}") for number in range(fused.shape[0])]
            yield from _one_part_of_each_expert(fused, part, kind, pieces, fusions)


def _as_fused_experts(name: str) -> str:
    for ending, usual in _GRANITE_STACKS.items():
        if name.endswith(f".{ending}"):
            return name.removesuffix(ending) + usual
    return name


def _is_stack(weight: Weight, *, most: int) -> bool:
    """Tell a plain tensor with a matrix or a vector for each of at most `most` experts."""
    return weight.is_plain and len(weight.shape) in (2, 3) and 0 < min(weight.shape) <= weight.shape[0] <= most


def _one_part_of_each_expert(
    fused: Weight, part: str, kind: str, pieces: list[Weight | None], fusions: Sequence[_Fusion]
) -> Iterator[Match]:
    # The first expert decides how all are cut, so that one that is transposed cannot pass.
    fusion = max(fusions, key=lambda each: _likeness(each.cut(fused, 0, part), pieces[0]))
    for number, piece in enumerate(pieces):
        name = f"{parent(_as_fused_experts(fused.name))}.{number}.{part}.{kind}"
        yield Match.of(name, fused, piece, fusion.cut(fused, number, part))


def _likeness(expected: Lazy, piece: Weight | None) -> float:
    if piece is None or piece.obstacle or piece.shape != expected.shape or not prod(piece.shape):
        return -inf
    box = next(boxes(piece.shape))
    return float(np.nan_to_num(np.vdot(expected.full(box), piece.encoded.decode(box))))


def _numbered(weights: Mapping[str, Weight], experts: str, part: str) -> list[Weight]:
    """List one part of experts 0, 1, 2 and so on, up to the first that lacks it."""
    found: list[Weight] = []
    while weight := weights.get(f"{experts}.{len(found)}.{part}"):
        found.append(weight)
    return found


def pieces_of_float_stacks(free: Mapping[str, Weight], lacking: Mapping[str, Weight]) -> Iterator[Match]:
    """Match each expert of the source with its rows of the [experts, outputs, inputs] tensor that transformers 5 holds.

    A quantizer that leaves the experts float may save them so.
    """
    for name, stack in free.items():
        parsed = _FUSED_EXPERTS.fullmatch(name)
        is_float_stack = stack.is_plain and stack.tensor.dtype.is_wide_float and len(stack.shape) == 3
        if parsed and is_float_stack:
            parts = _GATED_PARTS if parsed["part"] == _GATED else (parsed["part"],)
            experts = {part: _numbered(lacking, parsed["experts"], f"{part}.weight") for part in parts}
            yield from _cut_float_stack(stack, experts)


def _cut_float_stack(stack: Weight, experts: Mapping[str, list[Weight]]) -> Iterator[Match]:
    count, rows, columns = stack.shape
    shape = (rows // len(experts), columns)
    fills_the_stack = all(len(each) == count for each in experts.values()) and rows % len(experts) == 0
    if not fills_the_stack or any(expert.shape != shape for each in experts.values() for expert in each):
        return
    for position, (part, each) in enumerate(experts.items()):
        for number, expert in enumerate(each):
            start = (number * rows + position * shape[0]) * columns
            piece = stack.part(f"{parent(stack.name)}.{number}.{part}.weight", start, shape)
            yield Match.of(expert.name, expert, piece, expert.values)


def pieces_of_stacks(free: Mapping[str, Weight], lacking: Mapping[str, Weight]) -> Iterator[Match]:
    """Match each expert of the source with its rows of MLX's stacked `switch_mlp`."""
    for name, stack in free.items():
        stacked = _STACKED_BY_MLX.fullmatch(name)
        if stacked is None or stack.layer is None:
            continue
        experts = _numbered(lacking, f"{stacked['block']}.experts", stacked["part"])
        shapes = {expert.shape for expert in experts}
        if len(shapes) != 1 or (len(experts) * experts[0].shape[0], *experts[0].shape[1:]) != stack.shape:
            continue
        for number, expert in enumerate(experts):
            piece = stack.rows(number * expert.shape[0], (number + 1) * expert.shape[0])
            yield Match.of(expert.name, expert, piece, expert.values)
