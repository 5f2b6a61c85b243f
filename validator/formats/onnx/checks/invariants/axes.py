"""A weight's scales run along the output channels of the layer that reads it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from validator.formats.onnx.checks.invariants.scope import MAX_VECTOR, Scope
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.schemes.linear import DEQUANTIZERS
from validator.formats.onnx.schemes.site import Site, has_axis
from validator.report import Finding, Severity
from validator.rules.invariants import AXIS_MISMATCH
from validator.tensors.lazy import Lazy, Shape, boxes

_LAYERS = traits.CONVOLUTIONS | traits.MATRIX_PRODUCTS


def check(scope: Scope) -> Iterator[Finding]:
    for site in scope.sites:
        if site.writes and (floats := scope.constants.get(site.node.input(0))):
            yield from _check_requantized(scope, site, floats)
    for node in scope.model.nodes:
        if node.op not in _LAYERS or node.domain:
            continue
        if weight := scope.constants.get(node.input(1)):
            yield from _check_layer(scope, node, weight)


def _scale_axis(scope: Scope, site: Site, rank: int) -> int | None:
    """Return the axis along which a site's scales differ, counted from 0, if they do."""
    if site.axis is None or not has_axis(rank, site.axis):
        return None
    scale = scope.inference.type_of(site.scale).fixed_shape
    if scale == () or not (scope.fits(site) and scope.varies(site.scale)):
        return None
    return site.axis % rank


def _moved_axis(before: Constant, axis: int, after: Constant) -> int | None:
    """Return where an axis ends up, if both constants are transposes of one stored tensor."""
    if before.perm is None or after.perm is None:
        return None
    return after.perm.index(before.perm[axis])


def _check_requantized(scope: Scope, site: Site, floats: Constant) -> Iterator[Finding]:
    """A weight that is transposed and quantized again on the same scales must take their axis along."""
    earlier = floats.site
    if earlier is None or earlier.scale is not site.scale or floats.perm is None:
        return
    codes = scope.constants.get(earlier.data)
    stated = _scale_axis(scope, site, len(floats.shape))
    original = _scale_axis(scope, earlier, len(floats.shape))
    if codes is None or stated is None or original is None:
        return
    needed = _moved_axis(codes, original, floats)
    if needed not in (None, stated):
        message = (
            f"{site.node.label} applies the scales of {earlier.data.name} along axis {site.axis}, "
            f"but a Transpose has moved them to axis {needed}"
        )
        yield AXIS_MISMATCH.at(earlier.data.name, message, "Put the Transpose in `nodes_to_exclude`.")


def _check_layer(scope: Scope, node: Node, weight: Constant) -> Iterator[Finding]:
    site = weight.site
    if site is None or site.block or site.node.op not in DEQUANTIZERS:
        return
    # The codes may have been transposed both before and after they were dequantized.
    codes = scope.constants.get(site.data)
    if codes is None or len(weight.shape) < 2:
        return
    needed = _moved_axis(weight, _channel_axis(node, weight.shape), codes)
    if needed is None or site.axis in (needed, needed - len(codes.shape)):
        return
    stated = _scale_axis(scope, site, len(codes.shape))
    if stated is not None:
        yield _mismatch(scope, node, site, codes, stated, needed)


def _channel_axis(node: Node, shape: Shape) -> int:
    match node.op:
        case "Conv":
            return 0
        case "ConvTranspose":  # [inputs, outputs of a group, ...]: a depthwise one has its channels first
            is_depthwise = shape[1] == 1 and node.integer("group", 1) > 1
            return 0 if is_depthwise else 1
        case "Gemm" if node.integer("transB", 0):
            return 0
    return -1


def _mismatch(scope: Scope, node: Node, site: Site, codes: Constant, stated: int, needed: int) -> Finding:
    subject = site.data.name
    message = (
        f"{site.node.label} has the scales of {subject} {list(codes.shape)} along axis {site.axis}, "
        f"but the output channels of {node.label} are axis {needed}"
    )
    runs_in_floats = scope.dequantizer(node.input(0)) is None
    if not runs_in_floats and _has_integer_kernel(node, codes.shape):
        return AXIS_MISMATCH.at(subject, f"{message}, and an integer kernel applies them there")
    fitted = _fitted_axes(codes, stated, needed)
    if fitted == [needed]:
        return AXIS_MISMATCH.at(subject, f"{message}, and the codes were made along that one")
    if fitted == [stated] and runs_in_floats:
        message += "; that computes correctly while the layer runs in floats"
        return AXIS_MISMATCH.at(subject, message, severity=Severity.NOTE)
    return AXIS_MISMATCH.at(subject, message, severity=Severity.WARNING)


def _has_integer_kernel(node: Node, shape: Shape) -> bool:
    """onnxruntime has one for these, and takes it when the activation is quantized too."""
    if node.op in traits.CONVOLUTIONS:
        return node.op == "Conv"
    return len(shape) == 2


def _fitted_axes(codes: Constant, stated: int, needed: int) -> list[int]:
    """Return those of the two axes along which the codes can have been made. Their lengths may tell already."""
    if not codes.shape[needed] == codes.shape[stated] <= MAX_VECTOR:
        return [stated]
    try:
        values = codes.open().codes
        return [axis for axis in (stated, needed) if _each_slice_peaks(values, axis)]
    except DECODE_ERRORS:
        return []


def _each_slice_peaks(codes: Lazy, axis: int) -> bool:
    """A scale is fitted to its channel, so along the true axis each slice with any content reaches an extreme code."""
    lowest = np.full(codes.shape[axis], np.inf)
    highest = np.full(codes.shape[axis], -np.inf)
    other_axes = tuple(index for index in range(len(codes.shape)) if index != axis)
    for box in boxes(codes.shape):
        values = codes.full(box)
        span = slice(*box[axis])
        lowest[span] = np.minimum(lowest[span], values.min(other_axes))
        highest[span] = np.maximum(highest[span], values.max(other_axes))
    top = highest.max(initial=-np.inf)
    bottom = lowest.min(initial=np.inf)
    if bottom < 0:  # symmetric codes stop one short of the lowest
        bottom = max(bottom, -top)
    return bool(((highest >= top) | (lowest <= bottom) | (lowest == highest)).all())
