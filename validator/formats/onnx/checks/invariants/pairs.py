"""Codes are read with the parameters that they were written with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from math import isclose
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.invariants.scope import Scope, scalar_operand
from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.graph.ranges import carried_inputs
from validator.formats.onnx.graph.walk import MAX_VISITS, origin
from validator.formats.onnx.schemes import dynamic, float_inputs, float_op
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules.invariants import QDQ_MISMATCH
from validator.tensors import dtypes
from validator.tensors.dtypes import DType
from validator.tensors.lazy import Array

# Steps. Rounding to a code moves a value by this much, so a smaller difference is lost in it.
_HALF_STEP = 0.5
# Relative. A factor that was itself quantized to 8 bits is off by up to 1/255.
_FACTOR_TOLERANCE = 2**-7


class _Parameters(NamedTuple):
    scale: Array
    zero: Array

    def at(self, index: int) -> str:
        return f"{self.scale[index]:.6g} and {self.zero[index]:g}"


def check(scope: Scope) -> Iterator[Finding]:
    for reader in scope.sites:
        if not reader.writes and reader.data.producer is not None:
            yield from islice(_mismatches(scope, reader), 1)


def _mismatches(scope: Scope, reader: Site) -> Iterator[Finding]:
    for writer in _writers(scope, reader.data):
        if not scope.fits(writer, reader):
            continue
        if (reader.axis, reader.block) != (writer.axis, writer.block):
            yield from _compare_axes(scope, writer, reader)
        if writer.node.op == "DynamicQuantizeLinear":
            yield from _compare_wiring(scope, writer, reader)
        elif not _are_same(reader.scale, writer.scale) or not _are_same(reader.zero_point, writer.zero_point):
            yield from _compare_values(scope, writer, reader)


def _writers(scope: Scope, codes: Value) -> Iterator[Site]:
    """Find the sites that made some codes, looking past the operators that only move, join or pick them."""
    values = [codes]
    for value in islice(values, MAX_VISITS):
        node = value.producer
        if node in scope.by_node:
            if node and (site := scope.written(node)) and site.data is value:
                yield site
        elif node and not (node.op in traits.CASTS and _is_narrow(scope, value, node.input(0))):
            values += filter(None, carried_inputs(node))


def _is_narrow(scope: Scope, result: Value, given: Value | None) -> bool:
    """Tell whether a cast may change codes. The graph step follows those."""
    to = scope.inference.type_of(result).dtype
    return to is None or (to.bits < dtypes.INT32.bits and to is not scope.inference.type_of(given).dtype)


def _are_same(first: Value | None, second: Value | None) -> bool:
    if first is second:
        return True
    tensors = [value.tensor for value in filter(None, (first, second)) if value.tensor and value.tensor.readable]
    return len(tensors) == 2 and tensors[0].same_bytes(tensors[1])


def _between(writer: Site, reader: Site) -> str:
    return f"{writer.node.label} writes {writer.data.name} and {reader.node.label} reads it"


def _compare_axes(scope: Scope, writer: Site, reader: Site) -> Iterator[Finding]:
    if writer.axis is None or reader.axis is None:
        return
    if writer.data is not reader.data or not scope.varies(writer.scale):
        return
    axes = {writer.axis, reader.axis}
    if shape := scope.inference.type_of(writer.data).shape:
        axes = {axis % len(shape) for axis in axes}
    elif min(axes) < 0:  # without the rank, it may be the other axis
        return
    if len(axes) > 1 or writer.block != reader.block:
        message = f"{_between(writer, reader)}, along {_direction(writer)} and along {_direction(reader)}"
        yield QDQ_MISMATCH.at(reader.data.name, message)


def _direction(site: Site) -> str:
    if site.block:
        return f"axis {site.axis} in blocks of {site.block}"
    return f"axis {site.axis}"


def _compare_wiring(scope: Scope, writer: Site, reader: Site) -> Iterator[Finding]:
    """Parameters that are computed as the model runs are right if they are wired to the right node."""
    for value in filter(None, (reader.scale, reader.zero_point, *_rescaling_factors(reader))):
        producer = value.producer
        if producer is None or producer.op != writer.node.op:
            continue
        if producer.input(0) is not writer.node.input(0):
            message = f"{_between(writer, reader)} with {value.name}, which belongs to {producer.label}"
            yield QDQ_MISMATCH.at(reader.data.name, message)
    has_fixed_zero = reader.zero_point is None or scope.constants.is_constant(reader.zero_point)
    if has_fixed_zero and not _starts_at_zero(scope, writer, reader):
        message = f"{_between(writer, reader)} with a fixed zero point, or none; expected the one that it computes"
        yield QDQ_MISMATCH.at(reader.data.name, message)
    if reader.node.op not in dynamic.INTEGER_OPS and reader.scale and scope.constants.is_constant(reader.scale):
        message = f"{_between(writer, reader)} with a fixed scale; expected the one that it computes"
        yield QDQ_MISMATCH.at(reader.data.name, message)


def _starts_at_zero(scope: Scope, writer: Site, reader: Site) -> bool:
    """Values that cannot be negative always get the zero point 0."""
    given, zeros = writer.node.input(0), scope.zero_points(reader)
    maker = origin(given, traits.PICK_VALUES | traits.AVERAGE_POOLS).producer if given else None
    return bool(maker and maker.op in traits.PROBABILITIES | {"Relu"} and zeros is not None and not zeros.any())


def _rescaling_factors(activation: Site) -> Sequence[Value | None]:
    """Return the scales that are applied after an integer product of this activation and a stored weight."""
    node = activation.node
    if node.op not in dynamic.INTEGER_OPS or not any(value.tensor for value in filter(None, node.inputs[:2])):
        return []
    match dynamic.rescaling(node):
        case dynamic.Rescaling(factor=Value(producer=Node(op="Mul") as product)):
            return product.inputs
    return []


def _comparable_parameters(scope: Scope, writer: Site, reader: Site) -> tuple[_Parameters, _Parameters] | None:
    """Return both sites' parameters in one length. Vectors are comparable only if nothing has moved the codes."""
    vectors = []
    for site in (writer, reader):
        vectors += [scope.vector(site.scale), scope.zero_points(site)]
    known = [vector for vector in vectors if vector is not None]
    lengths = {vector.size for vector in known} - {1}
    most_lengths = 1 if writer.data is reader.data else 0
    if len(known) < len(vectors) or len(lengths) > most_lengths:
        return None
    scale, zero, read_scale, read_zero = np.broadcast_arrays(*known)
    return _Parameters(scale, zero), _Parameters(read_scale, read_zero)


def _compare_values(scope: Scope, writer: Site, reader: Site) -> Iterator[Finding]:
    parameters = _comparable_parameters(scope, writer, reader)
    dtype = scope.inference.type_of(writer.data).dtype
    if parameters is None or dtype is None:
        scope.skip(reader.node.label, f"its parameters cannot be compared with those of {writer.node.label}")
        return
    written, read = parameters
    if not np.isfinite(written.scale * read.scale).all():  # that is `scale_not_finite`
        return
    shifts = _shift_in_steps(written, read, dtype, _conversion_error(scope, writer, reader))
    worst = int(np.nan_to_num(shifts).argmax())
    if not shifts[worst] > _HALF_STEP:
        return
    where = f" at index {worst}" if len(shifts) > 1 else ""
    message = (
        f"{_between(writer, reader)} with the scale and zero point {read.at(worst)}{where}; "
        f"expected {written.at(worst)}"
    )
    ratio = float(read.scale[worst] / written.scale[worst])
    if np.array_equal(written.zero, read.zero) and _is_folded_factor(scope, ratio):
        message += f", as if for a factor of {ratio:.4g} that the source applies"
        yield QDQ_MISMATCH.at(reader.data.name, message, severity=Severity.WARNING)
    else:
        yield QDQ_MISMATCH.at(reader.data.name, message)


def _conversion_error(scope: Scope, writer: Site, reader: Site) -> float:
    """Return the relative difference that storing one of the two scales in a narrower type explains."""
    types = {scope.inference.type_of(site.scale).dtype or dtypes.FLOAT for site in (writer, reader)}
    if len(types) == 1:
        return 0.0
    return max(dtype.roundoff for dtype in types)


def _shift_in_steps(written: _Parameters, read: _Parameters, dtype: DType, conversion_error: float) -> Array:
    """Return how far the reader's parameters move a value. That is furthest at the ends of the range."""
    shifts = []
    for code in dtype.range:
        meant = code - written.zero
        taken = (code - read.zero) * read.scale / written.scale
        shifts.append(abs(taken - meant) - conversion_error * abs(meant))
    furthest: Array = np.max(shifts, axis=0)
    return furthest


def _is_folded_factor(scope: Scope, ratio: float) -> bool:
    """Tell whether the source multiplies by this constant more often than the model, which may do so by a scale."""
    if scope.source is None or isclose(ratio, 1):
        return False
    gone = scope.source.derived(_factors) - scope.model.derived(_factors)
    return any(isclose(ratio, factor, rel_tol=_FACTOR_TOLERANCE) for factor in gone)


def _factors(model: OnnxModel) -> Counter[float]:
    """Count the constant scalars by which a model multiplies, to two digits more than they are compared at."""
    constants = model.derived(Constants)
    factors: list[float] = []
    for node in model.nodes:
        op = float_op(node)
        if op == "Mul":
            factors += filter(None, (scalar_operand(constants, node, value) for value in float_inputs(node)))
        elif op == "Div" and (divisor := scalar_operand(constants, node, node.input(1))):
            factors.append(1 / divisor)
    return Counter(float(f"{factor:.4g}") for factor in factors)
