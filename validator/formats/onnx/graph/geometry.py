"""Where Reshape, Slice, Split and their kin put the values of a tensor of known shape.

Each function answers None, or nothing, for a node that is invalid or that it cannot follow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod

from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.schemes.site import has_axis
from validator.system.limits import MAX_RANK
from validator.tensors.lazy import Box, Shape, whole

Integers = Callable[[Value | None], list[int] | None]
"""Reads a short list of integers, or gives None if the value is no such constant."""


def stated_integers(
    node: Node, slot: int, attribute: str, integers: Integers, default: list[int] | None = None
) -> list[int] | None:
    """Read a list that later opsets take as an input, and earlier ones as an attribute."""
    if node.input(slot):
        return integers(node.input(slot))
    return node.integers(attribute) or default


def permutation(node: Node, rank: int) -> list[int] | None:
    axes = list(range(rank))
    perm = node.integers("perm") or axes[::-1]
    if sorted(perm) != axes:
        return None
    return perm


def new_shape(node: Node, shape: Shape, integers: Integers) -> Shape | None:
    """Return the shape that a Reshape, Flatten, Squeeze or Unsqueeze gives a tensor that is not empty."""
    sizes = _stated_shape(node, shape, integers)
    if sizes is None or len(sizes) > MAX_RANK:
        return None
    if min(sizes, default=1) <= 0 or prod(sizes) != prod(shape):
        return None
    return sizes


def _stated_shape(node: Node, shape: Shape, integers: Integers) -> Shape | None:
    if node.op == "Flatten":
        axis = node.integer("axis", 1)
        return prod(shape[:axis]), prod(shape[axis:])
    default = None
    if node.op == "Squeeze":
        default = [axis for axis, size in enumerate(shape) if size == 1]
    stated = stated_integers(node, 1, "axes", integers, default)
    if stated is None:
        return None
    if node.op == "Reshape":
        return reshaped(shape, stated)
    return (_squeezed if node.op == "Squeeze" else _unsqueezed)(shape, stated)


def reshaped(shape: Shape, stated: list[int], *, allow_zero: bool = False) -> Shape:
    """Resolve Reshape's sizes, which may not fit. A 0 keeps the input's size, and -1 takes what is left."""
    sizes = list(stated)
    for axis, size in enumerate(shape[: len(sizes)]):
        if sizes[axis] == 0 and not allow_zero:
            sizes[axis] = size
    known = prod(size for size in sizes if size != -1)
    if -1 in sizes and known:
        sizes[sizes.index(-1)] = prod(shape) // known
    return tuple(sizes)


def _squeezed(shape: Shape, axes: list[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if {axis, axis - len(shape)}.isdisjoint(axes))


def _unsqueezed(shape: Shape, axes: list[int]) -> Shape:
    rank = len(shape) + len(axes)
    sizes = list(shape)
    for axis in sorted(axis % rank for axis in axes):
        sizes.insert(axis, 1)
    return tuple(sizes)


def slice_box(node: Node, shape: Shape, integers: Integers) -> Box | None:
    """Return the part that a Slice keeps, if it takes every element of that part."""
    starts = stated_integers(node, 1, "starts", integers)
    ends = stated_integers(node, 2, "ends", integers)
    if starts is None or ends is None:
        return None
    axes = stated_integers(node, 3, "axes", integers, default=list(range(len(starts))))
    steps = stated_integers(node, 4, "steps", integers, default=[1])
    if axes is None or steps is None or set(steps) != {1}:
        return None
    box = list(whole(shape))
    for axis, start, end in zip(axes, starts, ends, strict=False):
        if not has_axis(len(shape), axis):
            return None
        kept = range(shape[axis])[start:end]
        if not kept:
            return None
        box[axis] = kept.start, kept.stop
    return tuple(box)


def split_boxes(node: Node, shape: Shape, integers: Integers) -> list[Box]:
    axis = node.integer("axis", 0)
    if not has_axis(len(shape), axis):
        return []
    count = len(node.outputs)
    sizes = stated_integers(node, 1, "split", integers, default=[shape[axis] // count] * count)
    return consecutive_boxes(shape, axis, sizes or [])


def consecutive_boxes(shape: Shape, axis: int, sizes: Sequence[int]) -> list[Box]:
    """Cut a tensor along an axis into parts of these sizes, if they add up."""
    if min(sizes, default=0) <= 0 or sum(sizes) != shape[axis]:
        return []
    boxes = []
    box = list(whole(shape))
    for stop, size in zip(accumulate(sizes), sizes, strict=True):
        box[axis] = stop - size, stop
        boxes.append(tuple(box))
    return boxes
