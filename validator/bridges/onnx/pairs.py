"""Turns each match into a pair for the judge."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

from validator.bridges.onnx.matching import Basis, Match, Matching
from validator.bridges.onnx.slots import Role, Slot
from validator.formats.onnx.checks.weights.in_graph import InGraph, Siblings
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.match import operands
from validator.formats.onnx.match.layers import Layer
from validator.formats.onnx.match.matching import Match as LayerMatch
from validator.formats.onnx.match.names import node_stem
from validator.formats.onnx.match.operands import Operand, input_factors
from validator.formats.onnx.schemes.producer import Producer, producer_of
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import InMemory, Shape
from validator.weights.correspond import Line
from validator.weights.excuse import RESCALED, SMOOTHED
from validator.weights.pair import Certainty, Channels, Label, Rounding, WeightPair, channels_of

HINT = "Export the model again from this checkpoint, and quantize that export."


class SlotCounterpart(InGraph):
    """The export's own graph shows which layers can exchange a factor."""

    __slots__ = ("_key",)

    def __init__(self, match: Match, matching: Matching, siblings: Siblings) -> None:
        slot = match.slot
        in_layer = LayerMatch(slot.layer, slot.layer, certain=True, smoothing=_smoothing(slot, matching))
        pair = _weight_pair(match, matching, in_layer.smoothing)
        super().__init__(pair.name, Operand(slot.constant, slot.constant, _role(slot), in_layer), siblings, pair)
        constant, candidate = slot.constant, match.candidate
        # A fused Attention reads three parts of one constant, which may all be parts of one tensor too.
        held = constant.stored, constant.shape, constant.perm, constant.site and constant.site.scale, slot.layer.part
        self._key = candidate.name, candidate.source_name, *held

    def identity(self) -> Hashable:
        """Both branches of a merged decoder read the same constant in the same way."""
        return self if self.explanation in RESCALED else self._key

    def lines(self) -> Sequence[Line]:
        return [replace(line, key=self._key) for line in super().lines()]


def _role(slot: Slot) -> operands.Role:
    if slot.role in (Role.MATRIX, Role.KERNEL):
        return operands.Role.WEIGHT
    return operands.Role.BIAS if slot.role is Role.BIAS else operands.Role.OTHER


def _weight_pair(match: Match, matching: Matching, smoothing: Layer | None) -> WeightPair:
    slot = match.slot
    candidate = match.candidate
    assert slot.encoded is not None
    shape, channels = _layout(slot)
    expected = candidate.reshaped(shape)
    if smoothing:
        with suppress(*DECODE_ERRORS):
            expected = expected.times(InMemory(input_factors(smoothing, (1, shape[1])), shape), SMOOTHED)
    # An export in float32 was folded and smoothed in float32, whatever type the checkpoint has.
    has_full_scales = slot.encoded.scale is not None and slot.encoded.scale_type is FLOAT
    place = slot.node.label
    return expected.beside(
        slot.encoded.reshaped(shape),
        name=candidate.source_name if candidate.how == "merged" else candidate.sources[0].name,
        source_dtype=FLOAT if has_full_scales and expected.how in ("folded", SMOOTHED) else candidate.dtype,
        channels=channels,
        match=Certainty.CERTAIN if _is_certain(match) else Certainty.GUESSED,
        rounding=Rounding.UNKNOWN if producer_of(matching.layers.model) is Producer.QUARK else Rounding.USUALLY_NEAREST,
        label=Label(
            node_stem(place), slot.layer.kind, stored_name=slot.name, place=place, hint=HINT, source_shape=slot.shape
        ),
        stored_bits=_stored_bits(slot),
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


def _smoothing(slot: Slot, matching: Matching) -> Layer | None:
    """SmoothQuant scales a matrix's input by a node of its own, whose factors come from no tensor of the checkpoint."""
    data = matching.layers.origin(slot.layer.data)
    scaling = matching.spare_gains.get(data.producer) if data and slot.role is Role.MATRIX else None
    return scaling.layer if scaling and scaling.shape == slot.constant.shape[1:] else None


def _stored_bits(slot: Slot) -> float:
    constant = slot.constant
    site = constant.site
    values = (constant.stored, *((site.scale, site.zero_point) if site else ()))
    total = sum(8 * value.tensor.nbytes for value in values if value and value.tensor)
    return total * min(1, constant.size / constant.tensor.size)  # it may be a part of what is stored
