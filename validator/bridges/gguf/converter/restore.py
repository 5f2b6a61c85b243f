"""The converter's inverse: a GGUF file's values under the checkpoint's names and in its layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from validator.architectures.llama_cpp.operations import span
from validator.bridges.gguf.converter.conversion import Conversion
from validator.bridges.gguf.converter.converted import NO_SOURCE, Converted
from validator.tensors.lazy import Array, Box, InMemory, Lazy, RowMajor, Shape, boxes, slices
from validator.tensors.tensor import Tensor

Holder = tuple[Converted, Lazy]
"""A tensor of the file: how it was made, and the values that it has."""


def restore(conversion: Conversion, stored: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Give each tensor of the checkpoint that the file holds. Values that the converter cut off stay the source's."""
    holders: defaultdict[Tensor, list[Holder]] = defaultdict(list)
    restored: dict[str, Lazy] = {}
    for name, converted in conversion.tensors.items():
        shape = converted.values.shape
        if name not in stored or prod(stored[name].shape) != prod(shape):
            continue
        values = stored[name].reshaped(shape)
        if converted.how == "stacked":
            for position, source in enumerate(converted.sources):
                restored[source.name] = span(values, 0, position, position + 1).reshaped(source.shape)
        elif not converted.how:
            restored.setdefault(converted.sources[0].name, values)
        else:
            for source in converted.sources:
                holders[source].append((converted, values))
    for source, held in holders.items():
        values = _Gathered(source, held)
        arithmetic = held[0][0].arithmetic
        undone = arithmetic.undo(values, conversion.config) if arithmetic and arithmetic.undo else None
        restored.setdefault(source.name, undone or values)
    return restored


class _Positions(RowMajor):
    """Each element is its own number in row-major order."""

    __slots__ = ()

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def flat(self, start: int, stop: int) -> Array:
        return np.arange(start, stop)


class _Gathered(Lazy):
    """A source tensor, put together again by sending the numbers of its elements the way that its values went."""

    __slots__ = ("holders", "source")

    def __init__(self, source: Tensor, holders: Sequence[Holder]) -> None:
        self.shape = source.shape
        self.source = source
        self.holders = holders

    def read(self, box: Box) -> Array:
        return _gather(self)[slices(box)]

    def positions_of(self, tensor: Tensor) -> Lazy:
        return _Positions(tensor.shape) if tensor is self.source else InMemory(np.array(NO_SOURCE), tensor.shape)


@lru_cache(maxsize=1)  # a loader reads one tensor after the other
def _gather(wanted: _Gathered) -> Array:
    result = np.array(wanted.source.array(), np.float32)
    for converted, values in wanted.holders:
        positions = converted.arrange(wanted.positions_of)
        for box in boxes(positions.shape):
            where = positions.full(box)
            is_own = where != NO_SOURCE
            result.reshape(-1)[where[is_own]] = values.full(box)[is_own]
    return result
