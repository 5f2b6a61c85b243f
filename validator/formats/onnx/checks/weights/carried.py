"""A factor on an activation's channels, on its way from the layer that made it to those that should undo it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.weights.in_graph import InGraph
from validator.tensors.lazy import Shape
from validator.weights.channel_fit import ChannelFit
from validator.weights.factors import UNKNOWN, Factor
from validator.weights.pair import WeightPair
from validator.weights.verdict import Verdict


@dataclass(eq=False)
class Rescale:
    """A weight or gain that is sound once each channel is given a factor, and what is learnt of those factors."""

    counterpart: InGraph
    factors: tuple[Factor, ...]
    fit: ChannelFit | None
    """Of a weight. A gain has as many factors as values, so nothing is left of it to judge."""
    was_sound: bool
    """Without the factors."""
    is_on_outputs: bool = False
    """It is not sound, and its inputs have no factors. So its outputs have one, however loose the bounds on that."""
    confirmed: bool = False
    """Some layer was seen to undo them."""
    refuted: str = ""
    """How they are known not to be undone."""
    unknown: str = ""
    """Why it cannot be told whether they are."""
    inherited: tuple[Rescale, ...] = ()
    """The earlier ones whose factor this layer only passes on. They share its fate."""
    biases: list[tuple[InGraph, WeightPair, Verdict]] = field(default_factory=list)
    """Each with its pair and verdict under the same factors."""


class Carried(NamedTuple):
    """The factor by which an activation of the quantized model exceeds the source's, and where it comes from."""

    factor: Factor
    origins: tuple[Rescale, ...] = ()

    def confirm(self) -> None:
        for origin in self.origins:
            origin.confirmed = True

    def refute(self, place: str) -> None:
        """Note that the factor arrives where it certainly changes the result."""
        if self.factor.significant or (len(self.origins) == 1 and self.origins[0].is_on_outputs):
            for origin in self.origins:
                origin.refuted = origin.refuted or f"the factors reach {place}, which does not undo them"

    def lose(self, place: str) -> None:
        """Note that the factor cannot be followed any further."""
        if self.factor.significant:
            for origin in self.origins:
                origin.unknown = origin.unknown or f"its channels were rescaled, and {place} may or may not undo that"

    def times(self, other: Carried) -> Carried:
        return Carried(self.factor.times(other.factor), origins_of((self, other)))

    def fits(self, other: Carried) -> bool:
        """Whether the two broadcast together."""
        sizes = (self.factor.value.size, other.factor.value.size)
        return 1 in sizes or sizes[0] == sizes[1]

    def laid_out(self, inputs: Shape) -> Factor | None:
        """Arrange it by the next layer's input channels. Flattening an image repeats each channel's factor."""
        repeats, rest = divmod(prod(inputs), self.factor.value.size)
        if rest:
            return None
        return Factor(*(np.repeat(part, repeats).reshape(inputs) for part in self.factor))


UNTRACEABLE = Carried(UNKNOWN)


def origins_of(carried: Iterable[Carried]) -> tuple[Rescale, ...]:
    return tuple(dict.fromkeys(origin for each in carried for origin in each.origins))
