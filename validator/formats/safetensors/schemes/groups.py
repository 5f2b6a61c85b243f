"""Which weights share a scale: all, a row, a run of a row, a block, or the columns that g_idx names."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from validator.formats.safetensors.schemes.base import FLOATS, Fault, Layer, Parts
from validator.formats.safetensors.schemes.packing import FP8, ceil_div
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, InMemory, Lazy, Mapped, Shape, Spread, Taken
from validator.tensors.tensor import Tensor
from validator.weights.pair import Hypothesis

# The scale of a microscaling block is a power of two, stored as its exponent plus 127.
EXPONENTS = (dtypes.UINT8, dtypes.FLOAT8E8M0)


@dataclass(frozen=True, slots=True)
class Groups:
    shape: Shape
    """Of the weight: [outputs, inputs], or a stack of those."""
    size: Shape
    """The rows and columns of one group. The last group of an axis may be short."""
    label: str
    setting: str
    """What in the config says so."""
    index: Tensor | None = None
    """The group of each column, if the groups are not runs of neighbours."""
    block: Shape = ()
    """The size that the config declares, if the groups are blocks. It may exceed the weight's."""

    @staticmethod
    def per_tensor(shape: Shape, setting: str) -> Groups:
        return Groups(shape, shape, "per tensor", setting)

    @staticmethod
    def per_row(shape: Shape, setting: str) -> Groups:
        return Groups(shape, (1, shape[1]), "per channel", setting)

    @staticmethod
    def in_rows(shape: Shape, length: int | None, setting: str | None = None) -> Groups:
        """Group `length` neighbours of a row, or with None the whole row."""
        setting = setting or f"group_size {length or -1}"
        if length is None:
            return Groups.per_row(shape, setting)
        return Groups(shape, (1, min(length, shape[1])), f"g{length}", setting)

    @staticmethod
    def in_blocks(shape: Shape, block: Shape, key: str) -> Groups:
        """Group the rows and columns of a matrix, or of each matrix of a stack."""
        size = (*[1] * (len(shape) - 2), *map(min, block, shape[-2:]))
        return Groups(
            shape, size, f"{block[0]}x{block[1]}", f"{key} {list(block)}", block=block if block[0] > 1 else ()
        )

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.size))

    @property
    def count(self) -> int:
        return prod(self.counts)

    def scales(self, parts: Parts, part: str, types: tuple[DType, ...] = FLOATS) -> Tensor:
        return parts.shaped(part, Fault.SCALE, types, self.counts, self.setting)

    def spread(self, per_group: Lazy) -> Lazy:
        """Give each weight the scale or zero point of its group."""
        if self.index:
            return _ByGroupIndex(per_group, self.index, axis=1)
        return Spread(per_group, self.shape, self.size)

    def encode(self, codes: Lazy, grid: Grid, scales: Lazy, scale_type: DType, zeros: Lazy | None = None) -> Encoded:
        """Join codes with the scale and zero point of each group."""
        zero = self.spread(zeros) if zeros else None
        return Encoded(codes, grid, self.spread(scales), zero, scale_type, () if self.index else self.size)

    def with_index(self, parts: Parts, part: str, *, act_order: bool, key: str) -> Groups:
        """Apply the module's g_idx. `act_order` is what the config says under `key`."""
        if part not in parts and not act_order:
            return self
        columns = self.shape[1]
        tensor = parts.shaped(part, Fault.GROUP_INDEX, (dtypes.INT32, dtypes.INT64), (columns,), f"`{key}`")
        index = tensor.array()
        in_order = np.arange(columns) // self.size[1]
        is_unset = not act_order and np.all(index == -1)  # as older versions of compressed-tensors leave it
        if is_unset or np.array_equal(index, in_order):
            return self
        if not np.array_equal(np.sort(index), in_order):
            message = (
                f"its values, from {index.min()} to {index.max()}, do not give each of {self.counts[1]} groups "
                f"its {self.size[1]} columns"
            )
            raise parts.error(Fault.GROUP_INDEX, part, message)
        if not act_order:
            message = f"it reorders the columns, but `{key}` does not say so, and loaders then ignore it"
            raise parts.error(Fault.GROUP_INDEX, part, message)
        return replace(self, index=tensor)


class _ByGroupIndex(Lazy):
    """One element for each group, repeated as g_idx says. The index stays on disk, as a model has thousands."""

    __slots__ = ("axis", "index", "per_group")

    def __init__(self, per_group: Lazy, index: Tensor, axis: int) -> None:
        self.per_group = per_group
        self.index = index
        self.axis = axis
        self.shape = (*per_group.shape[:axis], index.size, *per_group.shape[axis + 1 :])

    def read(self, box: Box) -> Array:
        return Taken(self.per_group, self.axis, self.index.array()).read(box)

    def _permuted(self, perm: Shape) -> Lazy:
        return _ByGroupIndex(self.per_group.transposed(perm), self.index, perm.index(self.axis))


def scaled_floats(parts: Parts, codes: Tensor, scale_part: str, groups: Groups) -> Layer:
    """Decode float8 or float4 codes, times a float scale for each group."""
    scales = groups.scales(parts, scale_part)
    encoded = groups.encode(codes, Grid(codes.dtype), scales, scales.dtype)
    return Layer(encoded, f"FP{codes.dtype.bits} {groups.label}", (scales,), block=groups.block)


def microscaled(parts: Parts, codes: Tensor, scale_part: str, groups: Groups) -> Layer:
    """Decode float8 or float4 codes, times a power of two for each group."""
    scales = groups.scales(parts, scale_part, EXPONENTS).viewed(dtypes.FLOAT8E8M0, groups.counts)
    encoded = groups.encode(codes, Grid(codes.dtype), scales, dtypes.FLOAT)
    return Layer(encoded, f"MXFP{codes.dtype.bits}", (scales,), block=groups.block)


def nvfp4(parts: Parts, codes: Tensor, groups: Groups, overall_part: str, *, divides: bool) -> Layer:
    """Decode float4 codes, times a float8 scale for each group, times or over one scale for the tensor."""
    local = groups.scales(parts, "weight_scale", FP8)
    overall = parts.shaped(overall_part, Fault.SCALE, FLOATS, (1, 1), "NVFP4")

    def read_with(*, divides: bool) -> Encoded:
        factor = InMemory(overall.array().astype(np.float32), local.shape)
        scale = Mapped(np.divide if divides else np.multiply, local, factor)
        # The codes were rounded against the stored scales, in the model's own float type.
        return groups.encode(codes, Grid(codes.dtype), scale, dtypes.BFLOAT16)

    def hypotheses() -> list[Hypothesis]:
        found, meant = ("multiplier", "divisor") if divides else ("divisor", "multiplier")
        sentence = f"the scale is inverted: {overall_part} holds a {found}, where this format stores a {meant}"
        hint = "Store its reciprocal. ModelOpt's weight_scale_2 multiplies, and weight_global_scale divides."
        return [Hypothesis(sentence=sentence, hint=hint, stored=read_with(divides=not divides))]

    return Layer(read_with(divides=divides), "NVFP4", (local, overall), hypotheses=hypotheses, global_scale=overall)


def zero_points_of_offsets(scales: Lazy, offsets: Lazy) -> Lazy:
    """Give the position among the codes that stands for zero, where a value is code * scale + offset."""

    def position(scale: Array, offset: Array) -> Array:
        zero: Array = np.zeros(scale.shape, np.float32)
        np.divide(-offset, scale, dtype=np.float32, out=zero, where=scale != 0)
        return zero

    return Mapped(position, scales, offsets)


def regrouped(encoded: Encoded, shape: Shape) -> Encoded:
    """Give a weight its own shape, from a matrix whose rows or columns are its groups."""
    length = encoded.shape[1]
    if len(shape) != 2 or encoded.group != (1, length) or shape[1] % length:
        return encoded.reshaped(shape)
    counts = (shape[0], shape[1] // length)

    def in_shape(array: Lazy) -> Lazy:
        if isinstance(array, Spread):
            return Spread(array.inner.reshaped(counts), shape, encoded.group)
        return array.reshaped(shape)

    return encoded.apply(in_shape, encoded.group)
