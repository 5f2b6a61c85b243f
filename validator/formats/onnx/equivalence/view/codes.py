"""Reads quantized operators as the float ones that they stand for."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.equivalence.terms import FLOAT, Literal, TensorType
from validator.formats.onnx.equivalence.view.literals import read_small
from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import geometry, traits
from validator.formats.onnx.graph.constants import Constant, Constants
from validator.formats.onnx.graph.walk import downstream, origin, upstream
from validator.formats.onnx.schemes import dynamic, sites
from validator.formats.onnx.schemes.site import Site
from validator.tensors import dtypes
from validator.tensors.lazy import Array, InMemory, Lazy, Mapped

INTEGER_PRODUCTS = frozenset({"MatMulInteger", "ConvInteger"})
PASS_CODES = traits.KEEP_CODES | traits.CONCATS | traits.CHOICES
_ROUNDS_A_BIAS = traits.RESHAPES | {"Cast", "Floor", "Round"}
# Real graphs dequantize within a few nodes of where they pick codes from a table.
_MAX_HOPS = 8
# The relative error of weights that were rounded to 8 bits with one scale, and have some outliers.
_INT8_ROUNDING = 0.015


class ForeignScale(NamedTuple):
    """A Mul of two scales that does not read the one with which the activation was quantized."""

    node: Node
    used: Value
    own: Value


class Rescaling(NamedTuple):
    product: Node
    mul: Node
    foreign: ForeignScale | None = None
    bias: Constant | None = None
    """Floats that the graph turns into steps of the Mul's factor, and adds to the integer sums."""


class Codes:
    """The quantized tensors of one model."""

    def __init__(self, model: OnnxModel, constants: Constants) -> None:
        self.sites = model.derived(sites)
        self._constants = constants

    def rescaling(self, product: Node) -> Rescaling | None:
        """Find the Mul that turns an integer product into floats, if it applies a product of two scales."""
        found = dynamic.rescaling(product)
        if found is None:
            return None
        *casts, last = downstream(product.output, traits.CASTS)
        if any(map(_wraps, casts)):
            return None
        if last is not found.mul:
            bias = self._bias_in_steps(last, found)
            is_scaled = all(site.scale for site in self.sites[product])
            return Rescaling(product, found.mul, bias=bias) if bias and is_scaled else None
        scales = origin(found.factor, traits.PASS_THROUGH).producer
        if scales is None or scales.op != "Mul":
            return None
        operands = self.sites[product]
        if all(site.scale for site in operands):
            return Rescaling(product, found.mul)
        computed = [value for value in scales.inputs if value and self._constants.get(value) is None]
        if len(computed) == 1 and operands[0].scale is not None:
            return Rescaling(product, found.mul, ForeignScale(scales, computed[0], operands[0].scale))
        return None

    def _bias_in_steps(self, add: Node, rescaling: dynamic.Rescaling) -> Constant | None:
        """Read the addend of the sums, if it is Reshape(Cast(Floor(bias / factor))) as older quantizers write it."""
        if add.op != "Add" or [*downstream(add.output, traits.CASTS)][-1:] != [rescaling.mul]:
            return None
        for addend in add.inputs:
            *between, division = [*upstream(addend, _ROUNDS_A_BIAS)] or [add]
            if division.op != "Div" or division.input(1) is not rescaling.factor:
                continue
            bias = self._constants.get(division.input(0))
            for node in reversed(between):
                if bias and node.op in traits.RESHAPES:
                    shape = geometry.new_shape(node, bias.shape, self._constants.integers)
                    bias = bias.reshaped(shape) if shape else None
                elif node.op == "Cast" and dtypes.by_code(node.integer("to", 0)).bits < dtypes.INT32.bits:
                    return None
            return bias
        return None

    def decoded(self, node: Node, value: Value, codes: Constant) -> Constant:
        """Return a constant that a node reads, as floats if it holds codes."""
        for site in self.sites.get(node, ()):
            if site.data is value and not site.writes:
                return self._constants.decoded(site, codes) or codes
        is_narrow = codes.tensor.dtype.is_integer and codes.tensor.dtype.bits <= 16
        if is_narrow and node.op in PASS_CODES and (later := self._site_after(node)) is not None:
            return self._constants.decoded(replace(later, axis=-1, block=0), codes) or codes
        return codes

    def _site_after(self, node: Node) -> Site | None:
        """Find how the codes that a Gather or Pad puts out are dequantized."""
        value = node.output
        for _ in range(_MAX_HOPS):
            if value is None:
                break
            for reader in value.consumers:
                for site in self.sites.get(reader, ()):
                    if site.data is value and not site.writes:
                        return site
            value = next((reader.output for reader in value.consumers if reader.op in PASS_CODES), None)
        return None

    def unscaled(self, site: Site) -> Literal | None:
        """Return an integer product's constant operand less its zero point, for when its scale is not known."""
        codes = self._constants.get(site.data)
        zero = self._small(site.zero_point) if site.zero_point else np.zeros(())
        if codes is None or zero is None:
            return None
        if site.node.op == "ConvInteger" and zero.size > 1:
            zero = zero.reshape((-1,) + (1,) * (len(codes.shape) - 1))
        if zero.ndim > len(codes.shape) or any(n not in (1, m) for n, m in zip(zero.shape[::-1], codes.shape[::-1])):  # noqa: B905
            return None
        offset = InMemory(zero.astype(FLOAT), codes.shape)

        def opened() -> Lazy:
            return Mapped(np.subtract, codes.open().values(), offset)

        return Literal(codes.stored.name, TensorType(codes.shape, FLOAT), opened, lambda: _INT8_ROUNDING)

    def _small(self, value: Value | None) -> Array | None:
        constant = self._constants.get(value)
        if constant is None or len(constant.shape) > 1:
            return None
        return read_small(constant)


def _wraps(cast: Node) -> bool:
    """Tell whether a cast is to integers that cannot hold the sums of a product."""
    to = dtypes.by_code(cast.integer("to", 0))
    return to.is_integer and to.bits < dtypes.INT32.bits
