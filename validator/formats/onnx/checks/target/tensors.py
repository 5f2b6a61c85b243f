"""The properties of a quantized tensor that a profile may test. None means that one is not known."""

from __future__ import annotations

from functools import cached_property
from math import prod

import numpy as np

from validator.formats.onnx.checks.target.parts import NodePart
from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant, Constants
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.walk import final_readers, sole_reader
from validator.formats.onnx.schemes import float_inputs, float_op, linear
from validator.formats.onnx.schemes.site import Family, Site
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Array

# `reduce_range` keeps signed weights within this.
SEVEN_BIT_LIMIT = 64
_UNQUANTIZED = 0


class TensorPart:
    """The codes that one operator reads or writes."""

    def __init__(self, model: OnnxModel, site: Site) -> None:
        operator = NodePart(model, site.node)
        self.op = operator.op
        self.family = operator.family
        self.is_quark = operator.is_quark
        self.has_group_index = operator.has_group_index
        self.block = site.block
        """0 without blocks."""
        self._site = site
        self._constants = model.derived(Constants)
        self._types = model.derived(Inference)
        self._stored = self._constants.get(site.data)

    @property
    def name(self) -> str:
        """A weight goes by its stored tensor, and an activation by its codes."""
        if self._stored:
            return self._stored.stored.name
        return self._site.data.name

    @property
    def description(self) -> str:
        layout = {"tensor": "with one scale", "channel": "per channel", "block": f"in blocks of {self.block}"}
        text = f"{self.name} at {self._site.node.label} is {self.codes or 'quantized'}"
        if self.granularity:
            text += f" {layout[self.granularity]}"
        if self.zero_point == "uniform":
            assert self._zero_points is not None
            text += f", with the zero point {self._zero_points.flat[0]:g}"
        if self._layer and self.role == "weight":
            text += f", for {self._layer.label} with {self.layer_input_codes or 'float'} inputs"
        return text

    @property
    def role(self) -> str:
        return "weight" if self._stored else "activation"

    @cached_property
    def codes(self) -> str | None:
        """Their type, such as `int8` or `float8e4m3fn`."""
        if self._is_packed:
            return f"uint{self.bits}"
        return _type_name(self._code_type)

    @property
    def bits(self) -> int | None:
        if self._is_packed:
            return self._site.node.integer("bits", 4)
        return self._code_type and self._code_type.bits

    @property
    def scales(self) -> str | None:
        """Their type."""
        return _type_name(self._types.type_of(self._site.scale).dtype)

    @property
    def granularity(self) -> str | None:
        """What has a scale of its own: the `tensor`, each `channel` or each `block`."""
        if self.block:
            return "block"
        scale = self._constants.get(self._site.scale)
        if scale is None:
            return None
        return "channel" if scale.size > 1 else "tensor"

    @property
    def zero_point(self) -> str | None:
        """`zero`, `uniform` for one other value throughout, `varying`, or `computed` as the model runs."""
        if self._site.zero_point is None:
            return "zero"
        if self._constants.get(self._site.zero_point) is None:
            return "computed"
        values = self._zero_points
        if values is None:
            return None
        if not values.any():
            return "zero"
        return "uniform" if values.min() == values.max() else "varying"

    @property
    def zero_point_count(self) -> int | None:
        return None if self._zero_points is None else self._zero_points.size

    @property
    def has_float_zero_points(self) -> bool:
        dtype = self._types.type_of(self._site.zero_point).dtype
        return dtype is not None and dtype.is_wide_float

    @property
    def read_by(self) -> str | None:
        """The operator that takes the node's result as it is."""
        reader = sole_reader(self._site.node.output)
        return reader.op if reader else None

    @property
    def has_positive_scales(self) -> bool | None:
        scales = _values(self._constants.get(self._site.scale))
        if scales is None:
            return None
        return bool((scales > 0).all())

    @property
    def uses_eighth_bit(self) -> bool | None:
        """A signed weight has codes that `reduce_range` would not give."""
        if self._stored is None:
            return None
        try:
            chunks = self._stored.open().codes.chunks()
            return any(max(-int(chunk.min()), int(chunk.max())) > SEVEN_BIT_LIMIT for chunk in chunks)
        except DECODE_ERRORS:
            return None

    @property
    def elements(self) -> int | None:
        return self._stored and prod(self._stored.shape)

    @property
    def stored_rank(self) -> int | None:
        return self._stored and len(self._stored.shape)

    @property
    def axes_after_block(self) -> int | None:
        """How many axes follow the one that has the blocks."""
        shape = self._types.type_of(self._site.data).shape
        if not self.block or not shape or self._site.axis is None:
            return None
        return len(shape) - 1 - self._site.axis % len(shape)

    @property
    def has_whole_blocks(self) -> bool | None:
        if self.op == "MatMulNBits" and self.block:
            return self._site.node.integer("K", 0) % self.block == 0
        if self.axes_after_block is None:
            return None
        length = (self._types.type_of(self._site.data).shape or ())[-1 - self.axes_after_block]
        if not isinstance(length, int):
            return None
        return length % self.block == 0

    @property
    def layer(self) -> str | None:
        """The float operator of the layer that uses the tensor."""
        if self._layer is None:
            return None
        return float_op(self._layer)

    @property
    def layer_input_codes(self) -> str | None:
        return _type_name(self._layer_input_type)

    @property
    def layer_input_bits(self) -> int | None:
        """The bits of the integers that the layer's other input is quantized to; 0 if it is float."""
        if self._layer is None:
            return None
        return _integer_bits(self._layer_input_type)

    @property
    def layer_output_bits(self) -> int | None:
        """The same for the layer's output."""
        if self._layer is None:
            return None
        reader = sole_reader(self._layer.output)
        if reader is None or reader.op not in linear.QUANTIZERS:
            return _UNQUANTIZED
        return _integer_bits(self._types.type_of(reader.output).dtype)

    @property
    def layer_input_rank(self) -> int | None:
        shape = self._types.type_of(self._layer_input).shape
        if shape is None:
            return None
        return len(shape)

    @property
    def _is_packed(self) -> bool:
        """Several codes share each stored byte, or may."""
        return self.family == Family.WEIGHT_ONLY and self._code_type is dtypes.UINT8

    @cached_property
    def _code_type(self) -> DType | None:
        return self._types.type_of(self._site.data).dtype or self._types.type_of(self._site.zero_point).dtype

    @cached_property
    def _zero_points(self) -> Array | None:
        return _values(self._constants.get(self._site.zero_point))

    @cached_property
    def _layer(self) -> Node | None:
        node = self._site.node
        if float_op(node) != "Identity":
            return node
        if node.output is None:
            return None
        readers = [reader for reader, _ in final_readers(node.output, traits.KEEP_VALUES)]
        return next((reader for reader in readers if reader.op in traits.WEIGHTED), next(iter(readers), None))

    @cached_property
    def _layer_input(self) -> Value | None:
        """The first input of the layer that is no constant."""
        if self._layer is None:
            return None
        return next((value for value in float_inputs(self._layer) if not self._constants.get(value)), None)

    @property
    def _layer_input_type(self) -> DType | None:
        """The type of the codes that the layer's input is, or is dequantized from."""
        value = self._layer_input
        if value and value.producer and value.producer.op in linear.DEQUANTIZERS:
            return self._types.type_of(value.producer.input(0)).dtype
        takes_codes = self._layer is self._site.node and self.family != Family.WEIGHT_ONLY
        dtype = self._types.type_of(value).dtype
        if takes_codes and dtype and dtype.is_integer:
            return dtype
        return None


def _type_name(dtype: DType | None) -> str | None:
    return dtype and dtype.name.lower()


def _integer_bits(dtype: DType | None) -> int:
    if dtype is None or not dtype.is_integer:
        return _UNQUANTIZED
    return dtype.bits


def _values(constant: Constant | None) -> Array | None:
    if constant is None or not constant.size:
        return None
    try:
        return constant.array().astype(np.float32)
    except DECODE_ERRORS:
        return None
