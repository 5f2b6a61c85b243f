"""Which tensors can exchange a factor for each channel without changing what the model computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from validator.tensors.lazy import CHUNK, Array, Shape
from validator.weights.excuse import SMOOTHED
from validator.weights.scaling import Scaling

if TYPE_CHECKING:
    from validator.architectures.links import NamedLink
    from validator.weights.correspond import Counterpart

NO_CHANNEL = -1
_READERS_UNKNOWN = "it was rescaled along with some matrices, but which ones read it is not known for this architecture"


@dataclass(slots=True, eq=False)
class End:
    """A tensor that takes a link's factors."""

    tensor: Counterpart
    shape: Shape
    """In which a value for each of its channels broadcasts to it."""
    channels: Array | None = None
    """For each of those, which of the link's it is, or NO_CHANNEL. None if they are the same."""
    divides: bool = False
    scaling: Scaling | None = None
    """The factors, once they are estimated."""

    @property
    def in_link(self) -> Array:
        """The link's channel for each of its own that has one."""
        return np.arange(prod(self.shape)) if self.channels is None else self.channels[self.channels != NO_CHANNEL]


@dataclass(slots=True, eq=False)
class Link:
    """Channels that reach their readers through operations which keep a positive factor."""

    producers: list[End]
    """Weights or gains. There are several where their results are added."""
    readers: list[End] = field(default_factory=list)
    biases: list[End] = field(default_factory=list)
    explanation: str = SMOOTHED
    obstacle: str = ""
    """Why no factor can cancel here, if something that undoes none reads the channels too."""
    doubt: str = ""
    """Why no rescale can be proven here, if not all that reads them is known."""
    may_have_partner: bool = False
    """Something that cannot be lined up with the channels has changed, and may undo their factors."""
    scalars: tuple[float, ...] = ()
    """Multipliers along the way that came, went or changed."""

    @property
    def witnesses(self) -> list[End]:
        """The ends whose values show the factors. A bias does not, since it may also have been corrected."""
        return [*self.producers, *self.readers]

    @property
    def ends(self) -> list[End]:
        return [*self.witnesses, *self.biases]

    @property
    def size(self) -> int:
        return len((self.producers or self.readers)[0].in_link)


def can_be_rescaled(each: Counterpart) -> bool:
    shape = each.pair.stored.shape
    holds_weights = not each.pair.source_dtype.is_integer and shape == each.pair.expected.shape
    return holds_weights and bool(shape) and 0 < min(shape) <= max(shape) <= CHUNK


def by_name(
    links_of: Callable[[Mapping[str, Shape]], Sequence[NamedLink]], pairs: Sequence[Counterpart]
) -> Iterator[Link]:
    """Yield the links that an architecture's names give."""
    usable = {each.name: each for each in pairs if can_be_rescaled(each)}
    # A checkpoint's fused experts are bare parameters.
    modules = {
        name.removesuffix(".weight"): each
        for name, each in usable.items()
        if name.endswith(".weight") or (".experts." in name and len(each.pair.stored.shape) == 3)
    }
    shapes = {module: each.pair.stored.shape for module, each in modules.items()}

    def along(module: str, link: NamedLink, *, outputs: bool) -> Shape:
        *experts, rows, columns = shapes[module]
        shared = experts if link.rows is not None else [1] * len(experts)  # all experts read the same norm
        return (*shared, rows, 1) if outputs != (module in link.transposed) else (*shared, 1, columns)

    for link in links_of(shapes):
        shape = shapes[link.producer] if link.rows is None else along(link.producer, link, outputs=True)
        rows = feeding = None
        if link.rows is not None and not np.array_equal(link.rows, np.arange(prod(shape))):
            feeding = np.full(prod(shape), NO_CHANNEL)  # the queries of a fused matrix, say, keep their values
            used, rows = np.unique(link.rows, return_inverse=True)
            feeding[used] = np.arange(len(used))
        readers = [End(modules[each], along(each, link, outputs=False), rows, divides=True) for each in link.readers]
        bias = usable.get(f"{link.producer}.bias")
        biases = [End(bias, bias.pair.stored.shape, feeding)] if bias and bias.size == prod(shape) else []
        doubt = "" if link.is_certain else _READERS_UNKNOWN
        yield Link([End(modules[link.producer], shape, feeding)], readers, biases, doubt=doubt)
