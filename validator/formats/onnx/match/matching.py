"""Which layer of the quantized model is which layer of its source. Values play no part in this."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.arithmetic import FoldedConstants
from validator.formats.onnx.match.layers import LINEAR, SCALE_SHIFT, Layer, Layers
from validator.formats.onnx.match.skeleton import Ends, Skeleton

_NODE_SUFFIX = re.compile(
    r"(_MatMul)?(_quant|_quantized|_matmul_Q\d|_Q\d|_Bnb4|_compressed_matmul)$|(_MatMul|/MatMulAddFusion/?)$"
)
_TENSOR_SUFFIX = re.compile(r"(_Transposed)?(_quantized|_DQ_Q\d|_Q\d(G\d+)?|_Bnb4|_compressed|_fp16)$")
_TENSOR_PREFIX = re.compile(r"^q_output_(.*)_\d+$")
_VALUE_SUFFIX = re.compile(r"(_QuantizeLinear_Input|_output_quantized|_quantized)$")
_AFFINE = ("Mul", "Div", "Add", "Sub", SCALE_SHIFT)

Key = Callable[[Layer], Hashable]


def tensor_stem(name: str) -> str:
    """A tensor's name less what quantizers add to it."""
    return _TENSOR_SUFFIX.sub("", _TENSOR_PREFIX.sub(r"\1", name))


def node_stem(name: str) -> str:
    return _NODE_SUFFIX.sub("", name)


@dataclass(slots=True, eq=False)
class Match:
    source: Layer
    target: Layer
    certain: bool
    """If not, the two were paired by their order or a weight's name, and a difference proves little."""
    folded: list[Layer] = field(default_factory=list)
    """Elementwise layers that follow the source layer and are gone from the quantized model."""
    smoothing: Layer | None = None
    """A Mul or Div that was put in front of the quantized layer, with a factor for each input channel."""


def _form(layer: Layer) -> Hashable:
    if layer.kind == SCALE_SHIFT:
        return layer.kind, next(iter(layer.operands.values())).size
    return layer.kind, *[(slot, operand.size) for slot, operand in layer.operands.items()]


def _output_name(layer: Layer) -> Hashable:
    name = layer.output.name if layer.output else ""
    return name and (_VALUE_SUFFIX.sub("", name), _form(layer))


def _node_name(layer: Layer) -> Hashable:
    return layer.node.name and (node_stem(layer.node.name), layer.part, _form(layer))


def _weight_name(layer: Layer) -> Hashable:
    return tensor_stem(layer.constants[0].stored.name), layer.part, _form(layer)


def _skeleton(model: OnnxModel) -> Skeleton:
    return Skeleton(model.derived(Layers))


def _folded_skeleton(model: OnnxModel) -> Skeleton:
    """The model as an optimizer leaves it that folds arithmetic on constants."""
    return Skeleton(Layers(model, FoldedConstants(model)))


class Matching:
    """Pairs layers by their place in the skeleton, and where that leaves a choice, by names."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel) -> None:
        folded = source.derived(Layers).computes_constants and not quantized.derived(Layers).computes_constants
        self.skeletons = source.derived(_folded_skeleton if folded else _skeleton), quantized.derived(_skeleton)
        self.source, self.target = (skeleton.layers for skeleton in self.skeletons)
        self.matches: dict[Layer, Match] = {}
        """By source layer."""
        self.taken: set[Layer] = set()
        """The layers of either model that are matched, or accounted for by a match."""
        self._vertices = {**self.skeletons[0].of_layer, **self.skeletons[1].of_layer}
        ours, theirs = (Counter([(v.before, v.after) for v in skeleton.vertices]) for skeleton in self.skeletons)
        self.same_skeleton = dict(ours) == dict(theirs)
        heavy = [list(skeleton.of_layer) for skeleton in self.skeletons]
        light = [[x for x in side.all if x not in self._vertices] for side in (self.source, self.target)]
        self._match_heavy(heavy[0], heavy[1])
        self._match_light(light[0], light[1])
        for match in list(self.matches.values()):
            if match.source.weight or match.target.weight:
                self._follow(match)

    def _match_heavy(self, ours: list[Layer], theirs: list[Layer]) -> None:
        vertices = self._vertices

        def place(layer: Layer) -> Hashable:
            return vertices[layer].before, vertices[layer].after

        if self.same_skeleton:
            self._resolve(ours, theirs, place)
            return
        halves: list[Key] = [lambda layer: vertices[layer].before, lambda layer: vertices[layer].after]
        for key in (_output_name, _node_name, place, *halves):
            self._unique(ours, theirs, key, certain=True)
        self._unique(ours, theirs, _weight_name, certain=False)
        for key in (place, *halves, _form):
            self._resolve(ours, theirs, key, certain=False)

    def _match_light(self, ours: list[Layer], theirs: list[Layer]) -> None:
        twins = {self._vertices[match.target]: self._vertices[match.source] for match in self.matches.values()}
        places: dict[Layer, Hashable] = {}

        def ends(reach: Ends) -> Hashable:
            if self.same_skeleton:
                return frozenset([(twins.get(v, v) if v.layer else (v.before, v.after), at) for v, at in reach])
            return frozenset([twins.get(v, v) if v.layer else v.own for v, _ in reach])

        for skeleton, layers in zip(self.skeletons, (ours, theirs), strict=True):
            for layer in layers:
                places[layer] = (_form(layer), *map(ends, skeleton.places[layer]))
        self._resolve(ours, theirs, places.__getitem__)
        for key in (_output_name, _node_name):
            self._unique(ours, theirs, key, certain=True)
        self._unique(ours, theirs, _weight_name, certain=False)

    def _groups(
        self, ours: Iterable[Layer], theirs: Iterable[Layer], key: Key
    ) -> list[tuple[list[Layer], list[Layer]]]:
        groups: dict[Hashable, tuple[list[Layer], list[Layer]]] = {}
        for side, layers in enumerate((ours, theirs)):
            for layer in layers:
                if layer not in self.taken and (name := key(layer)):
                    groups.setdefault(name, ([], []))[side].append(layer)
        return [group for group in groups.values() if all(group)]

    def _unique(self, ours: Sequence[Layer], theirs: Sequence[Layer], key: Key, certain: bool) -> None:
        for left, right in self._groups(ours, theirs, key):
            if len(left) == len(right) == 1:
                self._pair(left[0], right[0], certain)

    def _resolve(self, ours: Sequence[Layer], theirs: Sequence[Layer], key: Key, certain: bool = True) -> None:
        """Pair the layers that share a key; among several, go by names, by what reads them, and last by order."""
        for left, right in self._groups(ours, theirs, key):
            if len(left) == len(right) == 1:
                self._pair(left[0], right[0], certain)
                continue
            readers = {layer: self._readers(self.source, layer) for layer in left}
            readers |= {layer: self._readers(self.target, layer) for layer in right}
            even = len(left) == len(right)
            for hint in (_output_name, _node_name):
                self._unique(left, right, hint, certain=True)
            if even:
                self._unique(left, right, readers.__getitem__, certain)
            self._unique(left, right, _weight_name, certain=False)
            left, right = ([layer for layer in side if layer not in self.taken] for side in (left, right))
            # What a quantizer inserts comes last, just before the layer that it serves.
            inserted = len(left) < len(right) and right[0] not in self._vertices
            for layer, twin in zip(left, right, strict=False) if even or inserted else ():
                self._pair(layer, twin, certain and len(right) == 1)

    @staticmethod
    def _readers(layers: Layers, layer: Layer) -> Hashable:
        """The operators that read a layer's result: a Sigmoid tells a gate from the projection beside it."""
        found, pending = set(), [layer.output]
        for value in pending:
            for node in value.consumers if value and len(pending) < 16 else ():
                if node in layers.plumbing:
                    pending.append(node.output)
                else:
                    found.add(layers.acts_as(node)[0])
        return frozenset(found - {"Shape", "Size"})

    def _pair(self, layer: Layer, twin: Layer, certain: bool) -> None:
        self.matches[layer] = Match(layer, twin, certain)
        self.taken.add(layer)
        self.taken.add(twin)

    def _follow(self, match: Match) -> None:
        """Find what was folded into a layer, and what was put in front of it."""
        ours, theirs = match.source, match.target
        follow = partial(self._next_affine, ours if ours.weight else theirs)
        step, twin = follow(self.source, ours), follow(self.target, theirs)
        while step and step not in self.taken:
            if twin and twin not in self.taken and _form(twin) == _form(step):
                self._pair(step, twin, match.certain)
                break
            match.folded.append(step)
            self.taken.add(step)
            step = follow(self.source, step)
        value = self.target.origin(theirs.data)
        if value and value.producer and value.producer.op in ("Reshape", "Flatten") and theirs.kind == LINEAR:
            value = self.target.origin(value.producer.input(0))  # a MatMul that became a Gemm
        before = self.target.at(value.producer) if value else None
        if before and before.kind in ("Mul", "Div") and before.data and list(before.operands) == [1]:
            factor = before.operands[1]
            whole = theirs.weight and factor.size == prod(theirs.channel_shapes()[1])
            if before not in self.taken and whole and theirs.spans_channels(factor, inputs=True):
                match.smoothing = before  # never taken: query, key and value share one

    def undoing(self, match: Match) -> Layer | None:
        """A Mul or Div that was put behind the quantized layer, and is not the next layer's smoothing."""
        step = self._next_affine(match.target, self.target, match.target)
        if step is None or step in self.taken or step.kind not in ("Mul", "Div"):
            return None
        return None if any(other.smoothing is step for other in self.matches.values()) else step

    @staticmethod
    def _next_affine(owner: Layer, layers: Layers, layer: Layer) -> Layer | None:
        found = layers.reader(layer.output)
        step = layers.at(found[0]) if found else None
        if step is None or step.kind not in _AFFINE or step.weight or step.data is None or not owner.weight:
            return None
        if step.kind == SCALE_SHIFT:
            sizes = {operand.size for operand in step.operands.values()}
            return step if list(step.operands) == [1, 2, 3, 4] and sizes == {owner.channels} else None
        return step if list(step.operands) == [1] and owner.spans_channels(step.operands[1]) else None
