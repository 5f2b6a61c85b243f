"""Weights that are right, but were probably meant to be quantized."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.file.model import Graph, OnnxModel, Value
from validator.formats.onnx.match.counterparts import Counterparts
from validator.formats.onnx.match.exclusions import exclusions
from validator.formats.onnx.match.layers import HEAVY
from validator.formats.onnx.match.operands import Operand
from validator.report import Finding
from validator.rules import weights as rules
from validator.settings import QuantConfig

NAMED = 4


def left_float(operand: Operand) -> bool:
    found = operand.found
    return found is not None and not found.is_quantized and found.tensor.dtype.bits >= operand.source.tensor.dtype.bits


def check(source: OnnxModel, pairs: Counterparts, config: QuantConfig) -> Iterator[Finding]:
    matrices = [operand for operand in pairs.operands if operand.found and len(operand.source.shape) > 1]
    floats = [operand for operand in matrices if left_float(operand)]
    quantized = [operand for operand in matrices if operand.found and operand.found.is_quantized]
    kept = (o.found.tensor.dtype is o.source.tensor.dtype for o in pairs.operands if o.found)
    if quantized and all(operand.source.is_quantized for operand in quantized) and all(kept):
        message = f"{len(quantized):,} weights are quantized in the source too, and no further one in the model"
        yield rules.SOURCE_ALREADY_QUANTIZED.at(source.path.as_posix(), message)
    if not floats or not quantized:
        return
    covered = exclusions(source, config).values if config.has_rules else set()
    floats = [operand for operand in floats if operand.source.stored not in covered]
    yield from _subgraphs(floats, quantized)
    yield from _stored_twice(floats, quantized)


def _subgraphs(floats: list[Operand], quantized: list[Operand]) -> Iterator[Finding]:
    entered = {operand.match.source.node.graph for operand in quantized if operand.match}
    skipped: dict[Graph, list[Operand]] = {}
    for operand in floats:
        if operand.match and operand.match.source.kind in HEAVY:
            graph = operand.match.source.node.graph
            if graph.owner is not None and graph not in entered:
                skipped.setdefault(graph, []).append(operand)
    for graph, left in skipped.items():
        names = ", ".join(operand.source.stored.name for operand in left[:NAMED]) + ", ..." * (len(left) > NAMED)
        size = sum(operand.source.tensor.nbytes for operand in left)
        yield rules.SUBGRAPH_LEFT_FLOAT.at(graph.label, f"all of its weights stayed float ({size:,} bytes): {names}")


def _stored_twice(floats: list[Operand], quantized: list[Operand]) -> Iterator[Finding]:
    codes: dict[Value, Value] = {
        o.source.stored: o.found.stored for o in quantized if o.found and not o.found.unrounded
    }
    for operand in floats:
        if operand.found and operand.source.size == operand.source.tensor.size and operand.source.stored in codes:
            stored, twin = codes.pop(operand.source.stored), operand.found.tensor
            message = f"it is stored as {twin.header} ({twin.nbytes:,} bytes), and again, quantized, as {stored.name}"
            yield rules.WEIGHT_STORED_TWICE.at(operand.source.stored.name, message)
