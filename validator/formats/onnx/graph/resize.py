"""Resize of a constant. It is linear and treats each axis alone, so onnx's reference gives a matrix for each axis."""

from __future__ import annotations

from math import floor, prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node
from validator.formats.onnx.schemes.site import Undecodable
from validator.tensors.lazy import Array, Shape

# The length of an axis that is resized. Position tables have some tens, and the reference's time grows as its cube.
_MAX_LENGTH = 256
# Values held while some axes have grown and others have not yet shrunk.
_MAX_INTERMEDIATE = 2**24
_SCALES_SLOT = 2
_OPSET = 19
# Those that leave each axis on its own. A node with any other is not followed.
_ATTRIBUTES = {
    "mode": str,
    "coordinate_transformation_mode": str,
    "nearest_mode": str,
    "cubic_coeff_a": float,
    "extrapolation_value": float,
    "exclude_outside": int,
    "antialias": int,
    "keep_aspect_ratio_policy": str,
}


class Resizing(NamedTuple):
    node: Node
    shape: Shape
    """Of the result."""
    scales: tuple[float, ...] | None
    """None if the node states sizes. Coordinates then follow from those."""

    def axes(self, before: Shape) -> list[int]:
        """Return the axes along which a tensor of this shape changes."""
        if self.scales is not None:
            return [axis for axis, scale in enumerate(self.scales) if scale != 1]
        return [axis for axis, size in enumerate(before) if size != self.shape[axis]]

    def apply(self, values: Array) -> Array:
        for axis in self.axes(values.shape):
            resized = np.tensordot(self._matrix(axis, values.shape[axis]), values, (1, axis))
            values = np.moveaxis(resized, 0, axis)
        return values

    def _matrix(self, axis: int, length: int) -> Array:
        """Resize the rows of an identity matrix, which gives the weight of each old value in each new one."""
        from onnx import helper
        from onnx.reference import ReferenceEvaluator

        feeds: dict[str, Array] = {"x": np.eye(length)}
        if self.scales is None:
            feeds["sizes"] = np.array([self.shape[axis], length], np.int64)
            inputs = ["x", "", "", "sizes"]
        else:
            feeds["scales"] = np.array([self.scales[axis], 1], np.float32)
            inputs = ["x", "", "scales"]
        node = helper.make_node("Resize", inputs, ["y"], **self.node.attributes)
        try:
            (matrix,) = ReferenceEvaluator(node, opsets={"": _OPSET}).run(None, feeds)
        except (RuntimeError, TypeError, ValueError, ArithmeticError) as error:
            raise Undecodable(f"{self.node.label} cannot be computed: {error}") from None
        return np.asarray(matrix)


def plan(node: Node, shape: Shape, scales: Array | None, sizes: list[int] | None) -> Resizing | None:
    """Describe what a Resize does to a tensor of this shape, or return None if that cannot be followed."""
    if len(node.inputs) <= _SCALES_SLOT or not _is_separable(node):
        return None
    if sizes is not None:
        resizing = Resizing(node, tuple(sizes), None)
    elif scales is not None and np.isfinite(scales).all():
        factors = tuple(scales.tolist())
        resizing = Resizing(node, tuple(floor(size * by) for size, by in zip(shape, factors, strict=True)), factors)
    else:
        return None
    if _is_small(shape, resizing):
        return resizing
    return None


def _is_separable(node: Node) -> bool:
    if any(type(value) is not _ATTRIBUTES.get(name) for name, value in node.attributes.items()):
        return False
    crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return not crops and node.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"


def _is_small(shape: Shape, resizing: Resizing) -> bool:
    longest = list(map(max, shape, resizing.shape))
    if len(shape) != len(resizing.shape) or min(resizing.shape, default=0) <= 0:
        return False
    return prod(longest) <= _MAX_INTERMEDIATE and all(longest[axis] <= _MAX_LENGTH for axis in resizing.axes(shape))
