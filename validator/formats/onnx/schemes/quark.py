"""Quark's block formats. The file keeps floats, and one operator rounds them each time the model runs."""

from __future__ import annotations

from math import prod

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes import block_float
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS
from validator.formats.onnx.schemes.site import Family, LayoutError, Operator, Site, Undecodable
from validator.tensors.dtypes import FLOAT
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, Lazy, extent, slices


class _Rounded(Lazy):
    __slots__ = ("inner", "node")

    def __init__(self, inner: Lazy, node: Node) -> None:
        self.inner, self.node, self.shape = inner, node, inner.shape

    def read(self, box: Box) -> Array:
        wide = list(box)
        if wide:  # blocks run along one axis, so take all of it; a vector has only the one
            axis = self.node.integer("axis", 1) % len(wide)
            wide[axis] = (0, self.shape[axis])
        values = np.array(self.inner.full(tuple(wide)), np.float32)
        rounded = block_float.round_trip(values, self.node.op, self.node.attributes)
        if rounded is None:
            raise Undecodable(f"{self.node.label} rounds in a mode that cannot be reproduced")
        inside = tuple((a - c, b - c) for (a, b), (c, _) in zip(box, wide, strict=True))
        return np.asarray(rounded.reshape(extent(tuple(wide)))[slices(inside)])


def _decode(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    if problems := block_float.problems(site.node.op, site.node.attributes):
        raise LayoutError("block_size" if "block_size" in problems[0] else "data", "; ".join(problems))
    rank = len(data.shape)
    if rank > 1 and prod(data.shape) > 1 and not -rank <= (site.axis or 0) < rank:
        raise LayoutError("axis", f"axis is {site.axis}, but the tensor {list(data.shape)} has rank {rank}")
    return Encoded(_Rounded(data.values(), site.node), Grid(FLOAT))


def _sites(node: Node) -> list[Site]:
    data = node.input(0)
    axis, block = node.integer("axis", 1), node.integer("block_size", 0)
    return [Site(node, data, None, None, _decode, axis, block, slot=0)] if data else []


OPERATORS = {
    (domain, op): Operator(Family.BLOCK_FLOAT, _sites)
    for domain in QUARK_DOMAINS
    for op in block_float.BFP_OPS + block_float.MX_OPS
}
