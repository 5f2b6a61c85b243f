"""Each weight of a source model beside its counterparts in the quantized one."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import Layers
from validator.formats.onnx.match.matching import Matching, tensor_stem
from validator.formats.onnx.match.operands import Operand, Role, operands
from validator.tensors.lazy import inverse


class Counterparts:
    """Get it with `counterparts(source, quantized)`."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel) -> None:
        self.matching = Matching(source, quantized)
        self.operands = [operand for match in self.matching.matches.values() for operand in operands(match)]
        """One for each use of each weight. Those of unmatched layers come last, and have no `match`."""
        claimed = {c.stored for match in self.matching.matches.values() for c in match.target.constants}
        self.unclaimed = [c for c in _uses(self.matching.target) if c.stored not in claimed]
        """Constants of the quantized model that no matched layer reads."""
        named = list(self._by_name())
        if traced := {operand.source.stored for operand in named if operand.found}:
            self.operands = [o for o in self.operands if o.found or o.source.stored not in traced]
        self.operands += named

    def _by_name(self) -> Iterator[Operand]:
        """Operators that we cannot see into, such as fused ones, mostly keep their tensors' names."""
        found = {stored for operand in self.operands if operand.found for stored in operand.stored}
        listed = {stored for operand in self.operands for stored in operand.stored}
        stored = (part.stored for constant in _uses(self.matching.source) for part in constant.parts or (constant,))
        left = dict.fromkeys(value for value in stored if value not in found)
        if not left:
            return
        names = {tensor_stem(c.stored.name): c for c in reversed([*self.unclaimed, *_uses(self.matching.target)])}
        for value in left:
            ours, theirs = self.matching.source.constants.get(value), names.get(value.name)
            if ours is None or not ours.is_weight:
                continue
            if theirs and theirs.perm:
                theirs = theirs.transposed(inverse(theirs.perm))
            if theirs and len(ours.shape) == 2 and theirs.shape == ours.shape[::-1] != ours.shape:
                theirs = theirs.transposed((1, 0))
            if theirs or value not in listed:
                yield Operand(ours, theirs, Role.OTHER)


def _uses(layers: Layers) -> Iterator[Constant]:
    for layer in layers.all:
        yield from layer.constants
    for graph in layers.model.graphs:
        for value in graph.outputs:
            if (constant := layers.constants.get(value)) and constant.is_weight:
                yield constant


def counterparts(source: OnnxModel, quantized: OnnxModel) -> Counterparts:
    """Worked out once for all the steps that ask."""
    known = quantized.derived(_by_source)
    if source not in known:
        known[source] = Counterparts(source, quantized)
    return known[source]


def _by_source(model: OnnxModel) -> dict[OnnxModel, Counterparts]:
    return {}


def by_stored(found: Counterparts) -> dict[Value, list[Operand]]:
    index: dict[Value, list[Operand]] = {}
    for operand in found.operands:
        for stored in operand.stored:
            index.setdefault(stored, []).append(operand)
    return index
