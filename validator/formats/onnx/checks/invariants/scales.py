"""The values of scales: finite, and neither zero nor denormal where that destroys data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.invariants.scope import Scope, place
from validator.formats.onnx.checks.invariants.screen import suspects
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.schemes import linear
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules import invariants as rules
from validator.tensors import dtypes
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, Lazy, boxes

_TINY = 2.0**dtypes.FLOAT.min_exponent
Test = Callable[[Array], Array]


class Tally(NamedTuple):
    hits: int
    first: float = 0.0
    position: int = 0


def tally(values: Lazy, test: Test) -> Tally:
    """How many values pass a test, and the first of them with its place in row-major order."""
    result, offset = Tally(0), 0
    for chunk in values.chunks():
        hits = np.flatnonzero(test(chunk))
        if len(hits) and not result.hits:
            result = Tally(0, float(chunk.flat[hits[0]]), offset + int(hits[0]))
        result = result._replace(hits=result.hits + len(hits))
        offset += chunk.size
    return result


def _is_zero(values: Array) -> Array:
    return np.asarray(values == 0)


def _is_denormal(values: Array) -> Array:
    return np.asarray((np.abs(values) < np.float32(_TINY)) & (values != 0))


def check(scope: Scope) -> Iterator[Finding]:
    users: dict[Value, list[Site]] = {}
    for site in scope.sites:
        if site.scale is not None and not site.input_scale:
            users.setdefault(site.scale, []).append(site)
        elif site.scale is None and site.data.tensor and site.decoder is linear.decode:
            scope.skip(site.node.label, f"the scale of {site.data.name} was not found")
    flagged = suspects((value.tensor for value in users if value.tensor and value.tensor.readable), as_scales=True)
    for value, listed in users.items():
        tensor = value.tensor
        if tensor and tensor not in flagged and tensor.readable and not _may_be_negative(tensor.size, tensor.payload):
            continue
        constant = scope.constants.get(value)
        if constant is None:
            if not _is_dynamic(value):
                scope.skip(value.name, f"the scale of {place(listed[0])} is not a constant")
            continue
        try:
            finding = _judge(scope, value, constant, listed)
        except DECODE_ERRORS as error:
            scope.skip(value.name, f"the scale of {place(listed[0])} cannot be read: {error}")
        else:
            yield from filter(None, [finding])


def _may_be_negative(size: int, payload: object) -> bool:
    """For a scalar. The sign is the last bit of every float type."""
    return size == 1 and (not isinstance(payload, bytes) or payload[-1] >= 0x80)


def _is_dynamic(value: Value | None) -> bool:
    """DynamicQuantizeLinear's own scale is right by construction."""
    if value and value.producer and value.producer.op == "Cast":
        value = value.producer.input(0)
    return bool(value and value.producer and value.producer.op == "DynamicQuantizeLinear")


def _judge(scope: Scope, value: Value, scale: Constant, listed: list[Site]) -> Finding | None:
    dtype, values = scale.tensor.dtype, scale.open().values()
    if not scale.is_weight:  # `scale_invalid`
        return None

    def found(site: Site, what: str, counted: Tally) -> str:
        if scale.size == 1:
            return f"the scale of {place(site)} is {counted.first:.3g}"
        first = f"the first at index {counted.position}" + f": {counted.first:.3g}" * bool(counted.first)
        return f"{counted.hits:,} of the {scale.size:,} scales of {place(site)} are {what} ({first})"

    if (counted := tally(values, lambda chunk: ~np.isfinite(chunk))).hits:
        return rules.SCALE_NOT_FINITE.at(value.name, f"{found(listed[0], 'not finite', counted)}; expected a number")
    if (counted := tally(values, _is_zero)).hits and (site := _harmed(scope, listed, _is_zero)):
        faded = dtype.bits <= 16 and scope.constants.get(site.data) and _fades_out(values, dtype)
        message = f"{found(site, 'zero', counted)}, but what it scales is not zero"
        return rules.SCALE_ZERO.at(value.name, message, severity=Severity.WARNING if faded else None)
    denormal = tally(values, _is_denormal) if dtype.is_wide_float else Tally(0)
    if denormal.hits and (site := _harmed(scope, listed, _is_denormal)):
        message = f"{found(site, 'denormal', denormal)}; expected {_TINY:.3g} or more"
        severity = Severity.WARNING if _source_is_as_small(scope, site) else None
        return rules.SCALE_DENORMAL.at(value.name, message, severity=severity)
    for site in listed:
        affine = None if scope.constants.get(site.data) else scope.affine(site)
        if affine and affine.scale < 0:
            low, high = affine.range
            message = f"the scale of {place(site)} is {affine.scale:.3g}, which gives the range {low:.3g} to {high:.3g}"
            return rules.SCALE_NEGATIVE.at(value.name, message, severity=Severity.ERROR if high <= 0 else None)
    return None


def _fades_out(values: Lazy, dtype: dtypes.DType) -> bool:
    """Whether other scales are within three bits of underflow, as they are beside one that was rounded to zero."""
    limit = 2.0 ** (dtype.min_exponent - dtype.mantissa + 3)
    return tally(values, lambda chunk: (np.abs(chunk) <= limit) & (chunk != 0)).hits > 0


def _harmed(scope: Scope, listed: list[Site], test: Test) -> Site | None:
    """The first site at which such a scale meets an activation, or codes that say something."""
    for site in listed:
        if site in scope.misfits:
            continue
        decoded = scope.constants.decoded(site)
        if decoded is None or (not site.writes and _has_content(decoded.open(), test, site.block > 0)):
            return site
    return None


def _has_content(encoded: Encoded, test: Test, blocked: bool) -> bool:
    """An all-zero block gets the zero point, or, from dividing 0 by 0, one arbitrary code throughout."""
    assert encoded.scale is not None
    seen: set[float] = set()
    for box in boxes(encoded.shape):
        hit = test(encoded.scale.read(box))
        if not hit.any():
            continue
        codes = encoded.codes.full(box)
        hit = np.broadcast_to(hit, codes.shape) & (codes == codes)
        seen.update(np.unique(codes[hit])[:2].tolist())
        off_zero = hit & (codes != (encoded.zero.read(box) if encoded.zero else 0))
        if off_zero.any() and (not blocked or len(seen) > 1):
            return True
    return False


def _source_is_as_small(scope: Scope, site: Site) -> bool:
    """Weight decay takes dead channels this far down. The `weights` step judges whether these are those."""
    decoded = scope.constants.decoded(site)
    if decoded is None or scope.source is None:
        return False
    smallest = scope.source.derived(_smallest_by_size)(decoded.size)
    return bool(smallest < _TINY * 2.0 ** min(decoded.tensor.dtype.bits, 32))


def _smallest_by_size(model: OnnxModel) -> Callable[[int], float]:
    """The least magnitude, zero aside, in the float tensors with a given number of elements."""

    @cache
    def smallest(size: int) -> float:
        alike = (t for t in model.tensors if t.size == size and t.dtype.is_wide_float and t.readable)
        chunks = (np.abs(chunk) for tensor in alike for chunk in tensor.chunks())
        return min((float(chunk.min(initial=np.inf, where=chunk > 0)) for chunk in chunks), default=np.inf)

    return smallest
