"""A length for each dynamic axis of a model's inputs, going by the graph and the names of inputs and axes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.constants import Constants
from validator.runners.samples import Input
from validator.runners.side_files import Dimensions
from validator.tensors.lazy import Shape


class Sizes(NamedTuple):
    """The length of each kind of dynamic axis."""

    batch: int
    sequence: int
    past: int
    side: int = 64
    """Of an image."""


class ShapeChooser:
    """Chooses the shapes of one sample. An axis name has one length throughout, which `dims` may set."""

    def __init__(self, model: OnnxModel, sizes: Sizes, dims: Mapping[str, int], stated: Dimensions) -> None:
        self._model = model
        self._sizes = sizes
        self._stated = stated
        self._lengths = dict(dims)
        self._past_tokens = 0
        self._new_tokens = sizes.sequence

    def choose(self, inputs: Sequence[Input]) -> dict[str, Shape]:
        masks_last = sorted(inputs, key=lambda wanted: wanted.is_mask)  # their lengths follow from the others'
        return {wanted.name: self._shape(wanted) for wanted in masks_last}

    def _shape(self, wanted: Input) -> Shape:
        shape = []
        for axis, dim in enumerate(wanted.shape or ()):
            if isinstance(dim, int):
                shape.append(dim)
            elif stated := self._stated_length(wanted, axis):
                shape.append(self._lengths.get(dim, stated))
            else:
                shape.append(self._dynamic_length(wanted, axis, dim))
        return tuple(shape)

    def _stated_length(self, wanted: Input, axis: int) -> int | None:
        """Return the length that genai_config.json gives an axis. A cache is [batch, heads, tokens, head size]."""
        if wanted.is_cache and wanted.rank == 4:
            return {1: self._stated.kv_heads, 3: self._stated.head_size}.get(axis)
        if wanted.name == "inputs_embeds" and axis == 2:
            return self._stated.hidden_size
        return None

    def _dynamic_length(self, wanted: Input, axis: int, dim: str) -> int:
        length = self._lengths.get(dim)
        if length is None:
            length = self._guess_length(wanted, axis, dim)
        if dim:
            self._lengths[dim] = length
        is_decoder_cache = wanted.is_cache and "encoder" not in wanted.name
        is_token_ids = wanted.dtype.is_integer and not wanted.is_mask
        if is_decoder_cache and axis > 0:
            self._past_tokens = length
        elif is_token_ids and axis == 1:
            self._new_tokens = length
        return length

    def _guess_length(self, wanted: Input, axis: int, dim: str) -> int:
        if (total := self._sum_of_known_terms(dim)) is not None:
            return total
        if _is_batch(axis, dim):
            return self._sizes.batch
        if "encoder" in wanted.name:
            if wanted.is_cache:
                return self._sizes.sequence
        elif wanted.is_mask and axis == wanted.rank - 1:
            return self._past_tokens + self._new_tokens
        elif wanted.is_cache:
            return self._sizes.past
        if width := self._width_of_weight(wanted, axis):
            return width
        if wanted.rank > 3 and wanted.dtype.is_float:
            return self._sizes.side
        return self._sizes.sequence

    def _sum_of_known_terms(self, dim: str) -> int | None:
        """Work out a name such as `past_sequence_length + 1`."""
        total = 0
        for term in map(str.strip, dim.split("+")):
            if re.fullmatch(r"[0-9]{1,9}", term):
                total += int(term)
            elif term in self._lengths:
                total += self._lengths[term]
            else:
                return None
        return total

    def _width_of_weight(self, wanted: Input, axis: int) -> int | None:
        """Return the length that a weight demands of an axis that is declared dynamic."""
        value = self._model.graph.values[wanted.name]
        for node in value.consumers:
            weight = self._model.derived(Constants).get(node.input(1))
            if weight is None or len(weight.shape) < 2 or node.input(0) is not value:
                continue
            if node.op == "Conv" and axis == 1:
                return weight.shape[1] * max(1, node.integer("group", 1))
            if node.op in ("MatMul", "Gemm") and axis == wanted.rank - 1:
                return weight.shape[-1 if node.integer("transB", 0) else -2]
        return None


def _is_batch(axis: int, dim: str) -> bool:
    if "batch" in dim.lower():
        return True
    return axis == 0 and not re.search("seq|len|time|token", dim.lower())
