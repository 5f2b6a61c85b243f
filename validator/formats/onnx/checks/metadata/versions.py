"""Whether quantization explains a change of the default opset or the IR version."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.file.native import cpp
from validator.formats.onnx.graph.versions import TYPE_SINCE, ir_version_of, stored_types
from validator.formats.onnx.schemes import sites
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules import metadata as rules

Need = tuple[int, str]
"""A version, and what needs it."""

# Quantized operators came with opset 10, but onnxruntime fuses them from 11 and takes older models there.
_FIRST_QUANTIZED_OPSET = 11
_ATTRIBUTE_SINCE = {
    "QuantizeLinear": {"axis": 13, "saturate": 19, "block_size": 21, "output_dtype": 21, "precision": 23},
    "DequantizeLinear": {"axis": 13, "block_size": 21, "output_dtype": 23},
}


def compare_versions(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    before, after = source.opsets.get(""), model.opsets.get("")
    if before is not None and after is not None and before != after:
        yield _opset(source, model, before, after)
    if source.proto.ir_version != model.proto.ir_version:
        yield _ir_version(model, source.proto.ir_version, model.proto.ir_version)


def _opset(source: OnnxModel, model: OnnxModel, before: int, after: int) -> Finding:
    change = f"the default opset is {after}, but the source's is {before}"
    if after < before:
        return rules.OPSET_CHANGED.at("opset_import", change)
    needed, reason = max(_opset_needs(source, model, before, after), default=(0, ""))
    if needed <= before:
        return rules.OPSET_CHANGED.at("opset_import", f"{change}, and no new type or operator needs more")
    if needed < after:
        message = f"{change}, and {needed} is enough for {reason}"
        return rules.OPSET_CHANGED.at("opset_import", message, severity=Severity.WARNING)
    return rules.OPSET_RAISED.at("opset_import", f"the default opset went from {before} to {after}, for {reason}")


def _opset_needs(source: OnnxModel, model: OnnxModel, before: int, after: int) -> Iterator[Need]:
    for dtype in model.derived(stored_types).keys() - source.derived(stored_types).keys():
        if dtype in TYPE_SINCE:
            yield TYPE_SINCE[dtype].opset, f"{dtype.name} tensors"
    for node, listed in model.derived(sites).items():
        yield from _operator_needs(node, listed, after)
    defs = cpp().defs
    newest = min(after, defs.schema_version_map()[""][1])
    for op in {node.op for node in model.nodes if not node.domain} - {node.op for node in source.nodes}:
        versions = range(max(1, min(before, newest)), newest + 1)
        yield next((version for version in versions if defs.has_schema(op, version, "")), 0), op


def _operator_needs(node: Node, listed: list[Site], after: int) -> Iterator[Need]:
    yield _FIRST_QUANTIZED_OPSET, "quantized operators"
    if node.op == "MatMulNBits" and after >= 21:  # its quantizer goes to 21 whenever it is asked for Gather too
        yield 21, "blockwise weights"
    if node.domain:
        return
    for name, since in _ATTRIBUTE_SINCE.get(node.op, {}).items():
        if name in node.attributes:
            yield since, f"the attribute {name} of {node.op}"
    for scale in (site.scale.tensor for site in listed if site.scale and site.scale.tensor):
        if node.op in _ATTRIBUTE_SINCE and scale.size > 1:
            yield 13, "per-axis scales"
        if scale.dtype.bits == 16 and node.op in (*_ATTRIBUTE_SINCE, "QLinearMatMul"):
            yield 19 if node.op in _ATTRIBUTE_SINCE else 21, f"{scale.dtype.name} scales"


def _ir_version(model: OnnxModel, before: int, after: int) -> Finding:
    opset = model.opsets.get("", 0)
    needs = [(4, "initializers that are not inputs"), (ir_version_of(opset), f"opset {opset}")]
    needs += [(TYPE_SINCE[d].ir_version, f"{d.name} tensors") for d in model.derived(stored_types) if d in TYPE_SINCE]
    if opset == _FIRST_QUANTIZED_OPSET:
        needs.append((7, f"opset {opset}"))  # what onnxruntime's quantizer writes as it takes a model there
    needed, reason = max(needs)
    if before < after <= needed:
        return rules.IR_VERSION_RAISED.at("ir_version", f"the IR version went from {before} to {after}, for {reason}")
    why = f", and nothing needs more than {max(needed, before)}" if after > before else ""
    return rules.IR_VERSION_CHANGED.at("ir_version", f"the IR version is {after}, but the source's is {before}{why}")
