"""The places in an ONNX model that may hold one of a checkpoint's tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import zip_longest

import numpy as np

from validator.bridges.samples import squeezed
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.match.layers import CONV_TRANSPOSE, LINEAR, Layer, Layers
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, Shape


class Role(Enum):
    MATRIX = auto()
    """The weight of a Linear layer."""
    KERNEL = auto()
    TABLE = auto()
    """What a Gather looks rows up in."""
    GAIN = auto()
    BIAS = auto()
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class Slot:
    """One use of one float constant."""

    layer: Layer
    role: Role
    constant: Constant
    """A matrix is turned to [outputs, inputs], as PyTorch keeps it."""

    @property
    def node(self) -> Node:
        return self.layer.node

    @property
    def name(self) -> str:
        return self.constant.stored.name

    @cached_property
    def shape(self) -> Shape:
        return squeezed(self.constant.shape)

    @property
    def is_layer_weight(self) -> bool:
        return self.role in (Role.MATRIX, Role.KERNEL) or (self.role is Role.TABLE and self.constant.is_quantized)

    def by_output(self, values: Array) -> Array:
        """Lay out a value for each output channel of a matrix or kernel so that it broadcasts to `shape`."""
        shape, groups = self.constant.shape, self.layer.groups
        if self.layer.kind != CONV_TRANSPOSE:
            values = values.reshape(-1, 1)
        elif groups == 1:
            values = values.reshape(1, -1)
        else:  # [inputs, outputs of the input's group]
            values = np.repeat(values.reshape(groups, -1), shape[0] // groups, axis=0)
        sizes = zip_longest(values.shape, shape, fillvalue=1)
        return values.reshape([size for size, whole in sizes if whole != 1])

    @cached_property
    def encoded(self) -> Encoded | None:
        """Its codes in `shape`; None if they cannot be decoded. Floats that the graph rounds are taken unrounded."""
        try:
            encoded = (self.constant.unrounded or self.constant).open()
        except DECODE_ERRORS:
            return None
        return encoded.reshaped(self.shape) if squeezed(encoded.shape) == self.shape else None


def find_slots(layers: Layers) -> Iterator[Slot]:
    """Yield in the order of the data's flow."""
    for layer in layers.all:
        for index, constant in layer.operands.items():
            if not constant.is_weight or not constant.size:
                continue
            role = _role(layer, index, constant)
            if role is Role.MATRIX and index == 1:
                yield Slot(layer, role, constant.transposed((1, 0)))
            elif layer.weight is None and _is_cut_or_rearranged(constant, role):
                yield Slot(layer, role, layers.constants.get(constant.stored) or constant)
            else:
                yield Slot(layer, role, constant)
        for bias in layer.biases:
            yield Slot(layer, Role.BIAS, bias.constant)


def _is_cut_or_rearranged(constant: Constant, role: Role) -> bool:
    """The graph takes a part or another view of a float tensor, as it does of a position table. All of it is judged."""
    if constant.is_quantized or constant.parts:
        return False
    return constant.size < constant.tensor.size or (role is not Role.TABLE and constant.shape != constant.tensor.shape)


def _role(layer: Layer, index: int, constant: Constant) -> Role:
    if layer.weight is not None and layer.kind == LINEAR:
        return Role.MATRIX if len(constant.shape) == 2 else Role.OTHER
    if layer.weight is not None:
        return Role.KERNEL
    if layer.kind == "Gather" and index == 0:
        return Role.TABLE
    if layer.kind == "Add":
        return Role.BIAS
    inputs = traits.GAIN_INPUTS.get(layer.kind)
    if inputs and index == inputs.gain:
        return Role.GAIN
    if inputs and index == inputs.shift:
        return Role.BIAS
    return Role.OTHER
