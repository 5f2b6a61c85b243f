"""Each weight of a source model beside its counterparts in the quantized one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial

from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import Layers
from validator.formats.onnx.match.matching import Matching
from validator.formats.onnx.match.names import tensor_stem
from validator.formats.onnx.match.operands import Operand, Role, operands
from validator.tensors.lazy import inverse


class Counterparts:
    """Get it with `counterparts(source, quantized)`."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel) -> None:
        self.matching = Matching(source, quantized)
        matches = self.matching.matches.values()
        claimed = {constant.stored for match in matches for constant in match.target.constants}
        self.unclaimed = [constant for constant in _uses(self.matching.target) if constant.stored not in claimed]
        """Constants of the quantized model that no matched layer reads."""
        by_layer = [operand for match in matches for operand in operands(match)]
        self.operands = self._completed_by_name(by_layer)
        """One for each use of each weight. Those of unmatched layers come last, and have no `match`."""

    def _completed_by_name(self, by_layer: list[Operand]) -> list[Operand]:
        """Operators that we cannot see into, such as fused ones, mostly keep their tensors' names."""
        untraced = self._untraced(by_layer)
        if not untraced:
            return by_layer
        namesakes = self._namesakes()
        listed = {stored for operand in by_layer for stored in operand.stored}
        by_name = []
        traced = set()
        for source in untraced:
            if namesake := namesakes.get(source.stored.name):
                by_name.append(Operand(source, _laid_out_like(source, namesake), Role.OTHER))
                traced.add(source.stored)
            elif source.stored not in listed:
                by_name.append(Operand(source, None, Role.OTHER))
        return [operand for operand in by_layer if operand.found or operand.source.stored not in traced] + by_name

    def _untraced(self, by_layer: list[Operand]) -> list[Constant]:
        """Return the source's stored weights that are in use and have no counterpart yet."""
        source = self.matching.source
        traced = {stored for operand in by_layer if operand.found for stored in operand.stored}
        in_use = dict.fromkeys(term.stored for constant in _uses(source) for term in constant.terms)
        constants = (source.constants.get(value) for value in in_use if value not in traced)
        return [constant for constant in constants if constant and constant.is_weight]

    def _namesakes(self) -> dict[str, Constant]:
        """Index the quantized model's constants by their name in the source. An unclaimed one goes first."""
        namesakes: dict[str, Constant] = {}
        for constant in (*self.unclaimed, *_uses(self.matching.target)):
            namesakes.setdefault(tensor_stem(constant.stored.name), constant)
        return namesakes


def _laid_out_like(source: Constant, namesake: Constant) -> Constant:
    """Take a tensor as it is stored; and transposed, if its shape shows that it was stored so."""
    if namesake.perm:
        namesake = namesake.transposed(inverse(namesake.perm))
    if len(source.shape) == 2 and namesake.shape == source.shape[::-1] != source.shape:
        return namesake.transposed((1, 0))
    return namesake


def _uses(layers: Layers) -> Iterator[Constant]:
    """Yield each constant that a layer reads, and each weight that a graph gives out."""
    for layer in layers.all:
        yield from layer.constants
    for graph in layers.model.graphs:
        for constant in map(layers.constants.get, graph.outputs):
            if constant and constant.is_weight:
                yield constant


def counterparts(source: OnnxModel, quantized: OnnxModel) -> Counterparts:
    """Pair the weights of two models, once for all the steps that ask."""
    return quantized.derived(_by_source)(source)


def _by_source(quantized: OnnxModel) -> Callable[[OnnxModel], Counterparts]:
    return cache(partial(Counterparts, quantized=quantized))


def by_stored(found: Counterparts) -> dict[Value, list[Operand]]:
    """Index the operands by each stored tensor of the source that goes into them."""
    index: dict[Value, list[Operand]] = {}
    for operand in found.operands:
        for stored in operand.stored:
            index.setdefault(stored, []).append(operand)
    return index
