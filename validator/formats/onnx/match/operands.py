"""What each constant of the quantized model should hold, worked out from its matched source layer."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from math import prod

import numpy as np

from validator.formats.onnx.file.model import Value
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import SCALE_SHIFT, Layer
from validator.formats.onnx.match.matching import Match
from validator.formats.onnx.schemes.site import Undecodable
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, InMemory, Lazy, Mapped, Shape, inverse


class Role(StrEnum):
    WEIGHT = "weight"
    BIAS = "bias"
    OTHER = "other"


@dataclass(slots=True)
class Frame:
    """Both sides in one layout: the source's stored one if there is such, with a Conv's groups set apart."""

    found: Encoded
    expected: Lazy
    source: Lazy
    """The source's values, before `gain`."""
    gain: Lazy | None = None
    magnitude: Lazy | None = None
    """If the expected values were computed: the size of the terms, which bounds the error of computing them."""
    inputs: Shape = ()
    outputs: Shape = ()
    """How the input and the output channels of a weight broadcast to the frame."""


@dataclass(slots=True, eq=False)
class Operand:
    """A constant of the source beside its counterpart, if it has one."""

    source: Constant
    found: Constant | None
    role: Role
    match: Match | None = None
    how: str = ""
    """`folded`, `smoothed` or `merged`, if the counterpart should hold more than the source's values."""
    also: tuple[Constant, ...] = ()
    """Further source constants that went into it."""

    def __post_init__(self) -> None:
        if self.source.parts or any(constant.parts for constant in self.also):
            terms = {
                part.stored: part for constant in (self.source, *self.also) for part in constant.parts or (constant,)
            }
            self.also = tuple(part for stored, part in terms.items() if stored is not self.source.stored)
            self.how = "folded"

    @property
    def stored(self) -> list[Value]:
        return [constant.stored for constant in (self.source, *self.also)]

    @property
    def identity(self) -> Hashable:
        """Equal for two uses that compare the same two weights in the same way."""
        source, found = self.source, self.found
        if self.role is not Role.WEIGHT or self.how or found is None or source.perm is None or found.links > 2:
            return self
        site, layer = found.site, self.match.source if self.match else None
        if (found.perm is None and not (site and found.links == 1)) or source.site or layer is None:
            return self
        decoding = site and (site.node.op, site.scale, site.zero_point, site.node.input(4), repr(site.node.attributes))
        return source.stored, source.perm, found.stored, found.perm, decoding, layer.kind, layer.channel_shapes()

    def frame(self, unrounded: bool = False) -> Frame:
        """Raises one of DECODE_ERRORS. `unrounded` takes the floats that the graph would quantize as it runs."""
        assert self.found is not None
        found = (self.found.unrounded or self.found) if unrounded else self.found
        if self.match and self.role is Role.WEIGHT:
            return _weight_frame(self.match, self.source, found)
        if self.match and self.role is Role.BIAS and self.how and not _alike(self.match):
            return _bias_frame(self.match, found)
        encoded, values = found.open(), self.source.open().values()
        _check_fit(self.source.shape, encoded.shape)
        encoded = encoded.reshaped(values.shape)
        if self.source.perm:
            back = inverse(self.source.perm)
            encoded, values = encoded.transposed(back), values.transposed(back)
        return Frame(encoded, values, values, magnitude=_magnitude(self.source, values))

    def unfolded(self) -> Operand:
        """The same weight, supposing that what followed it went elsewhere."""
        assert self.match is not None
        return next(operands(replace(self.match, folded=[])))


def _check_fit(ours: Shape, theirs: Shape) -> None:
    if ours != theirs and [n for n in ours if n != 1] != [n for n in theirs if n != 1]:
        if prod(ours) == prod(theirs) and sorted(ours) != sorted(theirs):
            return
        raise ShapeMismatch(f"its counterpart has the shape {list(theirs)} where the source has {list(ours)}")


class ShapeMismatch(Undecodable):
    pass


def _steps(match: Match) -> list[Layer]:
    """A BatchNormalization that became a Conv is the first step folded into a weight of ones."""
    return match.folded if match.source.weight else [match.source, *match.folded]


def _alike(match: Match) -> bool:
    """Whether each bias has a counterpart of its own."""
    ours, theirs = (
        [(bias.factor, bias.constant.size) for bias in layer.biases] for layer in (match.source, match.target)
    )
    return ours == theirs and not _steps(match)


def _magnitude(source: Constant, values: Lazy) -> Lazy | None:
    """The terms of a sum can be far larger than the sum, so a computed constant goes by its largest value."""
    if not source.parts:
        return None
    return InMemory(np.array(max(np.abs(chunk).max() for chunk in values.chunks())), values.shape)


def operands(match: Match) -> Iterator[Operand]:
    ours, theirs = match.source, match.target
    if theirs.weight and not ours.weight and ours.kind == SCALE_SHIFT and list(ours.operands) == [1, 2, 3, 4]:
        weight = ours.operands[1]
    elif ours.weight and theirs.weight:
        weight = ours.weight
    else:
        for slot, constant in ours.operands.items():
            yield Operand(constant, theirs.operands.get(slot) if not theirs.weight else None, Role.OTHER, match)
        for index, bias in enumerate(ours.biases):
            found = theirs.biases[index].constant if index < len(theirs.biases) else None
            yield Operand(bias.constant, found, Role.OTHER, match)
        return
    steps = _steps(match)
    gains = [step.operands[slot] for step in steps for slot in _GAINS.get(step.kind, ())]
    shifts = [step.operands[slot] for step in steps for slot in _SHIFTS.get(step.kind, ())]
    how = "folded" if gains or ours.gain != theirs.gain else "smoothed" if match.smoothing else ""
    yield Operand(weight, theirs.weight, Role.WEIGHT, match, how, tuple(gains))
    sources = [*(bias.constant for bias in ours.biases), *shifts]
    if _alike(match):
        for bias, twin in zip(ours.biases, theirs.biases, strict=True):
            yield Operand(bias.constant, twin.constant, Role.BIAS, match)
    elif sources or theirs.biases:
        # A bias that the quantizer made from nothing has no source tensor, so it goes under the weight's name.
        first, found = sources[0] if sources else weight, theirs.biases[0].constant if theirs.biases else None
        yield Operand(first, found, Role.BIAS, match, "folded" if steps else "merged", tuple(sources[1:]))


_GAINS = {"Mul": (1,), "Div": (1,), SCALE_SHIFT: (1, 4)}
_SHIFTS = {"Add": (1,), "Sub": (1,), SCALE_SHIFT: (2, 3)}


def _vector(constant: Constant, channels: int) -> Array:
    if constant.size not in (1, channels):
        raise ShapeMismatch(f"{constant.stored.name} has {constant.size} values for {channels} channels")
    return constant.array().astype(np.float64).reshape(-1)


def fold(match: Match) -> tuple[Array, Array, Array]:
    """The source layer with its folded steps as gain * (W x) + shift; and the size of the shift's terms."""
    channels = match.target.channels
    gain, shift, size = np.full(channels, match.source.gain), np.zeros(channels), np.zeros(channels)
    for bias in match.source.biases:
        term = bias.factor * _vector(bias.constant, channels)
        shift, size = shift + term, size + np.abs(term)
    for step in _steps(match):
        first = _vector(step.operands[1], channels)
        if step.kind == SCALE_SHIFT:
            beta, mean, variance = (_vector(step.operands[slot], channels) for slot in (2, 3, 4))
            factor = first / np.sqrt(variance + step.node.number("epsilon", 1e-5))
            term, terms = beta - mean * factor, np.abs(beta) + np.abs(mean * factor)
        else:
            factor = {"Mul": first, "Div": 1 / first}.get(step.kind, np.ones(1))
            term = {"Add": first, "Sub": -first}.get(step.kind, np.zeros(1))
            terms = np.abs(term)
        gain, shift, size = gain * factor, shift * factor + term, size * np.abs(factor) + terms
    return gain, shift, size


def _bias_frame(match: Match, found: Constant) -> Frame:
    """Several biases, or one to recompute: the first is held against the source's sum less the others."""
    if match.target.weight:
        match.target.weight.open()  # its shape gives the number of channels, and must be backed by bytes
    _, shift, size = fold(match)
    channels, (first, *others) = len(shift), match.target.biases
    for bias in others:
        shift = shift - bias.factor * _vector(bias.constant, channels)
    if found.size != channels:
        raise ShapeMismatch(f"its counterpart has {found.size} values for {channels} channels")
    expected = InMemory(shift / first.factor if first.factor else shift)
    return Frame(found.open().reshaped((channels,)), expected, expected, magnitude=InMemory(size))


def _weight_frame(match: Match, source: Constant, found: Constant) -> Frame:
    ours, theirs = match.source, match.target
    encoded = found.open()
    if ours.weight is None:
        values: Lazy = InMemory(np.ones((), np.float32), encoded.shape)
        grouped, inputs, outputs = theirs.channel_shapes()
    else:
        values = source.open().values()
        if source.shape != encoded.shape:
            _check_fit(source.shape, encoded.shape)
        grouped, inputs, outputs = ours.channel_shapes()
    encoded, values = encoded.reshaped(grouped), values.reshaped(grouped)
    factors: list[Lazy] = []
    if ours.gain != theirs.gain or any(step.kind in _GAINS for step in _steps(match)):
        factors.append(InMemory(_spread(fold(match)[0] / theirs.gain, outputs), grouped))
    if match.smoothing:
        factor = _spread(_vector(match.smoothing.operands[1], prod(inputs)), inputs)
        factors.append(InMemory(1 / factor if match.smoothing.kind == "Mul" else factor, grouped))
    gain = Mapped(np.multiply, *factors) if len(factors) == 2 else next(iter(factors), None)
    if source.links and source.perm and len(source.perm) == len(grouped):
        back = inverse(source.perm)
        encoded, values, gain = encoded.transposed(back), values.transposed(back), gain and gain.transposed(back)
        inputs, outputs = (tuple(shape[axis] for axis in back) for shape in (inputs, outputs))
    if gain is None:
        return Frame(encoded, values, values, None, _magnitude(source, values), inputs, outputs)
    expected = Mapped(np.multiply, values, gain)
    return Frame(encoded, expected, values, gain, expected, inputs, outputs)


def _spread(vector: Array, shape: Shape) -> Array:
    if vector.size != prod(shape):
        raise ShapeMismatch(f"its counterpart has {vector.size} channels where the source has {prod(shape)}")
    return vector.astype(np.float32).reshape(shape)
