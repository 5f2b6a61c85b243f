"""Codes are read with the parameters that they were written with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cache
from math import isclose

import numpy as np

from validator.formats.onnx.checks.invariants.scope import MAX_HOPS, REARRANGING, Scope, factor, operands, role
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.schemes import dynamic
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules.invariants import QDQ_MISMATCH
from validator.tensors import dtypes

_KEEPS_CODES = REARRANGING | {"MaxPool", "Gather", "Slice", "Split", "Expand", "Tile", "Resize", "Pad", "Clip", "Relu"}


def check(scope: Scope) -> Iterator[Finding]:
    folded = cache(lambda: _factors(scope.source) - _factors(scope.model) if scope.source else Counter())
    for reader in scope.sites:
        writer = None if reader.writes or reader.data.producer is None else _writer(scope, reader.data)
        if writer is None or reader in scope.misfits or writer in scope.misfits:
            continue
        if reader.axis != writer.axis or reader.block != writer.block:
            yield from _compare_axes(scope, writer, reader)
        if writer.node.op == "DynamicQuantizeLinear":
            yield from _compare_dynamic(writer, reader)
        elif not (_same(reader.scale, writer.scale) and _same(reader.zero_point, writer.zero_point)):
            for finding, ratio in _compare_values(scope, writer, reader):
                # A factor that was itself quantized to 8 bits is off by up to 1/255.
                if any(isclose(ratio, by, rel_tol=2**-7) for by in folded()) and not isclose(ratio, 1):
                    message = f"{finding.message}, as if for a factor of {ratio:.4g} that the source applies"
                    yield QDQ_MISMATCH.at(finding.subject, message, severity=Severity.WARNING)
                else:
                    yield finding


def _writer(scope: Scope, codes: Value | None) -> Site | None:
    for _ in range(MAX_HOPS):
        node = codes.producer if codes else None
        if node is None or node in scope.by_node:
            site = node and scope.written(node)
            return site if site and site.data is codes else None
        if node.op not in _KEEPS_CODES:
            break
        codes = node.input(0)
    return None


def _same(first: Value | None, second: Value | None) -> bool:
    if first is second:
        return True
    ours, theirs = first and first.tensor, second and second.tensor
    return bool(ours and theirs and ours.readable and theirs.readable and ours.same_bytes(theirs))


def _between(writer: Site, reader: Site) -> str:
    return f"{writer.node.label} writes {writer.data.name} and {reader.node.label} reads it"


def _compare_axes(scope: Scope, writer: Site, reader: Site) -> Iterator[Finding]:
    if writer.axis is None or reader.axis is None or writer.data is not reader.data:
        return
    scales, rank = scope.vector(writer.scale), len(scope.inference.type_of(writer.data).shape or ())
    if scales is None or not scales.min() < scales.max() or (not rank and min(writer.axis, reader.axis) < 0):
        return
    if (writer.axis - reader.axis) % (rank or 2**64) or writer.block != reader.block:
        ours, theirs = (f"axis {s.axis}" + f" in blocks of {s.block}" * bool(s.block) for s in (writer, reader))
        yield QDQ_MISMATCH.at(reader.data.name, f"{_between(writer, reader)}, along {ours} and along {theirs}")


def _compare_dynamic(writer: Site, reader: Site) -> Iterator[Finding]:
    """Parameters that are computed as the model runs are right if they are wired to the right node."""
    given = [reader.scale, reader.zero_point]
    if reader.node.op in ("MatMulInteger", "ConvInteger") and (rescaled := dynamic.rescaling(reader.node)):
        product, other = rescaled[1].producer, reader.node.input(1 - (reader.slot or 0))
        given += product.inputs if product and product.op == "Mul" and other and other.tensor else []
    for value in filter(None, given):
        maker = value.producer
        if maker and maker.op == writer.node.op and maker.input(0) is not writer.node.input(0):
            message = f"{_between(writer, reader)} with {value.name}, which belongs to {maker.label}"
            yield QDQ_MISMATCH.at(reader.data.name, message)
            return


def _compare_values(scope: Scope, writer: Site, reader: Site) -> Iterator[tuple[Finding, float]]:
    """With the ratio of the scales, if that is all that differs."""
    parts = [scope.vector(site.scale) for site in (writer, reader)]
    parts += [scope.vector(site.zero_point) if site.zero_point else np.zeros(1) for site in (writer, reader)]
    known = [part for part in parts if part is not None]
    sizes = {part.size for part in known} - {1}
    dtype = scope.inference.type_of(writer.data).dtype
    if len(known) < len(parts) or dtype is None or len(sizes) > 1 or (sizes and writer.data is not reader.data):
        scope.skip(reader.node.label, f"its parameters cannot be compared with those of {writer.node.label}")
        return
    scale, read_scale, zero, read_zero = np.broadcast_arrays(*known)
    if not np.isfinite(scale * read_scale).all():  # `scale_not_finite`
        return
    # A difference counts once it moves a value by more than rounding to a code does, and more than storing one of
    # the scales in a narrower type explains. It is largest at the ends of the range.
    types = [scope.inference.type_of(site.scale).dtype or dtypes.FLOAT for site in (writer, reader)]
    slack = 0.0 if types[0] == types[1] else max(found.roundoff for found in types)
    excess = np.max(
        [abs((end - read_zero) * read_scale / scale - (end - zero)) - slack * abs(end - zero) for end in dtype.range], 0
    )
    worst = int(np.nan_to_num(excess).argmax())
    if excess[worst] > 0.5:
        ours, theirs = (f"{s[worst]:.6g} and {z[worst]:g}" for s, z in ((scale, zero), (read_scale, read_zero)))
        where = f" at index {worst}" if sizes else ""
        message = f"{_between(writer, reader)} with the scale and zero point {theirs}{where}; expected {ours}"
        ratio = float(read_scale[worst] / scale[worst]) if np.array_equal(zero, read_zero) else 1.0
        yield QDQ_MISMATCH.at(reader.data.name, message), ratio


def _factors(model: OnnxModel) -> Counter[float]:
    """The constant scalars by which a model multiplies, to two digits more than they are compared at."""
    constants, factors = model.derived(Constants), Counter[float]()
    for node in model.nodes:
        if (op := role(node)) in ("Mul", "Div"):
            for value in operands(node)[op == "Div" :]:
                if by := factor(constants, node, value):
                    factors[float(f"{by if op == 'Mul' else 1 / by:.4g}")] += 1
    return factors
