"""Weights that are right, but were probably meant to be quantized."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from validator.formats.onnx.file.model import Graph, OnnxModel, Value
from validator.formats.onnx.match.counterparts import Counterparts
from validator.formats.onnx.match.exclusions import exclusions
from validator.formats.onnx.match.layers import HEAVY
from validator.formats.onnx.match.operands import Operand, Role
from validator.report import Finding
from validator.report.words import first_few
from validator.rules import weights as rules
from validator.settings import QuantConfig


def left_float(operand: Operand) -> bool:
    """Whether the counterpart is neither quantized nor narrower than its source."""
    found = operand.found
    if found is None or found.is_quantized:
        return False
    return found.tensor.dtype.bits >= operand.source.tensor.dtype.bits


def check(source: OnnxModel, pairs: Counterparts, config: QuantConfig) -> Iterator[Finding]:
    matrices = [
        operand for operand in pairs.operands if len(operand.source.shape) > 1 and operand.role is not Role.BIAS
    ]
    quantized = [operand for operand in matrices if operand.found and operand.found.is_quantized]
    if not quantized:
        return
    if all(operand.source.is_quantized for operand in quantized) and _no_type_changed(pairs.operands):
        message = f"{len(quantized):,} weights are quantized in the source too, and no further one in the model"
        yield rules.SOURCE_ALREADY_QUANTIZED.at(source.path.as_posix(), message)
    floats = [operand for operand in matrices if left_float(operand)]
    if floats and config.has_rules:
        excluded = exclusions(source, config).values
        floats = [operand for operand in floats if operand.source.stored not in excluded]
    if floats:
        yield from _subgraphs_left_float(floats, quantized)
        yield from _stored_twice(floats, quantized)


def _no_type_changed(operands: Sequence[Operand]) -> bool:
    return all(operand.found.tensor.dtype is operand.source.tensor.dtype for operand in operands if operand.found)


def _subgraphs_left_float(floats: Sequence[Operand], quantized: Sequence[Operand]) -> Iterator[Finding]:
    entered = {operand.match.source.node.graph for operand in quantized if operand.match}
    skipped: dict[Graph, list[Operand]] = {}
    for operand in floats:
        if operand.match is None or operand.match.source.kind not in HEAVY:
            continue
        graph = operand.match.source.node.graph
        if graph.owner is not None and graph not in entered:
            skipped.setdefault(graph, []).append(operand)
    for graph, operands in skipped.items():
        names = [operand.source.stored.name for operand in operands]
        size = sum(operand.source.tensor.nbytes for operand in operands)
        message = f"all of its weights stayed float ({size:,} bytes): {first_few(names, 4)}"
        yield rules.SUBGRAPH_LEFT_FLOAT.at(graph.label, message, related=names)


def _stored_twice(floats: Sequence[Operand], quantized: Sequence[Operand]) -> Iterator[Finding]:
    codes: dict[Value, Value] = {}
    for operand in quantized:
        if operand.found and not operand.found.unrounded:
            codes[operand.source.stored] = operand.found.stored
    for operand in floats:
        source = operand.source
        if operand.found and source.stored in codes and source.size == source.tensor.size:
            copy = operand.found.tensor
            stored = codes.pop(source.stored)
            message = f"it is stored as {copy.header} ({copy.nbytes:,} bytes), and again, quantized, as {stored.name}"
            yield rules.WEIGHT_STORED_TWICE.at(source.stored.name, message)
