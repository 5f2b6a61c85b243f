"""Turns each match into a pair for the judge."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from validator.bridges.onnx.candidates import Candidate
from validator.bridges.onnx.matching import Basis, Match, Matching
from validator.bridges.onnx.slots import Role, Slot
from validator.formats.onnx.checks.weights.in_graph import InGraph
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.match import operands
from validator.formats.onnx.match.layers import Layer
from validator.formats.onnx.match.matching import Match as LayerMatch
from validator.formats.onnx.match.names import node_stem
from validator.formats.onnx.schemes.producer import Producer, producer_of
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import Array, InMemory, Lazy, Mapped, Shape
from validator.weights.correspond import Line, Use
from validator.weights.excuse import SMOOTHED
from validator.weights.pair import (
    Certainty,
    Channels,
    Hypothesis,
    Label,
    Rounding,
    WeightPair,
    channels_of,
    uncertainty_of,
)

HINT = "Export the model again from this checkpoint, and quantize that export."


class SlotCounterpart(InGraph):
    """The export's own graph shows which layers can exchange a factor."""

    __slots__ = ("_match", "_matching", "_slot", "_weights")

    def __init__(self, match: Match, matching: Matching, weights: dict[Layer, SlotCounterpart]) -> None:
        pair = _weight_pair(match, matching)
        super().__init__(pair.name, pair.size, pair)
        self._slot = match.slot
        self._match = LayerMatch(match.slot.layer, match.slot.layer, certain=True)
        if scaling := _input_scaling(match.slot, matching):
            self._match.smoothing = scaling.layer
        self._matching = matching
        self._weights = weights

    @staticmethod
    def of_all(matches: Sequence[Match], matching: Matching) -> list[SlotCounterpart]:
        weights: dict[Layer, SlotCounterpart] = {}
        pairs = [SlotCounterpart(match, matching, weights) for match in matches]
        weights.update((each._slot.layer, each) for each in pairs if each.is_weight)
        return pairs

    @property
    def role(self) -> operands.Role:
        if self._slot.role in (Role.MATRIX, Role.KERNEL):
            return operands.Role.WEIGHT
        is_layer_bias = self._slot.role is Role.BIAS and self._slot.layer.weight is not None
        return operands.Role.BIAS if is_layer_bias else operands.Role.OTHER

    @property
    def match(self) -> LayerMatch:
        return self._match

    @property
    def found(self) -> Constant:
        return self._slot.constant

    @property
    def read(self) -> Constant:
        return self._slot.constant

    def use(self) -> Use:
        return self.use_in(self._matching.layers, self._weights.get(self._slot.layer))

    def identity(self) -> Hashable:
        """Both branches of a merged decoder read the same constant in the same way."""
        return self if self.explanation == SMOOTHED or self.pair.fitted else self._key

    @property
    def _key(self) -> Hashable:
        constant = self.found
        return self.name, constant.stored, constant.shape, constant.perm, constant.site and constant.site.scale

    def lines(self) -> Sequence[Line]:
        return [replace(line, key=self._key) for line in super().lines()]


def _weight_pair(match: Match, matching: Matching) -> WeightPair:
    slot = match.slot
    candidate = match.candidate
    sources = candidate.sources
    assert slot.encoded is not None
    shape, channels = _layout(slot)
    fits = candidate.values.shape == slot.shape
    values = candidate.values.reshaped(shape) if fits else candidate.values
    magnitude = candidate.magnitude.reshaped(shape) if fits and candidate.magnitude else candidate.magnitude
    gain = _smoothing(slot, matching) if fits else None
    if gain:
        values = magnitude = Mapped(np.multiply, values, gain)
    # An export in float32 was folded and smoothed in float32, whatever type the checkpoint has.
    has_full_scales = slot.encoded.scale is not None and slot.encoded.scale_type is FLOAT
    is_computed_in_full = has_full_scales and (gain is not None or candidate.how == "folded")
    place = slot.node.label
    return WeightPair(
        name=candidate.source_name if candidate.how == "merged" else sources[0].name,
        expected=values,
        source_dtype=FLOAT if is_computed_in_full else sources[0].dtype,
        stored=slot.encoded.reshaped(shape),
        channels=channels,
        match=Certainty.CERTAIN if _is_certain(match) else Certainty.GUESSED,
        rounding=Rounding.UNKNOWN if producer_of(matching.layers.model) is Producer.QUARK else Rounding.USUALLY_NEAREST,
        explanation=SMOOTHED if gain else candidate.how,
        magnitude=magnitude,
        uncertainty=uncertainty_of(sources, values),
        gain=gain,
        hypotheses=lambda: _hypotheses(candidate, shape),
        label=Label(
            node_stem(place), slot.layer.kind, stored_name=slot.name, place=place, hint=HINT, source_shape=slot.shape
        ),
        stored_bits=_stored_bits(slot),
        source_bytes=_source_bytes(candidate),
    )


def _is_certain(match: Match) -> bool:
    """A short vector that only resembles one of the checkpoint's may be a sum that an optimizer made of several."""
    if match.basis in (Basis.VALUE, Basis.SHARED_VALUE):
        return len(match.slot.shape) > 1
    return match.basis is not Basis.GUESS


def _layout(slot: Slot) -> tuple[Shape, Channels | None]:
    """Give the shape in which a weight is judged, with a convolution's groups set apart, and its channels in that."""
    if slot.role is Role.KERNEL:
        grouped, inputs, outputs = slot.layer.channel_shapes()
        return grouped, Channels(inputs, outputs)
    if slot.role is Role.MATRIX:
        return slot.constant.shape, channels_of(slot.constant.shape)
    return slot.shape, None


def _smoothing(slot: Slot, matching: Matching) -> Lazy | None:
    """SmoothQuant scales a layer's input by a node of its own, and its weight by the inverse."""
    factors = _input_factors(slot, matching)
    return None if factors is None else InMemory(1 / factors.reshape(1, -1), slot.constant.shape)


def _input_scaling(slot: Slot, matching: Matching) -> Slot | None:
    """Find the factors on a matrix's input that come from no tensor of the checkpoint."""
    data = matching.layers.origin(slot.layer.data)
    scaling = matching.spare_gains.get(data.producer) if data else None
    if scaling is None or slot.role is not Role.MATRIX or scaling.shape != slot.constant.shape[1:]:
        return None
    return scaling


def _input_factors(slot: Slot, matching: Matching) -> Array | None:
    scaling = _input_scaling(slot, matching)
    if scaling is None:
        return None
    try:
        factors = scaling.constant.array().astype(np.float32)
    except DECODE_ERRORS:
        return None
    return factors if scaling.layer.kind == "Mul" else 1 / factors


def _hypotheses(candidate: Candidate, shape: Shape) -> Iterator[Hypothesis]:
    for sentence, values in candidate.mistakes():
        yield Hypothesis(expected=values.reshaped(shape), sentence=sentence)


def _source_bytes(candidate: Candidate) -> int:
    """A part of a tensor accounts for its own share of it."""
    if candidate.how == "split":
        return 0
    return sum(tensor.nbytes for tensor in candidate.sources)


def _stored_bits(slot: Slot) -> float:
    constant = slot.constant
    site = constant.site
    values = (constant.stored, *((site.scale, site.zero_point) if site else ()))
    total = sum(8 * value.tensor.nbytes for value in values if value and value.tensor)
    is_part = constant.size < constant.tensor.size and constant.tensor.dtype.bits >= 8
    return total * constant.size / constant.tensor.size if is_part else total
