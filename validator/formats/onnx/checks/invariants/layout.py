"""Scales and zero points have the types and shapes that their operators demand."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from math import prod

import numpy as np

from validator.formats.onnx.checks.invariants.scope import Scope, place
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.file.native import text
from validator.formats.onnx.graph.value_types import Dim, ValueType, from_proto
from validator.formats.onnx.graph.versions import PER_AXIS_SINCE
from validator.formats.onnx.schemes import OPERATORS, linear
from validator.formats.onnx.schemes.site import Family, LayoutError, Part, Site, Undecodable
from validator.report import Finding, Severity
from validator.rules import invariants as rules
from validator.system.errors import ReadError
from validator.tensors.dtypes import FLOAT
from validator.tensors.encoded import Encoded, Grid
from validator.tensors.lazy import InMemory, Shape

_RULES = {
    Part.CODES: rules.PACKING_INVALID,
    Part.SCALE: rules.SCALE_INVALID,
    Part.ZERO_POINT: rules.ZERO_POINT_INVALID,
    Part.AXIS: rules.AXIS_INVALID,
    Part.BLOCK_SIZE: rules.BLOCK_SIZE_INVALID,
}
_BOTH = (Part.SCALE, Part.ZERO_POINT)
# The parameters that a batch of matrices needs for each column of each matrix. MatMulInteger's scale goes to a Mul,
# which broadcasts it.
_BY_COLUMN = {
    "QLinearMatMul": _BOTH,
    "DynamicQuantizeMatMul": _BOTH,
    "MatMulIntegerToFloat": _BOTH,
    "MatMulInteger": (Part.ZERO_POINT,),
}


def check(scope: Scope) -> Iterator[Finding]:
    sound_cases: set[Hashable] = set()
    for site in scope.sites:
        if site.input_scale:  # a fused bias has no parameters of its own
            continue
        try:
            if site.decoder is not linear.decode:
                _check_by_decoding(scope, site)
            elif (case := _case(scope, site)) not in sound_cases:
                findings = _check_affine(scope, site)
                yield from findings
                if not findings and _follows_from_types(scope, site):
                    sound_cases.add(case)
        except LayoutError as error:
            scope.misfits.add(site)
            yield _RULES[error.part].at(_blamed(site, error.part).name, f"{place(site)}: {error}")
        except (Undecodable, ReadError) as error:
            scope.skip(site.node.label, f"the layout of {site.data.name} is unchecked: {error}")


def _blamed(site: Site, part: Part) -> Value:
    return {Part.SCALE: site.scale, Part.ZERO_POINT: site.zero_point}.get(part) or site.data


def _case(scope: Scope, site: Site) -> Hashable:
    """Describe a site by its operator and inferred types. A deep model has few such cases, each checked once."""
    types = scope.inference.types
    inferred = (types.get(site.data), types.get(site.scale), types.get(site.zero_point))
    return site.node.op, site.node.domain, site.slot, site.axis, site.block, inferred


def _follows_from_types(scope: Scope, site: Site) -> bool:
    """Tell whether what was found for a site holds for every other of its case."""
    type_of = scope.inference.type_of
    parameters = [type_of(value) for value in (site.scale, site.zero_point) if value]
    if any(parameter.shape is None for parameter in parameters) or _has_float8_zero_point(scope, site):
        return False
    is_per_tensor = not site.block and prod(_fixed_shape(scope, site.scale) or ()) == 1
    return is_per_tensor or type_of(site.data).shape is not None


def _check_by_decoding(scope: Scope, site: Site) -> None:
    """The decoders of packed and block formats check the layout before they read anything."""
    if decoded := scope.constants.decoded(site):
        decoded.open()
    elif OPERATORS[site.node.domain, site.node.op].family is Family.BLOCK_FLOAT:
        shape = (2,) * len(scope.inference.type_of(site.data).shape or ())  # only an activation's rank matters
        site.decoder(site, Encoded(InMemory(np.zeros((), np.float32), shape), Grid(FLOAT)), None, None)
    else:
        raise Undecodable("it is not a constant")


def _check_affine(scope: Scope, site: Site) -> list[Finding]:
    """Raise LayoutError if the parameters cannot be applied to the codes, and return any lesser findings."""
    _check_types(scope, site)
    scale_shape = _fixed_shape(scope, site.scale)
    zero_shape = _fixed_shape(scope, site.zero_point)
    if scale_shape is not None and site.node.op in linear.QDQ_OPS:
        _check_qdq_shapes(site, scale_shape, zero_shape)
    for part, shape in ((Part.SCALE, scale_shape), (Part.ZERO_POINT, zero_shape)):
        if shape is not None:
            _check_against_codes(scope, site, shape, part)
    return [*_per_axis_too_early(scope, site, scale_shape), *_float8_zero_point(scope, site)]


def _check_types(scope: Scope, site: Site) -> None:
    codes, scale, zero = map(scope.inference.type_of, (site.data, site.scale, site.zero_point))
    # QuantizeLinear may divide integers by an integer scale.
    if not site.writes and scale.dtype not in (None, codes.dtype):
        assert scale.dtype is not None
        if not scale.dtype.is_float:
            raise LayoutError(Part.SCALE, f"the scale is {scale.label}, but must be a float")
    if codes.name and zero.name not in ("", codes.name):
        raise LayoutError(Part.ZERO_POINT, f"the zero point is {zero.label}, but the codes are {codes.label}")


def _check_qdq_shapes(site: Site, scale: Shape, zero: Shape | None) -> None:
    """QuantizeLinear and DequantizeLinear broadcast nothing, but take [1] for a scalar."""
    if site.block > 0 and not scale:
        raise LayoutError(Part.BLOCK_SIZE, f"block_size is {site.block}, but the scale is a scalar, which needs 0")
    if not site.block and len(scale) > 1:
        raise LayoutError(Part.SCALE, f"the scale has the shape {list(scale)}; without block_size its rank is 0 or 1")
    if zero not in (None, scale) and {zero, scale} != {(), (1,)}:
        assert zero is not None
        raise LayoutError(Part.ZERO_POINT, f"the zero point has the shape {list(zero)}, but the scale {list(scale)}")


def _check_against_codes(scope: Scope, site: Site, parameter: Shape, part: Part) -> None:
    if prod(parameter) == 1 and not site.block:
        return
    shape = _shape_of_codes(scope, site, parameter)
    linear.group_shape(site, shape, parameter, part)
    is_by_column = site.axis == -1 and part in _BY_COLUMN.get(site.node.op, ())
    if is_by_column and len(parameter) == 1 and len(shape) > 2:
        needed = [*shape[:-2], 1, shape[-1]]
        raise LayoutError(part, f"the {part} has the shape {list(parameter)}, but a batch of matrices needs {needed}")


def _fixed_shape(scope: Scope, value: Value | None) -> Shape | None:
    constant = scope.constants.get(value)
    if constant is None:
        return scope.inference.type_of(value).fixed_shape
    if min(constant.shape, default=0) < 0:
        return None
    return constant.shape


def _shape_of_codes(scope: Scope, site: Site, parameter: Shape) -> Shape:
    """Return the codes' shape, with each dynamic axis at whatever size the parameter asks for."""
    if site.axis is None:  # no shape would make a vector fit
        return ()
    dims = _dims_of_codes(scope, site)
    asked_for = [prod(parameter)] * len(dims)
    if len(parameter) == len(dims) > 0:
        asked_for = list(parameter)
        asked_for[site.axis % len(dims)] *= max(1, site.block)
    return tuple(size if isinstance(size, int) else asked for size, asked in zip(dims, asked_for, strict=True))


def _dims_of_codes(scope: Scope, site: Site) -> tuple[Dim, ...]:
    if constant := scope.constants.get(site.data):
        return constant.shape
    inferred = scope.inference.type_of(site.data).shape
    if inferred is not None:
        return inferred
    floats = site.node.input(0) if site.writes else site.node.output
    declared = scope.model.derived(_declared_types)
    for value in (site.data, floats):
        if value in declared and (dims := declared[value].shape) is not None:
            return dims
    raise Undecodable("its rank is not known")


def _declared_types(model: OnnxModel) -> dict[Value | None, ValueType]:
    return {
        value: from_proto(info.type)
        for graph in model.graphs
        for info in graph.proto.value_info
        if (value := graph.values.get(text(info.name)))
    }


def _per_axis_too_early(scope: Scope, site: Site, scale_shape: Shape | None) -> Iterator[Finding]:
    """onnxruntime runs this along axis 1. With an `axis` attribute the node is invalid, which `integrity` reports."""
    node = site.node
    opset = scope.model.opsets.get("", PER_AXIS_SINCE)
    is_bare_qdq = node.op in linear.QDQ_OPS and not (node.domain or node.attributes)
    if is_bare_qdq and opset < PER_AXIS_SINCE and prod(scale_shape or ()) != 1:
        message = f"{place(site)}: the scale is a vector, which needs opset {PER_AXIS_SINCE}, not {opset}"
        yield rules.SCALE_INVALID.at(_blamed(site, Part.SCALE).name, message, severity=Severity.WARNING)


def _has_float8_zero_point(scope: Scope, site: Site) -> bool:
    dtype = scope.inference.type_of(site.zero_point).dtype
    if dtype is None or site.node.domain:
        return False
    return dtype.is_float and dtype.bits == 8


def _float8_zero_point(scope: Scope, site: Site) -> Iterator[Finding]:
    if site.writes or not _has_float8_zero_point(scope, site):
        return
    tensor = _blamed(site, Part.ZERO_POINT).tensor
    if tensor and any(chunk.any() for chunk in tensor.byte_chunks()):
        message = f"{place(site)}: the zero point is not zero, as it must be for {tensor.dtype.name}"
        yield rules.ZERO_POINT_INVALID.at(tensor.name, message)
