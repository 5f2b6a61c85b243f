"""Matches by values where names do not tell: the tensors of an unknown architecture, and the order of experts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from validator.architectures.llama_cpp.operations import span
from validator.bridges.samples import MAX_COMPARISONS, MAX_DISTANCE, MIN_VALUES, SampleIndex, sample_of, squeezed
from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.tensors.lazy import Array, Box, Joined, Lazy, Shape
from validator.tensors.tensor import Tensor


def match_by_value(stored: Iterable[TensorInfo], sources: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Pair each stored tensor with the source of its shape that it is a rounding of, if there is one."""
    by_shape: dict[Shape, list[Tensor]] = {}
    for source in sources:
        by_shape.setdefault(squeezed(source.shape), []).append(source)
    indexes = {shape: SampleIndex([each.reshaped(shape) for each in group]) for shape, group in by_shape.items()}
    comparisons = 0
    for tensor in stored:
        shape = squeezed(tensor.shape)
        if shape not in by_shape or tensor.size < MIN_VALUES or not is_decodable(tensor):
            continue
        comparisons += len(by_shape[shape])
        if comparisons > MAX_COMPARISONS:
            return
        distances = indexes[shape].distances(sample_of(codecs.values_of(tensor).reshaped(shape)))
        if distances.min() < MAX_DISTANCE:
            yield tensor.name, by_shape[shape][int(distances.argmin())]


def is_decodable(tensor: TensorInfo) -> bool:
    return not tensor.obstacle and codecs.can_decode(tensor.type)


class ExpertsAsStored(Lazy):
    """The checkpoint's experts in the order that the file seems to have them. Nothing is read until it is."""

    def __init__(self, experts: Sequence[Tensor], stored: TensorInfo) -> None:
        self.shape = stored.shape
        self._experts = experts
        self._stored = stored

    @cached_property
    def _reordered(self) -> Lazy:
        index = SampleIndex(self._experts)
        values = codecs.values_of(self._stored)
        order = []
        for position in range(len(self._experts)):
            expert = span(values, 0, position, position + 1)
            distances = index.distances(sample_of(expert.reshaped(self.shape[1:])))
            order.append(int(distances.argmin()) if distances.min() < MAX_DISTANCE else position)
        return Joined([self._experts[position].reshaped((1, *self.shape[1:])) for position in order], 0)

    def read(self, box: Box) -> Array:
        return self._reordered.read(box)
