"""Values that follow from stored tensors alone, seen through dequantization, casts and changes of layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from types import MethodType
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import geometry, traits
from validator.formats.onnx.graph.shape_arithmetic import ShapeArithmetic
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.schemes import OPERATORS, linear, sites
from validator.formats.onnx.schemes.site import Family, LayoutError, Part, Site, Undecodable
from validator.system.errors import ReadError
from validator.system.limits import MAX_RANK
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, InMemory, Mapped, Shape, Window, extent
from validator.tensors.tensor import Tensor

DECODE_ERRORS = (ReadError, LayoutError, Undecodable)
# Reading a constant recurses once for each link. Real chains have a handful, and a longer one is left alone.
MAX_LINKS = 32
# A scale may itself be dequantized, cast and reshaped. It is read for every part of its tensor, so it stays simple.
_MAX_PARAMETER_LINKS = 4

_GRIDS = {code: Grid(dtype) for code, dtype in dtypes.BY_CODE.items()}
_IDENTITY_PERMS = [tuple(range(rank)) for rank in range(MAX_RANK + 1)]


class View(NamedTuple):
    """How a constant is a transpose of another or, without `perm`, a reshape."""

    base: Constant
    perm: Shape | None = None


class Constant(NamedTuple):
    stored: Value
    """The initializer or Constant node that the values come from."""
    shape: Shape
    open: Callable[[], Encoded]
    """Reads no large data yet. Raises one of DECODE_ERRORS, as may reading from the result."""
    perm: Shape | None = None
    """If the stored tensor was at most transposed on the way: how."""
    site: Site | None = None
    """The operator that dequantizes it, if any."""
    unrounded: Constant | None = None
    """If the file holds floats, and the graph quantizes them as it runs: those floats, in this layout."""
    links: int = 0
    """How many operations lie between the stored tensors and these values."""
    parts: tuple[Constant, ...] = ()
    """If it is computed: the stored constants that go into it. `stored` is then the largest of them."""
    view: View | None = None
    """Lets a run of transposes, or of reshapes, count as one link."""

    @property
    def tensor(self) -> Tensor:
        assert self.stored.tensor is not None
        return self.stored.tensor

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.site is not None

    @property
    def is_weight(self) -> bool:
        """It stands for floats: not a shape, an index or a flag."""
        return self.site is not None or self.tensor.dtype.is_float

    @property
    def terms(self) -> tuple[Constant, ...]:
        """The stored constants that go into it: its parts, or itself."""
        return self.parts or (self,)

    def array(self) -> Array:
        """Return the decoded values at once, for a constant known to be small."""
        if not self.links and self.tensor.dtype.bits:
            return self.tensor.array()
        if not self.size:
            return np.zeros(0, np.float32)
        return self.open().values().array()

    def transposed(self, perm: Sequence[int]) -> Constant:
        if self.view and self.view.perm is not None:
            return self.view.base.transposed(_permute(self.view.perm, perm))
        total = None
        if self.perm is not None:
            total = _permute(self.perm, perm)
        moved = self._changed(_permute(self.shape, perm), lambda encoded: encoded.transposed(perm), total)
        return moved._replace(view=View(self, tuple(perm)))

    def reshaped(self, shape: Shape) -> Constant:
        if shape == self.shape:
            return self
        if self.view and self.view.perm is None:
            return self.view.base.reshaped(shape)
        return self._changed(shape, lambda encoded: encoded.reshaped(shape), None)._replace(view=View(self))

    def window(self, box: Box) -> Constant:
        return self._changed(extent(box), lambda encoded: encoded.apply(partial(Window, box=box)), None)

    def _changed(self, shape: Shape, change: Callable[[Encoded], Encoded], perm: Shape | None) -> Constant:
        unrounded = self.unrounded
        if unrounded is not None:
            unrounded = unrounded._changed(shape, change, perm)
        links = self.links + 1
        return Constant(self.stored, shape, lambda: change(self.open()), perm, self.site, unrounded, links, self.parts)


def _permute(items: Shape, perm: Sequence[int]) -> Shape:
    return tuple(items[axis] for axis in perm)


def is_neutral(constant: Constant) -> bool:
    """Tell whether it is all zeros or all ones, which optimizers drop from an Add or Mul. Raises DECODE_ERRORS."""
    values = constant.open().values()
    return values.is_all(0) or values.is_all(1)


def _open_stored(tensor: Tensor) -> Encoded:
    if problem := tensor.problem:
        raise ReadError(problem.damage, problem.message, problem.file)
    if tensor.dtype.kind == "other":
        raise Undecodable(f"{tensor.name} is of type {tensor.dtype.name}")
    return Encoded(tensor, _GRIDS[tensor.dtype.code])


class Constants:
    """The constant behind each value that has one. Get it with `model.derived(Constants)`."""

    def __init__(self, model: OnnxModel) -> None:
        self._sites = model.derived(sites)
        self._derived: dict[Value | None, Constant] = {}
        self._shape_arithmetic = ShapeArithmetic(model, self._shape_of)
        self.absorbed: set[Node] = set()
        """The nodes that only dequantize, cast or rearrange a constant."""
        for node in model.derived(sorted_nodes):
            self._visit(node)

    def _visit(self, node: Node) -> None:
        data = self.get(node.input(0))
        if data is None or data.links >= MAX_LINKS or node.output is None:
            return
        for value, result in zip(node.outputs, self._outputs(node, data), strict=False):
            if value is not None and result is not None:
                self._derived[value] = result
                self.absorbed.add(node)

    def get(self, value: Value | None) -> Constant | None:
        if value is None:
            return None
        tensor = value.tensor
        if tensor is None:
            return self._derived.get(value)
        # A bound method is the cheapest closure, and this is called for most inputs of most nodes.
        return Constant(value, tensor.shape, MethodType(_open_stored, tensor), _IDENTITY_PERMS[len(tensor.shape)])

    def is_constant(self, value: Value | None) -> bool:
        """Tell whether `get` would give a constant, at less cost."""
        return value is not None and (value.tensor is not None or value in self._derived)

    def integers(self, value: Value | None) -> list[int] | None:
        """Read a short list of integers, such as a shape or axes, that is stored or follows from fixed shapes."""
        constant = self.get(value)
        if constant is None:
            return _as_integers(self._shape_arithmetic.numbers(value))
        if constant.is_weight or constant.size > MAX_RANK:
            return None
        if not (constant.tensor.readable and constant.tensor.dtype.is_integer):
            return None
        return [int(item) for item in constant.array().flat]

    def _shape_of(self, value: Value) -> Shape | None:
        if constant := self.get(value):
            return constant.shape
        return None

    def decoded(self, site: Site, data: Constant | None = None) -> Constant | None:
        """Return the floats that a site's codes stand for, or None if the codes are not constant."""
        codes = data or self.get(site.data)
        if codes is None:
            return None
        operator = OPERATORS[site.node.domain, site.node.op]
        shape = codes.shape
        perm = codes.perm
        if operator.repacks:
            shape = self._unpacked_shape(site, codes)
            perm = None
        unrounded = codes.unrounded
        if unrounded is None and operator.family is Family.BLOCK_FLOAT:
            unrounded = codes
        links = self._links(codes, site)
        return Constant(codes.stored, shape, lambda: self._decode(site, codes.open()), perm, site, unrounded, links)

    def _unpacked_shape(self, site: Site, codes: Constant) -> Shape:
        """Codes that cannot be decoded still need a shape, by which their layer is matched."""
        try:
            return self._decode(site, codes.open()).shape
        except DECODE_ERRORS:
            node = site.node
            if "K" not in node.attributes:
                return codes.shape
            if node.op == "GatherPacked":
                return (*codes.shape[:1], node.integer("K", 0))
            return node.integer("K", 0), node.integer("N", 0)

    def _links(self, data: Constant, site: Site) -> int:
        """The parameters' links count too, or a chain of scales that are dequantized in turn would have no bound."""
        links = data.links + 1
        for parameter in (site.scale, site.zero_point):
            if parameter in self._derived:
                links += self._derived[parameter].links
        return links

    def _parameter(self, value: Value | None, what: str) -> Encoded | None:
        if value is None:
            return None
        if value.tensor is not None:
            return _open_stored(value.tensor)
        constant = self._derived.get(value)
        if constant is None or constant.links > _MAX_PARAMETER_LINKS:
            raise Undecodable(f"its {what} {value.name} is not a constant")
        return constant.open()

    def _decode(self, site: Site, data: Encoded) -> Encoded:
        scale = self._parameter(site.scale, "scale")
        zero = self._parameter(site.zero_point, "zero point")
        if not prod(data.shape):
            raise Undecodable(f"{site.data.name} is empty")
        if data.scale is not None:
            data = Encoded(data.values(), Grid(dtypes.FLOAT))
        decoded = site.decoder(site, data, scale, zero)
        input_scale = self._parameter(site.input_scale, "input scale")
        if input_scale is None or decoded.scale is None:
            return decoded
        if prod(input_scale.shape) != 1:
            message = f"the input scale has the shape {list(input_scale.shape)}, but must be a scalar"
            raise LayoutError(Part.SCALE, message)
        factor = InMemory(input_scale.values().array().reshape(()), decoded.shape)
        return decoded._replace(scale=Mapped(np.multiply, decoded.scale, factor))

    def _outputs(self, node: Node, data: Constant) -> Sequence[Constant | None]:
        """Return what a node makes of the constant at its first input, as far as that is constant too."""
        if node in self._sites:
            return [self._through_quantizer(node, data)]
        if node.domain:
            return []
        if node.op in traits.SLICES:
            return [data.window(box) for box in self._kept_parts(node, data)]
        return [self._rearranged(node, data)]

    def _kept_parts(self, node: Node, data: Constant) -> list[Box]:
        if not data.is_weight or min(data.shape, default=0) <= 0:
            return []
        if node.op == "Split":
            return geometry.split_boxes(node, data.shape, self.integers)
        if box := geometry.slice_box(node, data.shape, self.integers):
            return [box]
        return []

    def _rearranged(self, node: Node, data: Constant) -> Constant | None:
        if node.op == "Identity" or _is_harmless_cast(node, data):
            return data
        if node.op in traits.TRANSPOSES:
            perm = geometry.permutation(node, len(data.shape))
            if perm is not None:
                return data.transposed(perm)
        elif node.op in traits.RESHAPES:
            shape = geometry.new_shape(node, data.shape, self.integers)
            if shape is not None:
                return data.reshaped(shape)
        return None

    def _through_quantizer(self, node: Node, data: Constant) -> Constant | None:
        if OPERATORS[node.domain, node.op].family not in (Family.QDQ, Family.BLOCK_FLOAT):
            return None
        for value in node.inputs:
            if value is not None and not self.is_constant(value):
                return None
        (site,) = self._sites[node]
        if not site.writes:
            return self.decoded(site, data)
        opener = partial(self._quantize, site, data)
        links = self._links(data, site)
        return Constant(data.stored, data.shape, opener, data.perm, site, data.unrounded or data, links)

    def _quantize(self, site: Site, data: Constant) -> Encoded:
        """Return the codes that a QuantizeLinear makes of a stored float tensor."""
        floats = data.open()
        if not data.size:
            raise Undecodable(f"{data.stored.name} is empty")
        scale = self._parameter(site.scale, "scale")
        zero = self._parameter(site.zero_point, "zero point")
        laid_out = linear.decode(site, floats, scale, zero)
        assert laid_out.scale is not None
        inputs = [floats.values(), laid_out.scale]
        grid = Grid(dtypes.by_code(site.node.integer("output_dtype", 0) or dtypes.UINT8.code))
        if zero is not None:
            assert laid_out.zero is not None
            inputs.append(laid_out.zero)
            grid = zero.grid
        if grid.dtype.kind == "other":
            raise Undecodable(f"{site.node.label} quantizes to {grid.dtype.name}")
        return Encoded(Mapped(partial(_nearest_codes, grid), *inputs), grid)


def _as_integers(numbers: Array | None) -> list[int] | None:
    if numbers is None or not np.isfinite(numbers).all():
        return None
    return [int(number) for number in numbers]


def _nearest_codes(grid: Grid, values: Array, scale: Array, zero: Array | None = None) -> Array:
    position = values.astype(np.float32) / scale.astype(np.float32)
    if grid.uniform:  # ties go to the even number before the zero point is added
        position = np.rint(position).astype(np.float64)
    if zero is not None:
        position = position + zero
    return grid.nearest(position)


def _is_harmless_cast(node: Node, data: Constant) -> bool:
    """A cast between float types is left out, since the values that count are the stored ones. So is a widening."""
    if node.op not in traits.CASTS:
        return False
    if node.op == "CastLike":
        return data.is_weight
    target = dtypes.by_code(node.integer("to", 0))
    if data.is_weight:
        return target.is_wide_float
    return target.is_integer and target.bits >= data.tensor.dtype.bits
