"""Made-up inputs that a model can make sense of, going by its graph and the names of its inputs and axes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.runtime.ranges import fixed_range
from validator.formats.onnx.runtime.samples import Input, Sample, required_inputs
from validator.formats.onnx.schemes import sites
from validator.tensors import dtypes
from validator.tensors.lazy import Array, Shape

MAX_ELEMENTS = 2**28
_CARRIERS = frozenset(
    {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice"}
)
_CACHE = re.compile(r"past|cache", re.IGNORECASE)


class Sizes(NamedTuple):
    """The length of each kind of dynamic axis."""

    batch: int
    sequence: int
    past: int
    side: int


# Tried in turn until the source runs. Exports often hold for one batch size, one image size, an empty cache or a
# single new token only, and a waveform has to outlast the first convolution.
SIZES = (Sizes(2, 16, 4, 64), Sizes(1, 8, 0, 224), Sizes(1, 1, 4, 32), Sizes(1, 4096, 0, 256))


class CannotGenerate(Exception):
    """The message says which input is the obstacle."""


def _readers(start: Value | None) -> Iterator[tuple[Node, Value]]:
    """The nodes that read a value, as it is or rearranged."""
    queue, seen = [start] if start else [], set()
    while queue:
        value = queue.pop()
        for node in value.consumers:
            yield node, value
            if node.op in _CARRIERS and node.input(0) is value and node.output and node not in seen:
                seen.add(node)
                queue.append(node.output)


class Generator:
    """`dims` sets the length of named axes."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel, dims: Mapping[str, int]) -> None:
        self.source, self.quantized, self.dims = source, quantized, dims
        self.inputs = required_inputs(source)

    def sample(self, index: int, sizes: Sizes) -> Sample:
        """Odd samples turn flags off and pad their masks."""
        shapes = self._shapes(sizes)
        if sum(map(prod, shapes.values())) > MAX_ELEMENTS:
            raise CannotGenerate(f"the inputs would have more than {MAX_ELEMENTS:,} values")
        past = max((shape[-2] for name, shape in shapes.items() if _CACHE.search(name) and len(shape) > 2), default=0)
        rng, sample = np.random.default_rng(index), {}
        for wanted in self.inputs:
            if wanted.dtype is dtypes.STRING or wanted.shape is None:
                raise CannotGenerate(f"the input {wanted.name} is text, or has no stated shape")
            shape, name = shapes[wanted.name], wanted.name.lower()
            if "mask" in name and shape:
                values = _mask(shape, padded=index % 2 == 1)
                values = ~values if "padding" in name and wanted.dtype is dtypes.BOOL else values
            elif wanted.dtype is dtypes.BOOL:
                values = np.full(shape, index % 2 == 0) if prod(shape) == 1 else rng.random(shape) < 0.5
            elif wanted.dtype.is_float:
                values = self._floats(wanted, shape, rng)
            else:
                values = self._integers(wanted, shape, rng, index, sizes._replace(past=past))
            sample[wanted.name] = np.asarray(values, bool if wanted.dtype is dtypes.BOOL else wanted.dtype.numpy)
        return sample

    def _shapes(self, sizes: Sizes) -> dict[str, Shape]:
        """An axis name has one length throughout. Masks come last, since theirs follow from the others'."""
        bound, shapes = dict(self.dims), {}
        lengths = {"past": 0, "new": sizes.sequence}
        for wanted in sorted(self.inputs, key=lambda wanted: "mask" in wanted.name.lower()):
            shape = []
            for axis, dim in enumerate(wanted.shape or ()):
                if isinstance(dim, str):
                    size = bound[dim] if dim in bound else self._length(wanted, axis, dim, sizes, bound, lengths)
                    if dim:
                        bound[dim] = size
                    if axis and _CACHE.search(wanted.name) and "encoder" not in wanted.name:
                        lengths["past"] = size
                    elif axis == 1 and wanted.dtype.is_integer and "mask" not in wanted.name.lower():
                        lengths["new"] = size
                shape.append(size if isinstance(dim, str) else dim)
            shapes[wanted.name] = tuple(shape)
        return shapes

    def _length(
        self, wanted: Input, axis: int, dim: str, sizes: Sizes, bound: Mapping[str, int], lengths: Mapping[str, int]
    ) -> int:
        rank, terms = len(wanted.shape or ()), [term.strip() for term in dim.split("+")]
        known = [int(term) if re.fullmatch(r"[0-9]{1,9}", term) else bound.get(term) for term in terms]
        if None not in known:  # as in "past_sequence_length + 1"
            return sum(filter(None, known))
        if "batch" in dim.lower() or (axis == 0 and not re.search("seq|len|time|token", dim.lower())):
            return sizes.batch
        if "mask" in wanted.name.lower() and axis == rank - 1 and "encoder" not in wanted.name:
            return lengths["past"] + lengths["new"]
        if _CACHE.search(wanted.name):
            return sizes.sequence if "encoder" in wanted.name else sizes.past
        return self._width(wanted, axis) or (sizes.side if rank > 3 and wanted.dtype.is_float else sizes.sequence)

    def _width(self, wanted: Input, axis: int) -> int | None:
        """The length that a weight demands of an axis that is declared dynamic."""
        value = self.source.graph.values[wanted.name]
        for node in value.consumers:
            weight = self.source.derived(Constants).get(node.input(1))
            if weight and len(weight.shape) > 1 and node.input(0) is value:
                if node.op == "Conv" and axis == 1:
                    return weight.shape[1] * max(1, node.integer("group", 1))
                if node.op in ("MatMul", "Gemm") and axis == len(wanted.shape or ()) - 1:
                    return weight.shape[-1 if node.integer("transB", 0) else -2]
        return None

    def _floats(self, wanted: Input, shape: Shape, rng: np.random.Generator) -> Array:
        """Normal values. The quantized model's range for the input, if it has one, spans eight standard deviations."""
        values, known = rng.standard_normal(shape, np.float32), self.quantized.derived(sites)
        for node, value in _readers(self.quantized.graph.values.get(wanted.name)):
            for site in known.get(node, ()):
                found = fixed_range(site, self.quantized) if site.writes and node.input(0) is value else None
                if found and not found.grid.dtype.is_wide_float:  # those have a range, but no calibration
                    middle, width = (found.low + found.high) / 2, found.high - found.low
                    mean = middle if abs(middle) > width / 4 else 0  # a range about zero is lopsided only by chance
                    return np.clip(mean + values * width / 8, found.low, found.high)
        return values

    def _integers(self, wanted: Input, shape: Shape, rng: np.random.Generator, index: int, sizes: Sizes) -> Array:
        name, rows = wanted.name.lower(), self._rows(wanted)
        if "pos" in name and shape:
            return np.broadcast_to(np.arange(sizes.past, sizes.past + shape[-1]) % (rows or 2**31), shape)
        if rows:
            return rng.integers(0, min(rows, int(wanted.dtype.range[1]) + 1), shape)
        if "len" in name:
            return np.full(shape, sizes.sequence)
        if wanted.dtype.bits == 8 and len(shape) > 2:  # pixels
            low, high = wanted.dtype.range
            return rng.integers(int(low), int(high) + 1, shape)
        return np.full(shape, 1 - index % 2) if prod(shape) == 1 else rng.integers(0, 2, shape)

    def _rows(self, wanted: Input) -> int:
        """The length of the shortest table that the input indexes, or 0."""
        found = []
        for node, value in _readers(self.source.graph.values[wanted.name]):
            slot = node.inputs.index(value)
            tables = {("Gather", 1): 0, ("EmbedLayerNormalization", 0): 2, ("EmbedLayerNormalization", 1): 4}
            table = self.source.derived(Constants).get(node.input(tables.get((node.op, slot))))
            axis = node.integer("axis", 0)
            if table and -len(table.shape) <= axis < len(table.shape):
                found.append(table.shape[axis])
        return min(found, default=0)


def _mask(shape: Shape, padded: bool) -> Array:
    """Every row attends to something: a row of nothing but padding makes NaN in sound models."""
    mask = np.ones(shape, bool)
    if padded and mask.size:
        (mask[-1] if len(shape) > 1 else mask)[..., shape[-1] - shape[-1] // 4 :] = False
    return mask
