"""Quark's block formats. The file keeps floats, and one operator rounds them each time the model runs."""

from __future__ import annotations

from math import prod

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes import block_float
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS
from validator.formats.onnx.schemes.site import Family, LayoutError, Operator, Part, Site, Undecodable, has_axis
from validator.tensors.dtypes import FLOAT
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import Array, Box, Lazy


class _Rounded(Lazy):
    """Floats as the operator rounds them."""

    __slots__ = ("floats", "node")

    def __init__(self, floats: Lazy, node: Node) -> None:
        self.floats = floats
        self.node = node
        self.shape = floats.shape

    def read(self, box: Box) -> Array:
        if not box:
            return self._round(box)
        # Blocks run along one axis, so all of it is read. A vector has only the one.
        axis = self.node.integer("axis", 1) % len(box)
        whole_blocks = (*box[:axis], (0, self.shape[axis]), *box[axis + 1 :])
        return self._round(whole_blocks).take(range(*box[axis]), axis)

    def _round(self, box: Box) -> Array:
        values = np.array(self.floats.full(box), np.float32)
        rounded = block_float.round_trip(values, self.node.op, self.node.attributes)
        if rounded is None:
            raise Undecodable(f"{self.node.label} rounds in a mode that cannot be reproduced")
        return rounded


def _decode(site: Site, data: Encoded, scale: Encoded | None, zero: Encoded | None) -> Encoded:
    node = site.node
    if problems := block_float.problems(node.op, node.attributes):
        part = Part.CODES
        if node.integer("block_size", 1) < 1:
            part = Part.BLOCK_SIZE
        raise LayoutError(part, "; ".join(problems))
    rank = len(data.shape)
    uses_axis = rank > 1 and prod(data.shape) > 1
    if uses_axis and not has_axis(rank, node.integer("axis", 1)):
        raise LayoutError(Part.AXIS, f"axis is {site.axis}, but the tensor {list(data.shape)} has rank {rank}")
    return Encoded(_Rounded(data.values(), node), Grid(FLOAT))


def _site(node: Node) -> list[Site]:
    floats = node.input(0)
    if floats is None:
        return []
    return [Site(node, floats, None, None, _decode, node.integer("axis", 1), node.integer("block_size", 0), slot=0)]


OPERATORS = {
    (domain, op): Operator(Family.BLOCK_FLOAT, _site)
    for domain in QUARK_DOMAINS
    for op in block_float.BFP_OPS + block_float.MX_OPS
}
