"""Matches weights by their names, allowing for what transformers and the quantizers rename."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from math import prod

from validator.architectures.config import ModelConfig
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
from validator.formats.safetensors.modules import is_tied_copy, leaf, parent, with_llama_parts
from validator.formats.safetensors.schemes.packing import TRANSPOSE
from validator.formats.safetensors.weight import Weight
from validator.tensors.lazy import Lazy

# Parts of a name that only say which class wraps which, and change from one version of transformers to the next.
_WRAPPERS = frozenset({"model", "language_model", "transformer", "vision_model"})
_OLDER_PARTS = {"gamma": "weight", "beta": "bias"}
# GPT-2's Conv1D keeps [inputs, outputs]. Quantizers turn it into a Linear.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")


def _canonical(name: str) -> str:
    *path, part = with_llama_parts(name).split(".")
    return ".".join([*(each for each in path if each not in _WRAPPERS), _OLDER_PARTS.get(part, part)])


def match_weights(source: Checkpoint, model: Checkpoint) -> Matching:
    """Match by name, then by the names that transformers and MLX give the same weights, whole or in pieces."""
    originals = layout_of(source).weights
    stored = layout_of(model).weights
    model_type = ModelConfig(dict(source.config)).model_type
    has_conv1d = model_type in _CONV1D_MODELS
    free = {_canonical(name): weight for name, weight in stored.items() if name not in originals}

    whole: dict[str, Match] = {}
    lacking: dict[str, Weight] = {}
    for name, original in originals.items():
        counterpart = stored.get(name) or free.pop(_canonical(name), None)
        whole[name] = Match(name, original, counterpart, _laid_out(original, counterpart, has_conv1d=has_conv1d))
        if counterpart is None:
            lacking.setdefault(_canonical(name), original)

    pieces = [
        *pieces_of_fused_experts(free, lacking, model_type),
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
