"""Values that follow from stored tensors alone, seen through dequantization, casts and changes of layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from types import MethodType
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.schemes import linear, operator_of, sites
from validator.formats.onnx.schemes.site import Family, LayoutError, Site, Undecodable
from validator.system.errors import ReadError
from validator.system.limits import MAX_RANK
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, InMemory, Mapped, Shape, Window, extent, whole
from validator.tensors.tensor import Tensor

DECODE_ERRORS = (ReadError, LayoutError, Undecodable)
# Real chains have a handful of links; a longer one is treated as any other computation.
MAX_CHAIN = 32
_GRIDS = {code: Grid(dtype) for code, dtype in dtypes.BY_CODE.items()}
_UNMOVED = [tuple(range(rank)) for rank in range(MAX_RANK + 1)]
_SHAPERS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})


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
    parts: tuple[Constant, ...] = ()
    """If it is computed: the stored constants that go into it. `stored` is then the largest of them."""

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

    def array(self) -> Array:
        """The decoded values at once, for a constant known to be small."""
        if not self.links and self.tensor.dtype.bits:
            return self.tensor.array()
        return self.open().values().array() if self.size else np.zeros(0, np.float32)

    def _view(self, shape: Shape, change: Callable[[Encoded], Encoded], perm: Shape | None) -> Constant:
        unrounded = self.unrounded and self.unrounded._view(shape, change, perm)
        return Constant(
            self.stored, shape, lambda: change(self.open()), perm, self.site, unrounded, self.links + 1, self.parts
        )

    def transposed(self, perm: Sequence[int]) -> Constant:
        total = None if self.perm is None else tuple(self.perm[axis] for axis in perm)
        return self._view(tuple(self.shape[axis] for axis in perm), lambda encoded: encoded.transposed(perm), total)

    def reshaped(self, shape: Shape) -> Constant:
        return self if shape == self.shape else self._view(shape, lambda encoded: encoded.reshaped(shape), None)

    def window(self, box: Box) -> Constant:
        return self._view(extent(box), lambda encoded: encoded.apply(lambda array: Window(array, box)), None)


def is_neutral(constant: Constant) -> bool:
    """All zeros or all ones: optimizers drop the Add or Mul that reads such. Raises one of DECODE_ERRORS."""
    values = constant.open().values()
    return any(all((chunk == neutral).all() for chunk in values.chunks()) for neutral in (0, 1))


def _open_stored(tensor: Tensor) -> Encoded:
    if problem := tensor.problem:
        raise ReadError(problem.damage, problem.message, problem.file)
    if tensor.dtype.kind == "other":
        raise Undecodable(f"{tensor.name} is of type {tensor.dtype.name}")
    return Encoded(tensor, _GRIDS[tensor.dtype.code])


class Constants:
    """Get it with `model.derived(Constants)`."""

    def __init__(self, model: OnnxModel) -> None:
        self._sites = model.derived(sites)
        self._known: dict[Value | None, Constant] = {}
        self.absorbed: set[Node] = set()
        """The nodes that only dequantize, cast or rearrange a constant."""
        for node in model.derived(sorted_nodes):
            first = node.inputs[0] if node.inputs else None
            if first is None or (first.tensor is None and first not in self._known) or node.output is None:
                continue
            data = self.get(first)
            if data is None or data.links >= MAX_CHAIN:
                continue
            results = self._split(node, data) if node.op == "Split" else [self.through(node, data)]
            for value, result in zip(node.outputs, results, strict=False):
                if value is not None and result is not None:
                    self._known[value] = result
                    self.absorbed.add(node)

    def get(self, value: Value | None) -> Constant | None:
        if value is None:
            return None
        tensor = value.tensor
        if tensor is None:
            return self._known.get(value)
        return Constant(value, tensor.shape, MethodType(_open_stored, tensor), _UNMOVED[len(tensor.shape)])

    def integers(self, value: Value | None) -> list[int] | None:
        """A short list of integers, such as a shape or axes."""
        constant = self.get(value)
        if constant is None or constant.size > MAX_RANK or not constant.tensor.readable or constant.is_weight:
            return None
        return [int(item) for item in constant.array().flat] if constant.tensor.dtype.is_integer else None

    def decoded(self, site: Site, data: Constant | None = None) -> Constant | None:
        """The floats that a site's codes stand for, or None if the codes are not constant."""
        codes = data or self.get(site.data)
        if codes is None:
            return None
        shape, perm = codes.shape, codes.perm
        if site.node.op in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "DynamicQuantizeLSTM"):
            try:
                shape, perm = self._decode(site, codes.open()).shape, None
            except DECODE_ERRORS:
                stated = (site.node.integer("K", 0), site.node.integer("N", 0))
                shape, perm = stated if "K" in site.node.attributes else shape, None
        operator = operator_of(site.node)
        simulated = operator is not None and operator.family is Family.BLOCK_FLOAT
        unrounded = codes.unrounded or (codes if simulated else None)
        return Constant(
            codes.stored,
            shape,
            lambda: self._decode(site, codes.open()),
            perm,
            site,
            unrounded,
            self._links(codes, site),
        )

    def _links(self, data: Constant, site: Site) -> int:
        """The parameters' links count too, or a chain of scales that are dequantized in turn would have no bound."""
        parameters = [self._known[value].links for value in (site.scale, site.zero_point) if value in self._known]
        return data.links + 1 + sum(parameters)

    def _parameter(self, value: Value | None, what: str) -> Encoded | None:
        if value is None:
            return None
        if value.tensor is not None:
            return _open_stored(value.tensor)
        constant = self._known.get(value)
        if constant is None or constant.links > 4:
            raise Undecodable(f"its {what} {value.name} is not a constant")
        return constant.open()

    def _decode(self, site: Site, data: Encoded) -> Encoded:
        scale, zero = self._parameter(site.scale, "scale"), self._parameter(site.zero_point, "zero point")
        if not prod(data.shape):
            raise Undecodable(f"{site.data.name} is empty")
        if data.scale is not None:
            data = Encoded(data.values(), Grid(dtypes.FLOAT))
        result = site.decoder(site, data, scale, zero)
        factor = self._parameter(site.input_scale, "input scale")
        if factor is None or result.scale is None:
            return result
        if prod(factor.shape) != 1:
            raise LayoutError("scale", f"the input scale has the shape {list(factor.shape)}, but must be a scalar")
        return result._replace(
            scale=Mapped(np.multiply, result.scale, InMemory(factor.values().array().reshape(()), result.shape))
        )

    def through(self, node: Node, data: Constant) -> Constant | None:
        """What a node makes of its first input, if that too is a constant."""
        if node in self._sites:
            operator, found = operator_of(node), self._sites[node]
            if operator is None or operator.family not in (Family.QDQ, Family.BLOCK_FLOAT) or not found:
                return None
            for value in node.inputs:
                if value is not None and value.tensor is None and value not in self._known:
                    return None
            return self._quantized(found[0], data) if found[0].writes else self.decoded(found[0], data)
        if node.domain:
            return None
        if node.op == "Identity":
            return data
        if node.op == "Cast":
            return self._cast(data, dtypes.by_code(node.integer("to", 0)))
        if node.op == "CastLike":
            return data if data.is_weight else None
        if node.op == "Transpose":
            axes = list(range(len(data.shape)))
            perm = node.integers("perm") or axes[::-1]
            return data.transposed(perm) if sorted(perm) == axes else None
        if node.op == "Slice":
            return self._slice(node, data)
        shape = self._new_shape(node, data.shape) if node.op in _SHAPERS else None
        fits = shape is not None and min(shape, default=0) >= 0 and prod(shape) == data.size > 0
        return data.reshaped(shape) if fits and shape is not None else None

    @staticmethod
    def _cast(data: Constant, target: dtypes.DType) -> Constant | None:
        """A cast between float types is left out: the values that count are the stored ones."""
        if data.is_weight:
            return data if target.is_wide_float else None
        return data if target.is_integer and target.bits >= data.tensor.dtype.bits else None

    def _quantized(self, site: Site, data: Constant) -> Constant:
        """The codes that a QuantizeLinear makes of a stored float tensor."""

        def opened() -> Encoded:
            floats = data.open()
            if not data.size:
                raise Undecodable(f"{data.stored.name} is empty")
            scale, zero = self._parameter(site.scale, "scale"), self._parameter(site.zero_point, "zero point")
            laid = linear.decode(site, floats, scale, zero)
            grid = zero.grid if zero else Grid(dtypes.by_code(site.node.integer("output_dtype", 0) or 2))
            if not (grid.dtype.is_float or grid.dtype.is_integer) or laid.scale is None:
                raise Undecodable(f"{site.node.label} quantizes to {grid.dtype.name}")

            def quantize(values: Array, step: Array, offset: Array | None = None) -> Array:
                position = values.astype(np.float32) / step.astype(np.float32)
                position = np.rint(position).astype(np.float64) if grid.uniform else position
                return grid.nearest(position if offset is None else position + offset)

            return Encoded(Mapped(quantize, floats.values(), laid.scale, *([laid.zero] if laid.zero else [])), grid)

        return Constant(
            data.stored, data.shape, opened, data.perm, site, data.unrounded or data, self._links(data, site)
        )

    def _slice(self, node: Node, data: Constant) -> Constant | None:
        starts, ends = (self.integers(node.input(slot)) for slot in (1, 2))
        if not data.is_weight or starts is None or ends is None:
            return None
        axes = self.integers(node.input(3)) if node.input(3) else list(range(len(starts)))
        steps = self.integers(node.input(4)) if node.input(4) else [1]
        rank, box = len(data.shape), list(whole(data.shape))
        if axes is None or steps is None or set(steps) != {1} or any(not -rank <= axis < rank for axis in axes):
            return None
        for axis, start, end in zip(axes, starts, ends, strict=False):
            box[axis] = slice(start, end).indices(max(0, data.shape[axis]))[:2]
        return data.window(tuple(box)) if all(stop > start for start, stop in box) else None

    def _split(self, node: Node, data: Constant) -> list[Constant | None]:
        axis, count, box = node.integer("axis", 0), len(node.outputs), list(whole(data.shape))
        if node.domain or not data.is_weight or not -len(box) <= axis < len(box):
            return []
        even = [data.shape[axis] // count] * count
        sizes = self.integers(node.input(1)) if node.input(1) else node.integers("split") or even
        if not sizes or min(sizes) <= 0 or sum(sizes) != data.shape[axis]:
            return []
        parts: list[Constant | None] = []
        for stop, size in zip(accumulate(sizes), sizes, strict=True):
            box[axis] = (stop - size, stop)
            parts.append(data.window(tuple(box)))
        return parts

    def _new_shape(self, node: Node, shape: Shape) -> Shape | None:
        rank = len(shape)
        if node.op == "Flatten":
            axis = node.integer("axis", 1)
            return prod(shape[:axis]), prod(shape[axis:])
        given = self.integers(node.input(1)) if node.input(1) else node.integers("axes")
        if given is None:
            return tuple(size for size in shape if size != 1) if node.op == "Squeeze" and not node.input(1) else None
        if len(given) + (rank if node.op == "Unsqueeze" else 0) > MAX_RANK:
            return None
        if node.op == "Reshape":
            sizes = [shape[axis] if size == 0 and axis < rank else size for axis, size in enumerate(given)]
            rest = prod(size for size in sizes if size != -1)
            return tuple(prod(shape) // rest if size == -1 and rest else size for size in sizes)
        if node.op == "Squeeze":
            return tuple(size for axis, size in enumerate(shape) if axis not in given and axis - rank not in given)
        total, rest_sizes = rank + len(given), iter(shape)
        return tuple(1 if axis in given or axis - total in given else next(rest_sizes, -1) for axis in range(total))
