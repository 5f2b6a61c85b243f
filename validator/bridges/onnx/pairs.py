"""Turns each match into a pair for the judge."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from validator.bridges.onnx.candidates import Candidate
from validator.bridges.onnx.matching import Basis, Match, Matching
from validator.bridges.onnx.slots import Role, Slot
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, InMemory, Mapped
from validator.weights.pair import Certainty, Channels, Hypothesis, Label, Rounding, WeightPair

HINT = "Export the model again from this checkpoint, and quantize that export."


def weight_pair(match: Match, encoded: Encoded, matching: Matching) -> WeightPair:
    slot = match.slot
    candidate = _smoothed(match, matching)
    sources = candidate.sources
    name = candidate.source_name if candidate.how == "merged" else sources[0].name
    return WeightPair(
        name=name,
        expected=candidate.values,
        source_dtype=sources[0].dtype,
        stored=encoded,
        channels=_channels(slot),
        match=Certainty.CERTAIN if _is_certain(match) else Certainty.GUESSED,
        rounding=Rounding.USUALLY_NEAREST,
        explanation=candidate.how,
        magnitude=candidate.magnitude,
        hypotheses=lambda: _hypotheses(candidate),
        label=Label(layer=slot.node.label, kind=slot.layer.kind, stored_name=slot.name, place=slot.node.label),
        hint=HINT,
        stored_bits=_stored_bits(slot),
        source_bytes=_source_bytes(candidate),
    )


def _is_certain(match: Match) -> bool:
    """A short vector that only resembles one of the checkpoint's may be a sum that an optimizer made of several."""
    if match.basis in (Basis.VALUE, Basis.SHARED_VALUE):
        return len(match.slot.shape) > 1
    return match.basis is not Basis.GUESS


def _channels(slot: Slot) -> Channels | None:
    """A depthwise kernel has lost its axis of inputs, and a grouped one has other inputs in each group."""
    shape = slot.shape
    keeps_both_axes = slot.constant.shape[:2] == shape[:2] and len(shape) > 1
    if slot.role not in (Role.MATRIX, Role.KERNEL) or not keeps_both_axes:
        return None
    spatial = (1,) * (len(shape) - 2)
    return Channels(inputs=(1, shape[1], *spatial), outputs=(shape[0], 1, *spatial))


def _smoothed(match: Match, matching: Matching) -> Candidate:
    """SmoothQuant scales a layer's input by a node of its own, and its weight by the inverse."""
    candidate = match.candidate
    factors = _input_factors(match.slot, matching)
    if factors is None:
        return candidate
    values = Mapped(np.divide, candidate.values, InMemory(factors.reshape(1, -1), candidate.values.shape))
    return replace(candidate, values=values, how="smoothed", magnitude=values)


def _input_factors(slot: Slot, matching: Matching) -> Array | None:
    """Find the factors on a matrix's input that come from no tensor of the checkpoint."""
    data = matching.layers.origin(slot.layer.data)
    scaling = matching.spare_gains.get(data.producer) if data else None
    if scaling is None or slot.role is not Role.MATRIX or len(slot.shape) != 2 or scaling.shape != slot.shape[1:]:
        return None
    try:
        factors = scaling.constant.array().astype(np.float32)
    except DECODE_ERRORS:
        return None
    return factors if scaling.layer.kind == "Mul" else 1 / factors


def _hypotheses(candidate: Candidate) -> Iterator[Hypothesis]:
    for sentence, values in candidate.mistakes():
        yield Hypothesis(expected=values, sentence=sentence)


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
