"""Which layer of the quantized model is which layer of its source. Values play no part in this.

Here `target` is the quantized side. A vertex layer holds weights and is part of the skeleton; the others, such as
norms and elementwise arithmetic, are placed by the vertices around them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import LINEAR, SCALE_SHIFT, Layer, Layers
from validator.formats.onnx.match.names import node_stem, tensor_stem, value_stem
from validator.formats.onnx.match.skeleton import Ends, Skeleton, Vertex
from validator.formats.onnx.match.views import comparable_skeletons

Key = Callable[[Layer], Hashable]
"""Gives what two layers must share to be paired, or None for a layer that it says nothing about."""

BATCH_NORM_SLOTS = [1, 2, 3, 4]
"""Scale, bias, mean and variance."""

# Values that are followed through plumbing to find what reads a layer's result.
_MAX_BRANCHES = 16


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

    @property
    def result(self) -> Value | None:
        """The source's value that the quantized layer's output stands for."""
        return [self.source, *self.folded][-1].output


def _form(layer: Layer) -> Hashable:
    """Return what quantization leaves unchanged in a layer: its kind and the sizes of its constants."""
    if layer.kind == SCALE_SHIFT:
        return layer.kind, next(iter(layer.operands.values())).size
    return layer.kind, *[(slot, operand.size) for slot, operand in layer.operands.items()]


def _output_name(layer: Layer) -> Hashable:
    if layer.output is None:
        return None
    return value_stem(layer.output.name), _form(layer)


def _node_name(layer: Layer) -> Hashable:
    if not layer.node.name:
        return None
    return node_stem(layer.node.name), layer.part, _form(layer)


def _weight_name(layer: Layer) -> Hashable:
    return tensor_stem(layer.constants[0].stored.name), layer.part, _form(layer)


def _places(skeleton: Skeleton) -> dict[Hashable, int]:
    return dict(Counter([vertex.place for vertex in skeleton.vertices]))


class Matching:
    """Pairs layers by their place in the skeleton, and where that leaves a choice, by names."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel) -> None:
        source_skeleton, target_skeleton = comparable_skeletons(source, quantized)
        self.source = source_skeleton.layers
        self.target = target_skeleton.layers
        self.matches: dict[Layer, Match] = {}
        """By source layer."""
        self.taken: set[Layer] = set()
        """The layers of either model that are matched, or accounted for by a match."""
        self.same_skeleton = _places(source_skeleton) == _places(target_skeleton)
        self._vertices = source_skeleton.of_layer | target_skeleton.of_layer
        self._match_vertices(list(source_skeleton.of_layer), list(target_skeleton.of_layer))
        self._match_others(source_skeleton, target_skeleton)
        del self._vertices  # a matching lives as long as its model, and needs no skeleton from here on
        weighted = [match for match in self.matches.values() if match.source.weight or match.target.weight]
        for match in weighted:
            self._find_folded(match)
            match.smoothing = self._smoothing(match.target)
        self._find_folded_across_concats()

    def undoing(self, match: Match) -> Layer | None:
        """Return a Mul or Div that was put behind the quantized layer, and is not the next layer's smoothing."""
        step = _next_affine(self.target, match.target, owner=match.target)
        if step is None or step.kind not in traits.SCALINGS:
            return None
        if step in self.taken or step in self._smoothings:
            return None
        return step

    @cached_property
    def _smoothings(self) -> set[Layer | None]:
        return {match.smoothing for match in self.matches.values()}

    def _match_vertices(self, sources: list[Layer], targets: list[Layer]) -> None:
        def place(layer: Layer) -> Hashable:
            return self._vertices[layer].place

        def what_precedes(layer: Layer) -> Hashable:
            return self._vertices[layer].before

        def what_follows(layer: Layer) -> Hashable:
            return self._vertices[layer].after

        if self.same_skeleton:
            self._pair_groups(sources, targets, place, certain=True)
            return
        for key in (_output_name, _node_name, place, what_precedes, what_follows):
            self._pair_unique(sources, targets, key, certain=True)
        self._pair_unique(sources, targets, _weight_name, certain=False)
        for key in (place, what_precedes, what_follows, _form):
            self._pair_groups(sources, targets, key, certain=False)

    def _match_others(self, source: Skeleton, target: Skeleton) -> None:
        in_source = {self._vertices[match.target]: self._vertices[match.source] for match in self.matches.values()}
        neighbours = source.neighbours | target.neighbours

        def identify(vertex: Vertex, slot: int) -> Hashable:
            """Name a vertex of either model in terms that both share."""
            if not self.same_skeleton:
                return in_source.get(vertex, vertex) if vertex.layer else vertex.own
            return in_source.get(vertex, vertex) if vertex.layer else vertex.place, slot

        def identify_all(ends: Ends) -> int:
            return hash(frozenset([identify(vertex, slot) for vertex, slot in ends]))

        def place(layer: Layer) -> Hashable:
            around = neighbours[layer]
            return _form(layer), identify_all(around.before), identify_all(around.after)

        sources = list(source.neighbours)
        targets = list(target.neighbours)
        self._pair_groups(sources, targets, place, certain=True)
        for key in (_output_name, _node_name):
            self._pair_unique(sources, targets, key, certain=True)
        self._pair_unique(sources, targets, _weight_name, certain=False)

    def _groups(
        self, sources: Iterable[Layer], targets: Iterable[Layer], key: Key
    ) -> Iterator[tuple[list[Layer], list[Layer]]]:
        """Yield the unmatched layers of the two sides that share each key."""
        by_source_key = self._by_key(sources, key)
        by_target_key = self._by_key(targets, key)
        for shared, layers in by_source_key.items():
            if shared is not None and shared in by_target_key:
                yield layers, by_target_key[shared]

    def _by_key(self, layers: Iterable[Layer], key: Key) -> dict[Hashable, list[Layer]]:
        groups: dict[Hashable, list[Layer]] = {}
        for layer in layers:
            if layer not in self.taken:
                groups.setdefault(key(layer), []).append(layer)
        return groups

    def _pair_unique(self, sources: Sequence[Layer], targets: Sequence[Layer], key: Key, *, certain: bool) -> None:
        """Pair the layers that alone on their side have a key."""
        for source_group, target_group in self._groups(sources, targets, key):
            if len(source_group) == len(target_group) == 1:
                self._pair(source_group[0], target_group[0], certain=certain)

    def _pair_groups(self, sources: Sequence[Layer], targets: Sequence[Layer], key: Key, *, certain: bool) -> None:
        """Pair the layers that share a key, also where several do."""
        for source_group, target_group in self._groups(sources, targets, key):
            if len(source_group) == len(target_group) == 1:
                self._pair(source_group[0], target_group[0], certain=certain)
            else:
                self._pair_alike(source_group, target_group, certain=certain)

    def _pair_alike(self, sources: list[Layer], targets: list[Layer], *, certain: bool) -> None:
        """Among layers in one place, go by names, then by what reads them, and last by order."""
        as_many = len(sources) == len(targets)
        for name in (_output_name, _node_name):
            self._pair_unique(sources, targets, name, certain=True)
        if as_many:
            readers = {layer: _reading_ops(self.source, layer) for layer in self._unmatched(sources)}
            readers |= {layer: _reading_ops(self.target, layer) for layer in self._unmatched(targets)}
            self._pair_unique(sources, targets, readers.get, certain=certain)
        self._pair_unique(sources, targets, _weight_name, certain=False)
        sources = self._unmatched(sources)
        targets = self._unmatched(targets)
        # What a quantizer inserts comes last, just before the layer that it serves.
        some_inserted = len(sources) < len(targets) and targets[0] not in self._vertices
        if as_many or some_inserted:
            for source, target in zip(sources, targets, strict=False):
                self._pair(source, target, certain=certain and len(targets) == 1)

    def _unmatched(self, layers: Iterable[Layer]) -> list[Layer]:
        return [layer for layer in layers if layer not in self.taken]

    def _pair(self, source: Layer, target: Layer, *, certain: bool) -> None:
        self.matches[source] = Match(source, target, certain)
        self.taken.add(source)
        self.taken.add(target)

    def _find_folded(self, match: Match) -> None:
        """Take in the elementwise layers behind the source layer, up to the first that the quantized model has too."""
        owner = match.source if match.source.weight else match.target
        step = _next_affine(self.source, match.source, owner)
        if step is None:
            return
        kept = _next_affine(self.target, match.target, owner)
        while step is not None and step not in self.taken:
            if _is_one_factor(step) and _is_scaled_by_attention(self.target, match.target):
                self.taken.add(step)  # the `graph` step compares the factor
                return
            if kept and kept not in self.taken and _form(kept) == _form(step):
                self._pair(step, kept, certain=match.certain)
                return
            match.folded.append(step)
            self.taken.add(step)
            step = _next_affine(self.source, step, owner)

    def _find_folded_across_concats(self) -> None:
        """Share each BatchNormalization that is gone among the layers whose channels a Concat joins for it."""
        norms = [layer for layer in self._unmatched(self.source.all) if _is_batch_norm(layer)]
        if not norms:
            return
        by_result = {match.result: match for match in self.matches.values() if match.source.weight}
        for norm in norms:
            branches = self._concat_branches(norm, by_result)
            if not branches or {part.shape for part in norm.operands.values()} != {(_channel_count(branches),)}:
                continue
            start = 0
            for match in branches:
                channels = ((start, start + match.source.channels),)
                operands = {slot: part.window(channels) for slot, part in norm.operands.items()}
                match.folded.append(replace(norm, operands=operands, output=match.result))
                start += match.source.channels
            self.taken.add(norm)

    def _concat_branches(self, norm: Layer, by_result: dict[Value | None, Match]) -> list[Match]:
        """Return the layers that a Concat joins along their channels, if they feed nothing but this norm."""
        concat = _producer(self.source.origin(norm.data))
        if concat is None or concat.op != "Concat" or self.source.next_layer(concat.output) is not norm:
            return []
        branches = []
        for value in concat.inputs:
            match = by_result.get(self.source.origin(value))
            if match is None or not self._is_joined_by_channel(match, concat):
                return []
            branches.append(match)
        return branches

    def _is_joined_by_channel(self, match: Match, concat: Node) -> bool:
        reader = self.source.reader(match.result)
        return reader is not None and concat.integer("axis", 0) in (1, match.source.channel_axis)

    def _smoothing(self, layer: Layer) -> Layer | None:
        """Find a Mul or Div in front of a quantized layer that the source lacks. Query, key and value share one."""
        producer = _producer(self.target.origin(layer.data))
        if producer and producer.op in ("Reshape", "Flatten") and layer.kind == LINEAR:  # a MatMul that became a Gemm
            producer = _producer(self.target.origin(producer.input(0)))
        before = self.target.at(producer)
        if before is None or before in self.taken or before.kind not in traits.SCALINGS:
            return None
        factor = _second_operand(before)
        if factor and _scales_each_input(layer, factor):
            return before
        return None


def _producer(value: Value | None) -> Node | None:
    if value is None:
        return None
    return value.producer


def _is_one_factor(step: Layer) -> bool:
    return step.kind in traits.SCALINGS and step.operands[1].size == 1


def _is_scaled_by_attention(layers: Layers, projection: Layer) -> bool:
    """A fused attention scales its scores itself. It takes over a factor on the query, as Whisper has one."""
    node = projection.node
    if projection.output is not None:
        node, _ = layers.reader(projection.output) or (node, None)
    op, _ = layers.acts_as(node)
    return op in traits.ATTENTIONS and node.number("scale", 0) != 1


def _channel_count(branches: list[Match]) -> int:
    return sum(match.source.channels for match in branches)


def _scales_each_input(layer: Layer, factor: Constant) -> bool:
    return layer.spans_channels(factor, inputs=True) and factor.size == prod(layer.channel_shapes().inputs)


def _reading_ops(layers: Layers, layer: Layer) -> Hashable:
    """Return the operators that read a layer's result: a Sigmoid tells a gate from the projection beside it."""
    ops = set()
    pending = [layer.output]
    for value in filter(None, pending):
        if len(pending) >= _MAX_BRANCHES:
            break
        for node in value.consumers:
            if node in layers.plumbing:
                pending.append(node.output)
            else:
                op, _ = layers.acts_as(node)
                ops.add(op)
    return frozenset(ops - traits.SHAPE_ONLY)


def _is_batch_norm(layer: Layer) -> bool:
    return layer.kind == SCALE_SHIFT and list(layer.operands) == BATCH_NORM_SLOTS


def _second_operand(layer: Layer) -> Constant | None:
    """Return the constant of elementwise arithmetic whose first input is not one."""
    if layer.data is None or list(layer.operands) != [1]:
        return None
    return layer.operands[1]


def _next_affine(layers: Layers, layer: Layer, owner: Layer) -> Layer | None:
    """Return the next layer if it only scales or shifts each of the owner's channels, and so can be folded into it."""
    step = layers.next_layer(layer.output)
    if step is None or owner.weight is None:
        return None
    if _is_batch_norm(step):
        fits = {operand.size for operand in step.operands.values()} == {owner.channels}
    elif step.kind in traits.SUMS | traits.SCALINGS:
        operand = _second_operand(step)
        fits = operand is not None and owner.spans_channels(operand)
    else:
        fits = False
    return step if fits else None
