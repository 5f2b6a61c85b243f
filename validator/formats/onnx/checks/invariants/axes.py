"""A weight's scales run along the output channels of the layer that reads it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from validator.formats.onnx.checks.invariants.scope import MAX_VECTOR, Scope
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.schemes.linear import DEQUANTIZERS
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules.invariants import AXIS_MISMATCH
from validator.tensors.lazy import Lazy, boxes

_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})


def check(scope: Scope) -> Iterator[Finding]:
    for writer in scope.sites:
        if writer.writes and (floats := scope.constants.get(writer.node.input(0))) and floats.site:
            yield from _requantized(scope, writer, floats, floats.site)
    for node in scope.model.nodes:
        weight = scope.constants.get(node.input(1)) if node.op in _LAYERS and not node.domain else None
        site = weight.site if weight else None
        if weight is None or site is None or site.block or site.axis is None or weight.perm is None:
            continue
        rank = len(weight.shape)
        if rank < 2 or site.node.op not in DEQUANTIZERS or not -rank <= site.axis < rank or site in scope.misfits:
            continue
        # `perm` counts from the stored tensor, which may have been transposed before it was dequantized too.
        needed, before = weight.perm[_channel_axis(node, weight)], scope.constants.get(site.data)
        if before and before.perm and before.perm[site.axis] != needed and _varies(scope, site.scale):
            yield from _judge(scope, node, site, before, before.perm.index(needed))


def _requantized(scope: Scope, site: Site, floats: Constant, earlier: Site) -> Iterator[Finding]:
    """A weight that is transposed and quantized again on the same scales must take their axis along."""
    before, rank = scope.constants.get(earlier.data), len(floats.shape)
    if site.scale is not earlier.scale or not (before and before.perm and floats.perm) or site in scope.misfits:
        return
    if site.axis is None or earlier.axis is None or not all(-rank <= s < rank for s in (site.axis, earlier.axis)):
        return
    needed = floats.perm.index(before.perm[earlier.axis])
    if site.axis % rank != needed and _varies(scope, site.scale):
        message = (
            f"{site.node.label} applies the scales of {earlier.data.name} along axis {site.axis}, "
            f"but a Transpose has moved them to axis {needed}"
        )
        yield AXIS_MISMATCH.at(earlier.data.name, message, "Put the Transpose in `nodes_to_exclude`.")


def _channel_axis(node: Node, weight: Constant) -> int:
    if node.op == "ConvTranspose":  # [inputs, outputs of a group, ...]: a depthwise one has its channels first
        return 0 if weight.shape[1] == 1 and node.integer("group", 1) > 1 else 1
    return 0 if node.op == "Conv" or (node.op == "Gemm" and node.integer("transB", 0)) else -1


def _varies(scope: Scope, scale: Value | None) -> bool:
    values = scope.vector(scale)
    return values is not None and bool(values.min() < values.max())


def _judge(scope: Scope, node: Node, site: Site, codes: Constant, needed: int) -> Iterator[Finding]:
    assert site.axis is not None
    shape, stated = codes.shape, site.axis % len(codes.shape)
    message = (
        f"{site.node.label} has the scales of {site.data.name} {list(shape)} along axis {site.axis}, "
        f"but the output channels of {node.label} are axis {needed}"
    )
    # onnxruntime has integer kernels for these, and takes them when the activation is quantized too.
    fusable = node.op != "ConvTranspose" and (node.op == "Conv" or len(shape) == 2)
    if fusable and scope.dequantizer(node.input(0)):
        yield AXIS_MISMATCH.at(site.data.name, f"{message}, and an integer kernel applies them there")
        return
    made_along = [stated]
    if shape[needed] == shape[stated] <= MAX_VECTOR:
        try:
            values = codes.open().codes
            made_along = [axis for axis in (stated, needed) if _each_slice_peaks(values, axis)]
        except DECODE_ERRORS:
            made_along = []
    if made_along == [needed]:
        yield AXIS_MISMATCH.at(site.data.name, f"{message}, and the codes were made along that one")
    elif made_along == [stated] and not scope.dequantizer(node.input(0)):
        message += "; that computes correctly while the layer runs in floats"
        yield AXIS_MISMATCH.at(site.data.name, message, severity=Severity.NOTE)
    else:
        yield AXIS_MISMATCH.at(site.data.name, message, severity=Severity.WARNING)


def _each_slice_peaks(codes: Lazy, axis: int) -> bool:
    """A scale is fitted to its channel, so along the true axis each slice with any content reaches an extreme code."""
    size = codes.shape[axis]
    low, high = np.full(size, np.inf), np.full(size, -np.inf)
    others = tuple(index for index in range(len(codes.shape)) if index != axis)
    for box in boxes(codes.shape):
        values, span = codes.full(box), slice(*box[axis])
        low[span], high[span] = np.minimum(low[span], values.min(others)), np.maximum(high[span], values.max(others))
    top, bottom = high.max(initial=-np.inf), low.min(initial=np.inf)
    if bottom < 0:  # symmetric codes stop one short of the lowest
        bottom = max(bottom, -top)
    return bool(((high >= top) | (low <= bottom) | (low == high)).all())
