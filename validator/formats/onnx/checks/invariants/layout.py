"""Scales and zero points have the types and shapes that their operators demand."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from validator.formats.onnx.checks.invariants.scope import Scope, place
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.file.native import text
from validator.formats.onnx.graph.value_types import ValueType, from_proto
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
_PER_AXIS_OPSET = 13
_MATMULS = ("QLinearMatMul", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
# MatMulInteger's scale goes to a Mul, which broadcasts it.
_BY_COLUMN = {
    ("MatMulInteger", Part.ZERO_POINT),
    *((op, part) for op in _MATMULS for part in (Part.SCALE, Part.ZERO_POINT)),
}


def check(scope: Scope) -> Iterator[Finding]:
    types = scope.inference.types
    sound: set[tuple[Any, ...]] = set()
    for site in scope.sites:
        node = site.node
        affine = site.decoder is linear.decode
        given = types.get(site.data), types.get(site.scale), types.get(site.zero_point)
        case = node.op, node.domain, site.slot, site.axis, site.block, given
        if (affine and case in sound) or site.input_scale:  # a fused bias has no parameters of its own
            continue
        try:
            if not affine:
                _check_packed(scope, site)
            elif _check_affine(scope, site):
                if finding := _too_early(scope, site) or _float8_zero_point(scope, site):
                    yield finding
                elif not _has_float8_zero_point(scope, site):
                    sound.add(case)
        except LayoutError as error:
            scope.misfits.add(site)
            part = {Part.SCALE: site.scale, Part.ZERO_POINT: site.zero_point}.get(error.part) or site.data
            yield _RULES[error.part].at(part.name, f"{place(site)}: {error}")
        except (Undecodable, ReadError) as error:
            scope.skip(node.label, f"the layout of {site.data.name} is unchecked: {error}")


def _check_packed(scope: Scope, site: Site) -> None:
    decoded = scope.constants.decoded(site)
    if decoded:
        decoded.open()
    elif OPERATORS[site.node.domain, site.node.op].family is Family.BLOCK_FLOAT:
        shape = (2,) * len(scope.inference.type_of(site.data).shape or ())  # only an activation's rank matters
        site.decoder(site, Encoded(InMemory(np.zeros((), np.float32), shape), Grid(FLOAT)), None, None)
    else:
        raise Undecodable("it is not a constant")


def _check_affine(scope: Scope, site: Site) -> bool:
    """Raises LayoutError. Returns whether the verdict holds for every site with the same inferred types."""
    inferred = tuple(map(scope.inference.type_of, (site.data, site.scale, site.zero_point)))
    data, scale, zero = inferred
    if scale.dtype and not scale.dtype.is_float and scale.dtype != data.dtype and not site.writes:
        raise LayoutError(Part.SCALE, f"the scale is {scale.label}, but must be a float")
    if data.name and zero.name and data.name != zero.name:
        raise LayoutError(Part.ZERO_POINT, f"the zero point is {zero.label}, but the codes are {data.label}")
    scales, zeros = (_fixed_shape(scope, value) for value in (site.scale, site.zero_point))
    if site.node.op in linear.QUANTIZERS or site.node.op in linear.DEQUANTIZERS:
        _check_stated(site, scales, zeros)
    for part, parameter in ((Part.SCALE, scales), (Part.ZERO_POINT, zeros)):
        if parameter is not None and (prod(parameter) != 1 or site.block):
            shape = _shape_of_codes(scope, site, parameter)
            linear.group_shape(site, shape, parameter, part)
            if len(parameter) == 1 and len(shape) > 2 and (site.node.op, part) in _BY_COLUMN and site.axis == -1:
                message = (
                    f"has the shape {list(parameter)}, but a batch of matrices needs {[*shape[:-2], 1, shape[-1]]}"
                )
                raise LayoutError(part, f"the {part} {message}")
    given = zip(inferred, (site.data, site.scale, site.zero_point), strict=True)
    unknown = [value for found, value in given if value and found.shape is None]
    return not unknown or (unknown == [site.data] and prod(scales or ()) == 1 and not site.block)


def _check_stated(site: Site, scales: Shape | None, zeros: Shape | None) -> None:
    """QuantizeLinear and DequantizeLinear broadcast nothing, but take [1] for a scalar."""
    if scales is None:
        return
    if site.block > 0 and not scales:
        raise LayoutError(Part.BLOCK_SIZE, f"block_size is {site.block}, but the scale is a scalar, which needs 0")
    if not site.block and len(scales) > 1:
        raise LayoutError(Part.SCALE, f"the scale has the shape {list(scales)}; without block_size its rank is 0 or 1")
    if zeros is not None and (zeros or (1,)) != (scales or (1,)):
        raise LayoutError(Part.ZERO_POINT, f"the zero point has the shape {list(zeros)}, but the scale {list(scales)}")


def _fixed_shape(scope: Scope, value: Value | None) -> Shape | None:
    constant = scope.constants.get(value)
    shape = constant.shape if constant else scope.inference.type_of(value).shape
    sizes = tuple(size for size in shape or () if isinstance(size, int) and size >= 0)
    return sizes if shape is not None and len(sizes) == len(shape) else None


def _shape_of_codes(scope: Scope, site: Site, parameter: Shape) -> Shape:
    """A dynamic axis is given whatever size the parameter asks for."""
    constant = scope.constants.get(site.data)
    shape = constant.shape if constant else scope.inference.type_of(site.data).shape
    if shape is None:
        declared = scope.model.derived(_declarations)
        floats = site.node.input(0) if site.writes else site.node.output
        shape = next((declared[v].shape for v in (site.data, floats) if v in declared and site.axis is not None), None)
    if shape is None and site.axis is None:
        return ()
    if shape is None:
        raise Undecodable("its rank is not known")
    wanted = [prod(parameter)] * len(shape)
    if len(parameter) == len(shape) > 0:
        wanted = list(parameter)
        wanted[(site.axis or 0) % len(shape)] *= max(1, site.block)
    return tuple(size if isinstance(size, int) else fit for size, fit in zip(shape, wanted, strict=True))


def _declarations(model: OnnxModel) -> dict[Value | None, ValueType]:
    return {
        value: found
        for graph in model.graphs
        for info in graph.proto.value_info
        if (value := graph.values.get(text(info.name))) and (found := from_proto(info.type)).shape is not None
    }


def _too_early(scope: Scope, site: Site) -> Finding | None:
    """onnxruntime runs this along axis 1. With an `axis` attribute the node is invalid, which `integrity` reports."""
    node, opset = site.node, scope.model.opsets.get("", _PER_AXIS_OPSET)
    if opset >= _PER_AXIS_OPSET or node.domain or node.attributes or not node.op.endswith("uantizeLinear"):
        return None
    if site.scale is None or prod(_fixed_shape(scope, site.scale) or ()) == 1:
        return None
    message = f"{place(site)}: the scale is a vector, which needs opset {_PER_AXIS_OPSET}, not {opset}"
    return rules.SCALE_INVALID.at(site.scale.name, message, severity=Severity.WARNING)


def _has_float8_zero_point(scope: Scope, site: Site) -> bool:
    dtype = scope.inference.type_of(site.zero_point).dtype
    return dtype is not None and dtype.is_float and dtype.bits == 8 and not site.node.domain


def _float8_zero_point(scope: Scope, site: Site) -> Finding | None:
    tensor = site.zero_point.tensor if site.zero_point and _has_float8_zero_point(scope, site) else None
    if site.writes or tensor is None or not any(chunk.any() for chunk in tensor.byte_chunks()):
        return None
    message = f"{place(site)}: the zero point is not zero, as it must be for {tensor.dtype.name}"
    return rules.ZERO_POINT_INVALID.at(tensor.name, message)
