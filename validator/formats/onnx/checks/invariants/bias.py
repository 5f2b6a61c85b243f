"""An integer bias is added straight to the integer sums, so its scale is fixed and it must fit its type."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.invariants.scope import Scope, as_vector, scalar
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.graph.walk import downstream
from validator.formats.onnx.schemes import float_op
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules import invariants as rules
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Array

# Relative. onnxruntime's own bound for fusing (microsoft/onnxruntime#28229), without its absolute term: scales go to
# 3e-11.
SCALE_TOLERANCE = 0.01
# Of the largest bias: one step of the 8 bits in which the layer's output is held.
_NEGLIGIBLE_SHARE = 1 / 256
_LAYERS_WITH_BIAS = traits.CONVOLUTIONS | {"Gemm"}


class _Scales(NamedTuple):
    """A bias's scale and the one that it should have, for each channel or for all."""

    found: Array
    expected: Array


class _Incomparable(Exception):
    """Why a bias's scale cannot be checked."""


def check(scope: Scope) -> Iterator[Finding]:
    first_uses: dict[Value, Site] = {}
    for site in scope.sites:
        if site.input_scale:  # the bias of a fused operator
            yield from _saturated(scope, site.node, site, dtypes.INT32)
            first = first_uses.setdefault(site.data, site)
            if first is not site:
                yield from _shared(scope, first, site)
    for node in scope.model.nodes:
        if node.op in _LAYERS_WITH_BIAS and (bias := scope.dequantizer(node.input(2))):
            yield from _check_dequantized(scope, node, bias)


def _check_dequantized(scope: Scope, node: Node, bias: Site) -> Iterator[Finding]:
    """Only an INT32 bias is fused into an integer kernel. An INT16 one may have a scale of its own."""
    dtype = scope.inference.type_of(bias.data).dtype
    if dtype not in (dtypes.INT32, dtypes.INT16) or not scope.fits(bias):
        return
    assert dtype is not None
    is_fusable = dtype is dtypes.INT32
    try:
        scales = _scales(scope, node, bias)
    except _Incomparable as reason:
        scales = None
        if is_fusable:
            scope.skip(bias.data.name, f"the scale of the bias of {node.label} is unchecked: {reason}")
    if is_fusable:
        yield from _zero_point(scope, node, bias)
    if scales is None:
        return
    wrong = _channels_off_scale(node, scales)
    if not len(wrong):  # on a scale that was fitted to the bias itself, the largest value is meant to reach the limit
        yield from _saturated(scope, node, bias, dtype)
    elif is_fusable:
        yield _mismatch(node, bias, scales, wrong)


def _scales(scope: Scope, node: Node, bias: Site) -> _Scales | None:
    """Return None if the layer runs in floats, where any scale will do."""
    data = scope.dequantizer(node.input(0))
    weight = scope.dequantizer(node.input(1))
    if data is None or weight is None or not scope.fits(data, weight):
        return None
    found, input_scale, weight_scale = (_constant_scale(scope, site) for site in (bias, data, weight))
    if input_scale.size > 1 or weight.block:
        raise _Incomparable("the input or the weight has several scales for one output channel")
    groups = node.integer("group", 1)
    if node.op == "ConvTranspose" and found.size == weight_scale.size * groups:
        weight_scale = np.tile(weight_scale, groups)
    if len({found.size, weight_scale.size} - {1}) > 1:
        raise _Incomparable(f"it has {found.size} scales and the weight {weight_scale.size}")
    expected = input_scale * weight_scale
    # A product below 6e-5 is subnormal in float16, where the nearest value can be off by more than 1%.
    if scope.inference.type_of(bias.scale).dtype is dtypes.FLOAT16:
        expected = Grid(dtypes.FLOAT16).nearest(expected)
    return _Scales(*np.broadcast_arrays(found, expected))


def _constant_scale(scope: Scope, site: Site) -> Array:
    scale = scope.vector(site.scale)
    if scale is None:
        raise _Incomparable("a scale is not a constant")
    return scale


def _channels_off_scale(node: Node, scales: _Scales) -> Array:
    """Scales that are not finite, or too small for float32 to hold to 1%, are left to the rules for scales."""
    found, expected = scales
    usable = np.isfinite(found) & np.isfinite(expected) & (abs(expected) >= 2.0**dtypes.FLOAT.min_exponent)

    def off_scale(factor: float) -> Array:
        is_close = abs(found / (expected * factor) - 1) <= SCALE_TOLERANCE
        return np.flatnonzero(usable & ~is_close)

    # QGemm multiplies the sum, bias included, by alpha, so its own convention has alpha / beta in the bias's scale.
    qgemm_factor = node.number("alpha", 1.0) / (node.number("beta", 1.0) or 1.0)
    return min(map(off_scale, sorted({1.0, qgemm_factor})), key=len)


def _mismatch(node: Node, bias: Site, scales: _Scales, wrong: Array) -> Finding:
    first = int(wrong[0])
    found = scales.found[first]
    expected = scales.expected[first]
    message = (
        f"the bias {bias.data.name} of {node.label} has the scale {found:.4g}, but input scale x weight scale "
        f"is {expected:.4g} (a ratio of {found / expected:.4g})"
    )
    if scales.found.size > 1:
        message += f" on {len(wrong):,} of {scales.found.size:,} channels, the first {first}"
    return rules.BIAS_SCALE_MISMATCH.at(bias.data.name, message)


def _shared(scope: Scope, first: Site, second: Site) -> Iterator[Finding]:
    """A fused operator's bias has no scale of its own, so layers can share one only if their scales agree."""
    in_first = as_vector(scope.constants.decoded(first))
    in_second = as_vector(scope.constants.decoded(second))
    codes = scope.vector(first.data)
    if in_first is None or in_second is None or codes is None:
        return
    ratios = (in_first / in_second)[codes != 0]
    wrong = ratios[abs(ratios - 1) > SCALE_TOLERANCE]
    if len(wrong):
        message = (
            f"{first.node.label} and {second.node.label} share the bias {first.data.name}, but their products of "
            f"input scale and weight scale are in a ratio of {wrong[0]:.4g}; expected 1"
        )
        yield rules.BIAS_SCALE_MISMATCH.at(first.data.name, message, "Give each layer of the source its own bias.")


def _zero_point(scope: Scope, node: Node, bias: Site) -> Iterator[Finding]:
    zeros = scope.zero_points(bias)
    if zeros is None:
        scope.skip(bias.data.name, f"the zero point of the bias of {node.label} is not a constant")
    elif zeros.any():
        first = zeros[zeros != 0][0]
        message = f"the bias {bias.data.name} of {node.label} has the zero point {first:.0f}; expected 0"
        yield rules.BIAS_ZERO_POINT_NONZERO.at(bias.data.name, message)


def _saturated(scope: Scope, node: Node, bias: Site, dtype: DType) -> Iterator[Finding]:
    codes = scope.vector(bias.data)
    if codes is None:
        return
    # Quantizers that clip in float32 stop at the last float32 below the limit, and symmetric ones at its negative.
    lowest, highest = dtype.range
    limit = min(highest, float(np.nextafter(np.float32(-lowest), np.float32(0))))
    clipped = abs(codes) >= limit
    if not clipped.any():
        return
    first = int(clipped.argmax())
    message = (
        f"{clipped.sum():,} of the {codes.size:,} values of the bias {bias.data.name} of {node.label} are at the "
        f"limit of {dtype.name}, the first on channel {first}: {codes[first]:.0f}"
    )
    if dtype is dtypes.INT32 and _clipping_is_harmless(scope, node, bias, clipped):
        yield rules.BIAS_SATURATED.at(bias.data.name, f"{message}; these channels look dead", severity=Severity.WARNING)
    else:
        yield rules.BIAS_SATURATED.at(bias.data.name, message)


def _clipping_is_harmless(scope: Scope, node: Node, bias: Site, clipped: Array) -> bool:
    """A bias that overflows 32 bits dwarfs its channel's weights, so the channel is a constant.

    Trained networks have such channels. Nothing is lost if a Relu zeroes that constant, or if it was all but zero.
    """
    found = as_vector(scope.constants.decoded(bias))
    if found is None or found.size != clipped.size:
        return False
    try:
        original = _source_bias(scope, bias)
    except DECODE_ERRORS:
        return False
    is_zeroed = (found < 0) & _is_rectified(scope, node)
    if original is None or original.size != found.size:
        harmless = is_zeroed & (abs(found) <= abs(found[~clipped]).max(initial=0))
    else:  # overflow turns a positive bias into the lowest code too, so the sign has to come from the source
        largest = abs(original).max()
        is_negligible = abs(original - found) <= largest * _NEGLIGIBLE_SHARE
        harmless = is_negligible | (is_zeroed & (original < 0) & (abs(found) <= largest))
    return bool(harmless[clipped].all())


def _source_bias(scope: Scope, bias: Site) -> Array | None:
    operand = scope.originals.get(bias.data)
    if operand is None:
        return None
    return operand.frame().values.array().reshape(-1)


def _is_rectified(scope: Scope, layer: Node) -> bool:
    """Tell whether a layer's negative results become zero before anything reads them."""
    passed = traits.COPIES | traits.CLAMPS
    followers = (node for node in downstream(layer.output, passed) if float_op(node) in passed)
    for node in (layer, *followers):
        if node.op == "Relu":
            return True
        if node.op == "Clip":
            return 0 in (scalar(scope.constants, node.input(1)), node.attributes.get("min"))
        quantization = scope.written_per_tensor(node)
        if quantization and min(quantization.range) == 0:
            return True
    return False
