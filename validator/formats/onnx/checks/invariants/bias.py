"""An integer bias is added straight to the integer sums, so its scale is fixed and it must fit its type."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from validator.formats.onnx.checks.invariants.scope import MAX_HOPS, Scope, flat, role
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules import invariants as rules
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Grid
from validator.tensors.lazy import Array

# onnxruntime's own bound for fusing (microsoft/onnxruntime#28229), without its absolute term: scales go to 3e-11.
SCALE_TOLERANCE = 0.01
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm"})


def check(scope: Scope) -> Iterator[Finding]:
    first_users: dict[Value, Site] = {}
    for site in scope.sites:
        if site.input_scale:
            yield from _saturated(scope, site.node, site, dtypes.INT32)
            if (first := first_users.setdefault(site.data, site)) is not site:
                yield from _shared(scope, first, site)
    for node in scope.model.nodes:
        bias = scope.dequantizer(node.input(2)) if node.op in _LAYERS else None
        dtype = scope.inference.type_of(bias.data).dtype if bias else None
        if bias is None or bias in scope.misfits or dtype not in (dtypes.INT32, dtypes.INT16):
            continue
        assert dtype is not None
        scales = _scales(scope, node, bias, report=dtype is dtypes.INT32)
        wrong = _off_scale(node, *scales) if scales else np.zeros(0, np.intp)
        if dtype is dtypes.INT32:
            yield from _zero_point(scope, node, bias)
            if scales and len(wrong):
                yield _mismatch(node, bias, *scales, wrong)
        # On a scale that was fitted to the bias itself, the largest value is meant to reach the limit.
        if scales and not len(wrong):
            yield from _saturated(scope, node, bias, dtype)


def _scales(scope: Scope, node: Node, bias: Site, report: bool) -> tuple[Array, Array] | None:
    """The bias's scale and the one that it should have, for each channel or for all."""
    data, weight = scope.dequantizer(node.input(0)), scope.dequantizer(node.input(1))
    if data is None or weight is None or data in scope.misfits or weight in scope.misfits:
        return None  # the layer runs in floats, where any scale will do
    found, first, second = (scope.vector(site.scale) for site in (bias, data, weight))
    if found is None or first is None or second is None:
        reason = "a scale is not a constant"
    elif first.size > 1 or weight.block:
        reason = "the input or the weight has several scales for one output channel"
    else:
        if node.op == "ConvTranspose" and found.size == second.size * node.integer("group", 1):
            second = np.tile(second, found.size // second.size)
        if found.size == second.size or 1 in (found.size, second.size):
            # A product below 6e-5 is subnormal in float16, where the nearest value can be off by more than 1%.
            half = scope.inference.type_of(bias.scale).dtype is dtypes.FLOAT16
            product = Grid(dtypes.FLOAT16).nearest(first * second) if half else first * second
            found, expected = np.broadcast_arrays(found, product)
            return found, expected
        reason = f"it has {found.size} scales and the weight {second.size}"
    if report:
        scope.skip(bias.data.name, f"the scale of the bias of {node.label} is unchecked: {reason}")
    return None


def _off_scale(node: Node, found: Array, expected: Array) -> Array:
    """Scales that are not finite, or too small for float32 to hold to 1%, are left to the rules for scales."""
    usable = np.isfinite(found) & np.isfinite(expected) & (abs(expected) >= 2.0**dtypes.FLOAT.min_exponent)
    # QGemm multiplies the sum, bias included, by alpha, so its own convention has alpha / beta in the bias's scale.
    factors = {1.0, node.number("alpha", 1.0) / (node.number("beta", 1.0) or 1.0)}
    off = (np.flatnonzero(usable & ~(abs(found / (expected * f) - 1) <= SCALE_TOLERANCE)) for f in sorted(factors))
    return min(off, key=len)


def _mismatch(node: Node, bias: Site, found: Array, expected: Array, wrong: Array) -> Finding:
    first = int(wrong[0])
    where = f" on {len(wrong):,} of {found.size:,} channels, the first {first}" if found.size > 1 else ""
    message = (
        f"the bias {bias.data.name} of {node.label} has the scale {found[first]:.4g}, but input scale x weight scale "
        f"is {expected[first]:.4g} (a ratio of {found[first] / expected[first]:.4g}){where}"
    )
    return rules.BIAS_SCALE_MISMATCH.at(bias.data.name, message)


def _shared(scope: Scope, first: Site, second: Site) -> Iterator[Finding]:
    """A fused operator's bias has no scale of its own, so layers can share one only if their scales agree."""
    ours, theirs = (flat(scope.constants.decoded(site)) for site in (first, second))
    codes = scope.vector(first.data)
    if ours is None or theirs is None or codes is None or not codes.any():
        return
    ratios = (ours / theirs)[codes != 0]
    if len(wrong := ratios[abs(ratios - 1) > SCALE_TOLERANCE]):
        message = (
            f"{first.node.label} and {second.node.label} share the bias {first.data.name}, but their products of "
            f"input scale and weight scale are in a ratio of {wrong[0]:.4g}; expected 1"
        )
        yield rules.BIAS_SCALE_MISMATCH.at(first.data.name, message, "Give each layer of the source its own bias.")


def _zero_point(scope: Scope, node: Node, bias: Site) -> Iterator[Finding]:
    zeros = scope.vector(bias.zero_point)
    if zeros is None and bias.zero_point:
        scope.skip(bias.data.name, f"the zero point of the bias of {node.label} is not a constant")
    elif zeros is not None and zeros.any():
        found = zeros[np.flatnonzero(zeros)[0]]
        message = f"the bias {bias.data.name} of {node.label} has the zero point {found:.0f}; expected 0"
        yield rules.BIAS_ZERO_POINT_NONZERO.at(bias.data.name, message)


def _saturated(scope: Scope, node: Node, bias: Site, dtype: DType) -> Iterator[Finding]:
    codes = scope.vector(bias.data)
    if codes is None:
        return
    # Quantizers that clip in float32 stop at the last float32 below the limit, and symmetric ones at its negative.
    limit = min(dtype.range[1], float(np.nextafter(np.float32(-dtype.range[0]), np.float32(0))))
    clipped = abs(codes) >= limit
    if not clipped.any():
        return
    first = int(clipped.argmax())
    message = (
        f"{clipped.sum():,} of the {codes.size:,} values of the bias {bias.data.name} of {node.label} are at the "
        f"limit of {dtype.name}, the first on channel {first}: {codes[first]:.0f}"
    )
    if dtype is dtypes.INT32 and _is_harmless(scope, node, bias, clipped):
        message += "; these channels look dead"
        yield rules.BIAS_SATURATED.at(bias.data.name, message, severity=Severity.WARNING)
    else:
        yield rules.BIAS_SATURATED.at(bias.data.name, message)


def _is_harmless(scope: Scope, node: Node, bias: Site, clipped: Array) -> bool:
    """A bias that overflows 32 bits dwarfs its channel's weights, so the channel is a constant.

    Trained networks have such channels. Nothing is lost if a Relu zeroes that constant, or if it was all but zero.
    """
    found, original = flat(scope.constants.decoded(bias)), scope.originals.get(bias.data)
    try:
        wanted = original.frame().expected.array().reshape(-1) if original else None
    except DECODE_ERRORS:
        return False
    if found is None or found.size != clipped.size:
        return False
    rectified = (found < 0) & _is_rectified(scope, node)
    if wanted is None or wanted.size != found.size:
        harmless = rectified & (abs(found) <= abs(found[~clipped]).max(initial=0))
    else:  # overflow turns a positive bias into the lowest code too, so the sign has to come from the source
        negligible = abs(wanted - found) <= abs(wanted).max() / 256
        harmless = negligible | (rectified & (wanted < 0) & (abs(found) <= abs(wanted).max()))
    return bool(harmless[clipped].all())


def _is_rectified(scope: Scope, node: Node) -> bool:
    """Whether the layer's negative results become zero before anything reads them."""
    for _ in range(MAX_HOPS):
        site = scope.written(node)
        affine = site and scope.affine(site)
        if (affine and affine.range[0] == 0) or node.op == "Relu":
            return True
        if node.op == "Clip":
            return (scope.scalar(node.input(1)) if node.input(1) else node.attributes.get("min")) == 0
        if node.output is None or node.output.is_output or len(node.output.consumers) != 1:
            break
        node = node.output.consumers[0]
        if role(node) not in ("Identity", "Relu", "Clip"):
            break
    return False
