"""Whether quantization explains a change of the default opset or the IR version."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.file.native import cpp
from validator.formats.onnx.graph.signatures import newest_opsets
from validator.formats.onnx.graph.versions import (
    INITIALIZERS_APART_SINCE,
    PER_AXIS_SINCE,
    TYPE_SINCE,
    ir_version_of,
    stored_types,
)
from validator.formats.onnx.schemes import sites
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules import metadata as rules


class Need(NamedTuple):
    version: int
    reason: str


# Quantized operators came with opset 10, but onnxruntime fuses them from 11. It takes older models there, and to IR 7.
_FIRST_QUANTIZED_OPSET = 11
_IR_OF_FIRST_QUANTIZED_OPSET = 7
# onnxruntime's MatMulNBits quantizer goes to this opset whenever it is asked for Gather too.
_BLOCKWISE_OPSET = 21
_ATTRIBUTE_SINCE = {
    "QuantizeLinear": {"axis": PER_AXIS_SINCE, "saturate": 19, "block_size": 21, "output_dtype": 21, "precision": 23},
    "DequantizeLinear": {"axis": PER_AXIS_SINCE, "block_size": 21, "output_dtype": 23},
}
_HALF_SCALES_SINCE = {"QuantizeLinear": 19, "DequantizeLinear": 19, "QLinearMatMul": 21}


def compare_versions(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    match source.opsets.get(""), model.opsets.get(""):
        case int(before), int(after) if before != after:
            yield _opset_change(source, model, before, after)
    if source.proto.ir_version != model.proto.ir_version:
        yield _ir_version_change(model, source.proto.ir_version, model.proto.ir_version)


def _opset_change(source: OnnxModel, model: OnnxModel, before: int, after: int) -> Finding:
    change = f"the default opset is {after}, but the source's is {before}"
    if after < before:
        return rules.OPSET_CHANGED.at("opset_import", change)
    needs = [*_type_needs(source, model), *_new_operator_needs(source, model, before, after)]
    for node, node_sites in model.derived(sites).items():
        needs += _quantized_operator_needs(node, node_sites, after)
    need = max(needs, default=Need(0, ""))
    if need.version <= before:
        return rules.OPSET_CHANGED.at("opset_import", f"{change}, and no new type or operator needs more")
    if need.version < after:
        message = f"{change}, and {need.version} is enough for {need.reason}"
        return rules.OPSET_CHANGED.at("opset_import", message, severity=Severity.WARNING)
    return rules.OPSET_RAISED.at("opset_import", f"the default opset went from {before} to {after}, for {need.reason}")


def _type_needs(source: OnnxModel, model: OnnxModel) -> Iterator[Need]:
    for dtype in model.derived(stored_types).keys() - source.derived(stored_types).keys():
        if dtype in TYPE_SINCE:
            yield Need(TYPE_SINCE[dtype].opset, f"{dtype.name} tensors")


def _new_operator_needs(source: OnnxModel, model: OnnxModel, before: int, after: int) -> Iterator[Need]:
    last = min(after, newest_opsets()[""])
    first = max(1, min(before, last))
    new_ops = {node.op for node in model.nodes if not node.domain} - {node.op for node in source.nodes}
    for op in new_ops:
        for version in range(first, last + 1):
            if cpp().defs.has_schema(op, version, ""):
                yield Need(version, op)
                break


def _quantized_operator_needs(node: Node, node_sites: list[Site], opset: int) -> Iterator[Need]:
    yield Need(_FIRST_QUANTIZED_OPSET, "quantized operators")
    if node.op == "MatMulNBits" and opset >= _BLOCKWISE_OPSET:
        yield Need(_BLOCKWISE_OPSET, "blockwise weights")
    if node.domain:
        return
    for name, since in _ATTRIBUTE_SINCE.get(node.op, {}).items():
        if name in node.attributes:
            yield Need(since, f"the attribute {name} of {node.op}")
    for site in node_sites:
        yield from _scale_needs(site)


def _scale_needs(site: Site) -> Iterator[Need]:
    if site.scale is None or site.scale.tensor is None:
        return
    op = site.node.op
    scale = site.scale.tensor
    if op in _ATTRIBUTE_SINCE and scale.size > 1:
        yield Need(PER_AXIS_SINCE, "per-axis scales")
    if op in _HALF_SCALES_SINCE and scale.dtype.bits == 16:
        yield Need(_HALF_SCALES_SINCE[op], f"{scale.dtype.name} scales")


def _ir_version_change(model: OnnxModel, before: int, after: int) -> Finding:
    need = max(_ir_version_needs(model))
    if before < after <= need.version:
        message = f"the IR version went from {before} to {after}, for {need.reason}"
        return rules.IR_VERSION_RAISED.at("ir_version", message)
    message = f"the IR version is {after}, but the source's is {before}"
    if after > before:
        message += f", and nothing needs more than {max(need.version, before)}"
    return rules.IR_VERSION_CHANGED.at("ir_version", message)


def _ir_version_needs(model: OnnxModel) -> Iterator[Need]:
    opset = model.opsets.get("", 0)
    yield Need(INITIALIZERS_APART_SINCE, "initializers that are not inputs")
    yield Need(ir_version_of(opset), f"opset {opset}")
    if opset == _FIRST_QUANTIZED_OPSET:
        yield Need(_IR_OF_FIRST_QUANTIZED_OPSET, f"opset {opset}")
    for dtype in model.derived(stored_types):
        if dtype in TYPE_SINCE:
            yield Need(TYPE_SINCE[dtype].ir_version, f"{dtype.name} tensors")
