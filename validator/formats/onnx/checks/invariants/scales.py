"""The values of scales: finite, and neither zero nor denormal where that destroys data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from validator.formats.onnx.checks.invariants.scope import Scope, place
from validator.formats.onnx.checks.invariants.screen import Tally, Test, is_not_finite, suspects, tally
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.graph.walk import upstream
from validator.formats.onnx.schemes import linear
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules import invariants as rules
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, boxes
from validator.tensors.tensor import Tensor

_SMALLEST_NORMAL = 2.0**dtypes.FLOAT.min_exponent
# Bits. Scales this close to underflow show that one beside them was rounded to zero, and not overwritten.
_NEAR_UNDERFLOW = 3


def _is_zero(values: Array) -> Array:
    return np.asarray(values == 0)


def _is_denormal(values: Array) -> Array:
    return np.asarray((np.abs(values) < np.float32(_SMALLEST_NORMAL)) & (values != 0))


def check(scope: Scope) -> Iterator[Finding]:
    users = _sites_by_scale(scope)
    stored = [value.tensor for value in users if value.tensor and value.tensor.readable]
    cleared = set(filter(_cannot_be_negative_scalar, stored)) - suspects(stored, as_scales=True)
    for value, sites in users.items():
        if value.tensor not in cleared:
            yield from _check_scale(scope, value, sites)


def _sites_by_scale(scope: Scope) -> dict[Value, list[Site]]:
    users: dict[Value, list[Site]] = {}
    for site in scope.sites:
        if site.scale is None:
            if site.data.tensor and site.decoder is linear.decode:
                scope.skip(site.node.label, f"the scale of {site.data.name} was not found")
        elif site.input_scale is None:  # a fused bias borrows the weight's
            users.setdefault(site.scale, []).append(site)
    return users


def _cannot_be_negative_scalar(tensor: Tensor) -> bool:
    """The sign is the last bit of every float type."""
    if tensor.size != 1:
        return True
    return isinstance(tensor.payload, bytes) and tensor.payload[-1] < 0x80


def _check_scale(scope: Scope, value: Value, sites: list[Site]) -> Iterator[Finding]:
    scale = scope.constants.get(value)
    if scale is None:
        if not _is_dynamic(value):
            scope.skip(value.name, f"the scale of {place(sites[0])} is not a constant")
        return
    try:
        finding = _ScaleCheck(scope, value, scale, sites).first_fault()
    except DECODE_ERRORS as error:
        scope.skip(value.name, f"the scale of {place(sites[0])} cannot be read: {error}")
        return
    if finding:
        yield finding


def _is_dynamic(value: Value) -> bool:
    """DynamicQuantizeLinear's own scale is right by construction."""
    return any(node.op == "DynamicQuantizeLinear" for node in upstream(value, traits.CASTS))


class _ScaleCheck:
    """One scale tensor, and the sites that use it."""

    def __init__(self, scope: Scope, value: Value, scale: Constant, sites: list[Site]) -> None:
        self._scope = scope
        self._name = value.name
        self._scale = scale
        self._values = scale.open().values()
        self._sites = sites

    def first_fault(self) -> Finding | None:
        if not self._scale.is_weight:  # that is `scale_invalid`
            return None
        for find in (self._not_finite, self._zero, self._denormal, self._negative):
            if finding := find():
                return finding
        return None

    def _not_finite(self) -> Finding | None:
        bad = tally(self._values, is_not_finite)
        if not bad.hits:
            return None
        message = f"{self._describe(self._sites[0], 'not finite', bad)}; expected a number"
        return rules.SCALE_NOT_FINITE.at(self._name, message)

    def _zero(self) -> Finding | None:
        zeros = tally(self._values, _is_zero)
        if not zeros.hits or (site := self._harmed_site(_is_zero)) is None:
            return None
        message = f"{self._describe(site, 'zero', zeros)}, but what it scales is not zero"
        if self._scope.constants.is_constant(site.data) and self._has_underflowed():
            return rules.SCALE_ZERO.at(self._name, message, severity=Severity.WARNING)
        return rules.SCALE_ZERO.at(self._name, message)

    def _denormal(self) -> Finding | None:
        if not self._scale.tensor.dtype.is_wide_float:
            return None
        denormals = tally(self._values, _is_denormal)
        if not denormals.hits or (site := self._harmed_site(_is_denormal)) is None:
            return None
        message = f"{self._describe(site, 'denormal', denormals)}; expected {_SMALLEST_NORMAL:.3g} or more"
        if _source_is_as_small(self._scope, site):
            return rules.SCALE_DENORMAL.at(self._name, message, severity=Severity.WARNING)
        return rules.SCALE_DENORMAL.at(self._name, message)

    def _negative(self) -> Finding | None:
        """Weights often have negative scales. An activation's turns its calibrated range around."""
        for site in self._sites:
            quantization = self._scope.per_tensor(site)
            if quantization is None or quantization.scale > 0 or self._scope.constants.is_constant(site.data):
                continue
            low, high = quantization.range
            message = (
                f"the scale of {place(site)} is {quantization.scale:.3g}, which gives the range {low:.3g} to {high:.3g}"
            )
            if high <= 0:
                return rules.SCALE_NEGATIVE.at(self._name, message, severity=Severity.ERROR)
            return rules.SCALE_NEGATIVE.at(self._name, message)
        return None

    def _describe(self, site: Site, fault: str, found: Tally) -> str:
        if self._scale.size == 1:
            return f"the scale of {place(site)} is {found.first:.3g}"
        first = f"the first at index {found.position}"
        if found.first:
            first += f": {found.first:.3g}"
        return f"{found.hits:,} of the {self._scale.size:,} scales of {place(site)} are {fault} ({first})"

    def _has_underflowed(self) -> bool:
        """Tell whether the scales are of a narrow type, and others are next to the smallest that it holds."""
        dtype = self._scale.tensor.dtype
        if dtype.bits > 16:
            return False
        limit = 2.0 ** (dtype.min_exponent - dtype.mantissa + _NEAR_UNDERFLOW)
        return tally(self._values, lambda chunk: (np.abs(chunk) <= limit) & (chunk != 0)).hits > 0

    def _harmed_site(self, is_faulty: Test) -> Site | None:
        """Return the first site at which such a scale meets an activation, or codes that say something."""
        for site in filter(self._scope.fits, self._sites):
            decoded = self._scope.constants.decoded(site)
            if decoded is None:
                return site
            if not site.writes and _has_content(decoded.open(), is_faulty, is_blocked=site.block > 0):
                return site
        return None


def _has_content(encoded: Encoded, is_faulty: Test, *, is_blocked: bool) -> bool:
    """Tell whether the codes under the faulty scales stand for anything but zero.

    An all-zero block gets the zero point, or, from dividing 0 by 0, one arbitrary code throughout.
    """
    assert encoded.scale is not None
    codes_seen: set[float] = set()
    for box in boxes(encoded.shape):
        faulty = is_faulty(encoded.scale.read(box))
        if not faulty.any():
            continue
        codes = encoded.codes.full(box)
        affected = faulty & ~np.isnan(codes)
        codes_seen.update(np.unique(codes[affected])[:2].tolist())
        zero = encoded.zero.read(box) if encoded.zero else 0
        may_be_blank_blocks = is_blocked and len(codes_seen) <= 1
        if (affected & (codes != zero)).any() and not may_be_blank_blocks:
            return True
    return False


def _source_is_as_small(scope: Scope, site: Site) -> bool:
    """Weight decay takes dead channels this far down. The `weights` step judges whether these are those."""
    decoded = scope.constants.decoded(site)
    if decoded is None or scope.source is None:
        return False
    code_count = 2.0 ** min(decoded.tensor.dtype.bits, 32)
    return scope.source.derived(_smallest_by_size)(decoded.size) < _SMALLEST_NORMAL * code_count


def _smallest_by_size(model: OnnxModel) -> Callable[[int], float]:
    """Give the least magnitude, zero aside, in the float tensors with a given number of elements."""
    floats = [tensor for tensor in model.tensors if tensor.dtype.is_wide_float and tensor.readable]

    @cache
    def smallest(size: int) -> float:
        magnitudes = (np.abs(chunk) for tensor in floats if tensor.size == size for chunk in tensor.chunks())
        return min((float(chunk.min(initial=np.inf, where=chunk > 0)) for chunk in magnitudes), default=np.inf)

    return smallest
