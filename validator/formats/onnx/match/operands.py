"""What each constant of the quantized model should hold, worked out from its matched source layer."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Value
from validator.formats.onnx.graph.constants import Constant
from validator.formats.onnx.match.layers import SCALE_SHIFT, Bias, Layer
from validator.formats.onnx.match.matching import BATCH_NORM_SLOTS, Match
from validator.formats.onnx.schemes.site import Site, Undecodable
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, InMemory, Lazy, Mapped, Shape, inverse, permuted
from validator.weights.derived import Derived
from validator.weights.pair import Channels

# For each kind of layer that can be folded, its inputs that go into the weight, and those that go into the bias only.
_GAIN_SLOTS = {"Mul": (1,), "Div": (1,), SCALE_SHIFT: (1, 4)}
_SHIFT_SLOTS = {"Add": (1,), "Sub": (1,), SCALE_SHIFT: (2, 3)}
_DEFAULT_EPSILON = 1e-5


class Role(StrEnum):
    WEIGHT = "weight"
    BIAS = "bias"
    OTHER = "other"


class Derivation(StrEnum):
    """How a counterpart comes to hold more than the source's values. NONE is empty, and so false."""

    NONE = ""
    FOLDED = "folded"
    SMOOTHED = "smoothed"
    MERGED = "merged"


class ShapeMismatch(Undecodable):
    """A counterpart cannot hold the source's values."""


@dataclass(slots=True, eq=False, kw_only=True)
class Frame(Derived):
    """Both sides in one layout: the source's stored one if there is such, with a Conv's groups set apart."""

    found: Encoded
    source: Lazy
    """The source's values, before any factor."""
    channels: Channels | None = None


@dataclass(slots=True, eq=False)
class Operand:
    """A constant of the source beside its counterpart, if it has one."""

    source: Constant
    found: Constant | None
    role: Role
    match: Match | None = None
    how: Derivation = Derivation.NONE
    also: tuple[Constant, ...] = ()
    """Further source constants that went into it."""

    def __post_init__(self) -> None:
        if self.source.parts or any(constant.parts for constant in self.also):
            terms = {term.stored: term for constant in (self.source, *self.also) for term in constant.terms}
            self.also = tuple(term for stored, term in terms.items() if stored is not self.source.stored)
            self.how = Derivation.FOLDED

    @property
    def stored(self) -> list[Value]:
        return [constant.stored for constant in (self.source, *self.also)]

    @property
    def identity(self) -> Hashable:
        """Equal for two uses that compare the same two weights in the same way."""
        if self.role is not Role.WEIGHT or self.how:
            return self
        if self.found is None or self.match is None or not _is_fully_described(self.source, self.found):
            return self
        layer = self.match.source
        stored = (self.source.stored, self.source.perm, self.found.stored, self.found.perm)
        return stored, _decoding(self.found.site), layer.kind, layer.channel_shapes()

    def frame(self, unrounded: bool = False) -> Frame:
        """Lay both sides out for comparison, or raise one of DECODE_ERRORS.

        `unrounded` takes the floats that the graph would quantize as it runs.
        """
        found = self.found
        assert found is not None
        if unrounded:
            found = found.unrounded or found
        match self.role, self.match:
            case Role.WEIGHT, Match() as match:
                return self._weight_frame(match, found)
            case Role.BIAS, Match() as match if self.how and not _has_like_biases(match):
                return self._bias_frame(match, found)
        return self._plain_frame(found)

    def unfolded(self) -> Operand:
        """Return the same weight, supposing that what followed it went elsewhere."""
        assert self.match is not None
        return next(operands(replace(self.match, folded=[])))

    def _frame(self, found: Encoded, values: Lazy, magnitude: Lazy | None, channels: Channels | None = None) -> Frame:
        name, sources = self.source.stored.name, (self.source.tensor,)
        return Frame(name, values, sources, self.how, magnitude, found=found, source=values, channels=channels)

    def _plain_frame(self, found: Constant) -> Frame:
        source = self.source
        encoded = found.open()
        values = source.open().values()
        _check_fit(source.shape, encoded.shape)
        encoded = encoded.reshaped(values.shape)
        if source.perm:
            as_stored = inverse(source.perm)
            encoded = encoded.transposed(as_stored)
            values = values.transposed(as_stored)
        return self._frame(encoded, values, _magnitude(source, values))

    def _bias_frame(self, match: Match, found: Constant) -> Frame:
        """Hold the longest of the quantized layer's biases against all that the source adds, less the other biases."""
        if match.target.weight:
            match.target.weight.open()  # its shape gives the number of channels, and must be backed by bytes
        folded = fold(match)
        shift = folded.shift
        channels = len(shift)
        first, *others = _longest_first(match.target)
        for bias in others:
            shift = shift - bias.factor * _vector(bias.constant, channels)
        if found.size != channels:
            raise ShapeMismatch(f"its counterpart has {found.size} values for {channels} channels")
        expected = InMemory(shift / (first.factor or 1))
        return self._frame(found.open().reshaped((channels,)), expected, InMemory(folded.magnitude))

    def _weight_frame(self, match: Match, found: Constant) -> Frame:
        source = self.source
        encoded = found.open()
        if match.source.weight is None:
            values: Lazy = InMemory(np.ones((), np.float32), encoded.shape)
            grouped, inputs, outputs = match.target.channel_shapes()
        else:
            values = source.open().values()
            _check_fit(source.shape, encoded.shape)
            grouped, inputs, outputs = match.source.channel_shapes()
        encoded = encoded.reshaped(grouped)
        values = values.reshaped(grouped)
        factors: list[Lazy] = [InMemory(factor, grouped) for factor in _channel_factors(match, inputs, outputs)]
        if source.links and source.perm and len(source.perm) == len(grouped):
            as_stored = inverse(source.perm)
            encoded = encoded.transposed(as_stored)
            values = values.transposed(as_stored)
            factors = [factor.transposed(as_stored) for factor in factors]
            inputs, outputs = permuted(inputs, as_stored), permuted(outputs, as_stored)
        frame = self._frame(encoded, values, None if factors else _magnitude(source, values), Channels(inputs, outputs))
        return frame.times(reduce(partial(Mapped, np.multiply), factors), self.how) if factors else frame


def _is_fully_described(source: Constant, found: Constant) -> bool:
    """Tell whether two constants follow from their stored tensors by nothing but their `perm` and `site`."""
    if source.perm is None or source.is_quantized:
        return False
    if found.perm is None:
        return found.is_quantized and found.links == 1
    return found.links <= 2


def _decoding(site: Site | None) -> Hashable:
    if site is None:
        return None
    node = site.node
    block_index = node.input(4)
    return node.op, site.scale, site.zero_point, block_index, repr(node.attributes)


def operands(match: Match) -> Iterator[Operand]:
    """Yield each constant of a matched source layer beside its counterpart: the weight first, then the biases."""
    weight = _source_weight(match)
    if weight is None:
        yield from _operands_by_position(match)
        return
    gains = _folded_constants(match, _GAIN_SLOTS)
    how = Derivation.NONE
    if gains or match.source.gain != match.target.gain:
        how = Derivation.FOLDED
    elif match.smoothing:
        how = Derivation.SMOOTHED
    yield Operand(weight, match.target.weight, Role.WEIGHT, match, how, gains)
    if _has_like_biases(match):
        for bias, counterpart in zip(match.source.biases, match.target.biases, strict=True):
            yield Operand(bias.constant, counterpart.constant, Role.BIAS, match)
    else:
        yield from _combined_bias(match, weight)


def _source_weight(match: Match) -> Constant | None:
    """Return the source's constant that the quantized layer's weight comes from."""
    source = match.source
    if match.target.weight is None:
        return None
    if source.kind == SCALE_SHIFT and list(source.operands) == BATCH_NORM_SLOTS:  # it became a Conv
        return source.operands[1]
    return source.weight


def _operands_by_position(match: Match) -> Iterator[Operand]:
    counterparts = {} if match.target.weight else match.target.operands
    for slot, constant in match.source.operands.items():
        yield Operand(constant, counterparts.get(slot), Role.OTHER, match)
    target_biases = (bias.constant for bias in match.target.biases)
    for bias in match.source.biases:
        yield Operand(bias.constant, next(target_biases, None), Role.OTHER, match)


def _combined_bias(match: Match, weight: Constant) -> Iterator[Operand]:
    terms = [*(bias.constant for bias in match.source.biases), *_folded_constants(match, _SHIFT_SLOTS)]
    found = next((bias.constant for bias in _longest_first(match.target)), None)
    if not terms and found is None:
        return
    # A bias that the quantizer made from nothing has no source tensor, so it goes under the weight's name.
    first, *others = terms or [weight]
    how = Derivation.FOLDED if _folded_steps(match) else Derivation.MERGED
    yield Operand(first, found, Role.BIAS, match, how, tuple(others))


def _longest_first(layer: Layer) -> list[Bias]:
    """A scalar cannot hold the sum of a layer's biases."""
    return sorted(layer.biases, key=lambda bias: -bias.constant.size)


def _folded_steps(match: Match) -> list[Layer]:
    """A BatchNormalization that became a Conv is the first step folded into a weight of ones."""
    if match.source.weight:
        return match.folded
    return [match.source, *match.folded]


def _folded_constants(match: Match, slots: dict[str, tuple[int, ...]]) -> tuple[Constant, ...]:
    return tuple([step.operands[slot] for step in _folded_steps(match) for slot in slots.get(step.kind, ())])


def _has_like_biases(match: Match) -> bool:
    """Tell whether each bias has a counterpart of its own."""
    return not _folded_steps(match) and _bias_forms(match.source) == _bias_forms(match.target)


def _bias_forms(layer: Layer) -> list[tuple[float, int]]:
    return [(bias.factor, bias.constant.size) for bias in layer.biases]


class Affine(NamedTuple):
    """x * gain + shift, for each channel."""

    gain: Array
    shift: Array
    magnitude: Array
    """The sum of the sizes of the shift's terms, which bounds the error of computing it."""

    def then(self, step: Affine) -> Affine:
        magnitude = self.magnitude * np.abs(step.gain) + step.magnitude
        return Affine(self.gain * step.gain, self.shift * step.gain + step.shift, magnitude)


def fold(match: Match) -> Affine:
    """Return what the source layer and its folded steps do to the product of weight and input."""
    channels = match.target.channels
    result = _scaling(np.full(channels, match.source.gain))
    for bias in match.source.biases:
        result = result.then(shifting(bias.factor * _vector(bias.constant, channels)))
    for step in _folded_steps(match):
        result = result.then(_as_affine(step, channels))
    return result


def _scaling(gain: Array) -> Affine:
    return Affine(gain, np.zeros_like(gain), np.zeros_like(gain))


def shifting(shift: Array) -> Affine:
    return Affine(np.ones_like(shift), shift, np.abs(shift))


def _as_affine(step: Layer, channels: int) -> Affine:
    operand = _vector(step.operands[1], channels)
    match step.kind:
        case "Mul":
            return _scaling(operand)
        case "Div":
            return _scaling(1 / operand)
        case "Add":
            return shifting(operand)
        case "Sub":
            return shifting(-operand)
    vectors = (_vector(step.operands[slot], channels) for slot in BATCH_NORM_SLOTS)
    return normalizing(*vectors, epsilon=step.node.number("epsilon", _DEFAULT_EPSILON))


def normalizing(scale: Array, bias: Array, mean: Array, variance: Array, *, epsilon: float) -> Affine:
    """Give what a BatchNorm does. Its four vectors are float64."""
    gain = scale / np.sqrt(variance + epsilon)
    return Affine(gain, bias - mean * gain, np.abs(bias) + np.abs(mean * gain))


def _vector(constant: Constant, channels: int) -> Array:
    if constant.size not in (1, channels):
        raise ShapeMismatch(f"{constant.stored.name} has {constant.size} values for {channels} channels")
    return constant.array().astype(np.float64).reshape(-1)


def long_axes(shape: Shape) -> list[int]:
    """Return a shape's sizes, less those of 1."""
    return [size for size in shape if size != 1]


def _check_fit(source: Shape, found: Shape) -> None:
    """Accept a reshape. The same sizes in another order are a transpose, which the values would not survive."""
    if source == found or long_axes(source) == long_axes(found):
        return
    if prod(source) != prod(found) or sorted(source) == sorted(found):
        raise ShapeMismatch(f"its counterpart has the shape {list(found)} where the source has {list(source)}")


def _magnitude(source: Constant, values: Lazy) -> Lazy | None:
    """The terms of a sum can be far larger than the sum, so a computed constant goes by its largest value."""
    if not source.parts:
        return None
    return InMemory(np.array(max(np.abs(chunk).max() for chunk in values.chunks())), values.shape)


def _channel_factors(match: Match, inputs: Shape, outputs: Shape) -> Iterator[Array]:
    """Yield what folding multiplied the output channels by, and what smoothing did the input channels."""
    if match.source.gain != match.target.gain or _folded_constants(match, _GAIN_SLOTS):
        yield _along_channels(fold(match).gain / match.target.gain, outputs)
    if match.smoothing:
        yield input_factors(match.smoothing, inputs)


def input_factors(smoothing: Layer, inputs: Shape) -> Array:
    """Give the factors on a weight's input channels that undo the Mul or Div in front of its layer."""
    factor = _along_channels(_vector(smoothing.operands[1], prod(inputs)), inputs)
    return 1 / factor if smoothing.kind == "Mul" else factor


def _along_channels(vector: Array, shape: Shape) -> Array:
    if vector.size != prod(shape):
        raise ShapeMismatch(f"its counterpart has {vector.size} channels where the source has {prod(shape)}")
    return vector.astype(np.float32).reshape(shape)
