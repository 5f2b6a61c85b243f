"""Matches weights by their names, allowing for what transformers and the quantizers rename."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from math import prod

from validator.architectures.config import ModelConfig
from validator.architectures.families import Family, family_of
from validator.architectures.roles import is_tied_copy
from validator.formats.safetensors.dispensable import tied_embedding
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import layout_of
from validator.formats.safetensors.match.experts import (
    pieces_of_float_stacks,
    pieces_of_fused_experts,
    pieces_of_stacks,
    regrouped_experts,
)
from validator.formats.safetensors.match.types import Match, Matching
from validator.formats.safetensors.modules import unwrapped
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.formats.safetensors.weight import Weight
from validator.tensors.lazy import Lazy

_OLDER_PARTS = {"gamma": "weight", "beta": "bias"}


def _canonical(name: str) -> str:
    *path, part = unwrapped(name).split(".")
    return ".".join([*path, _OLDER_PARTS.get(part, part)])


def match_weights(source: Checkpoint, model: Checkpoint) -> Matching:
    """Match by name, then by the names that transformers and MLX give the same weights, whole or in pieces."""
    originals = layout_of(source).weights
    stored = layout_of(model).weights
    config = ModelConfig(source.config)
    family = family_of(config)
    free = {_canonical(name): weight for name, weight in stored.items() if name not in originals}

    whole: dict[str, Match] = {}
    lacking: dict[str, Weight] = {}
    for name, original in originals.items():
        counterpart = stored.get(name) or free.pop(_canonical(name), None)
        counterpart = counterpart and counterpart.in_shape(original.shape)
        whole[name] = Match.of(name, original, counterpart, _laid_out(original, counterpart, family))
        if counterpart is None:
            lacking.setdefault(_canonical(name), original)

    pieces = [
        *pieces_of_fused_experts(free, lacking, config.model_type),
        *pieces_of_stacks(free, lacking),
        *pieces_of_float_stacks(free, lacking),
    ]
    for piece in pieces:
        whole.pop(piece.source.name, None)
    matches = [*whole.values(), *pieces, *_tied_copies(free.values(), source)]
    added = _unclaimed(stored, matches)
    return Matching(matches, added, regrouped_experts(matches, added) if added else frozenset())


def _unclaimed(stored: Mapping[str, Weight], matches: list[Match]) -> list[Weight]:
    claimed = {match.stored.name for match in matches if match.stored}
    claimed |= {match.stored.tensor.name for match in matches if match.stored}  # the whole, of a piece
    return [weight for name, weight in stored.items() if name not in claimed]


def _laid_out(original: Weight, stored: Weight | None, family: Family) -> Lazy:
    """Give the source's values in the layout of a quantized layer, which is always one [outputs, inputs] matrix."""
    values = original.values
    if not (stored and stored.layer and original.is_plain):
        return values
    if len(values.shape) == 2 and family.is_conv1d(original.name):  # quantizers turn it into a Linear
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
            yield Match.of(copy.name, embedding, copy, embedding.values, is_copy=True)
