"""What a format hands to the judge: a stored tensor beside the values that it should hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import prod
from typing import NamedTuple, Protocol, runtime_checkable

from validator.tensors.dtypes import DType
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Lazy, Shape
from validator.weights.causes import Cause
from validator.weights.excuse import Excuse


class Rounding(Enum):
    """What the quantizer promises about its codes."""

    NEAREST = auto()
    """Each is the nearest to its source value."""
    USUALLY_NEAREST = auto()
    """The tool that the file points to rounds to nearest, but tools that tune write such files too. A tensor is
    held to that unless it shows that it was tuned from this very source."""
    TUNED = auto()
    """They, and perhaps the scales, were tuned on data or by a search: GPTQ, AdaRound, AutoRound."""
    UNKNOWN = auto()


class Certainty(Enum):
    """How sure the format is that the stored tensor is this source tensor's counterpart."""

    CERTAIN = auto()
    GUESSED = auto()
    CONVERTED_SOMEHOW = auto()
    """A converter that is not known may also have moved or scaled some of its rows or columns."""


class Channels(NamedTuple):
    """How a layer's channels broadcast to its weight: (1, I) and (O, 1) for a weight of shape [O, I]."""

    inputs: Shape
    outputs: Shape


class Label(NamedTuple):
    """How the report speaks of a tensor. All of it is optional."""

    layer: str = ""
    """The node or module path that uses it."""
    kind: str = ""
    """The operator or module class."""
    scheme: str = ""
    """How it is stored, such as `INT4 g128`. The default is the name of the codes' type."""
    stored_name: str = ""
    """The counterpart's name, if that is another."""
    place: str = ""
    """Where a message says that it is used, if its name leaves that open."""
    hint: str = ""
    """The format's advice for a wrong tensor whose cause has none."""
    doubt_hint: str = ""
    """Its advice for one that may or may not be wrong."""
    source_shape: Shape | None = None
    """The shape in which a message gives positions, if that is not the pair's."""


UNLABELLED = Label()


class Stored(Protocol):
    """A stored tensor. It is an `Encoded`, which the judge measures, or a `BlockStored`, which measures itself."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    def values(self) -> Lazy:
        """Give the decoded values."""

    def encoded(self) -> Encoded | None:
        """Give its codes, scales and zero points, if its values have that form."""


@dataclass(frozen=True, kw_only=True)
class BlockEvidence:
    """What a tensor of a block format found when it measured itself. A format may subclass it to carry more."""

    signal: float
    noise: float
    """The sums of squares of the expected values and of the errors."""
    blocks: int
    damaged: int = 0
    """Blocks that no rounding explains."""
    not_nearest: int = 0
    """Blocks whose only flaw is a code that is not the nearest."""
    far: int = 0
    """Those of them with a code that is not even a neighbour."""
    reproduced: bool = False
    """The format's reference encoder gives the other blocks, so it is what made the tensor."""
    exact: bool = False
    """The reference encoder gives every block, bit for bit."""
    identical: bool = False
    """The bytes are the source's own."""
    cause: Cause | None = None
    """Set if the tensor as a whole is wrong, whatever its single blocks say."""
    description: str = ""
    """What is wrong, for the finding. Of a sound tensor, what to say if its SQNR is too low."""
    worst_value: int | None = None
    """The flat index of the value that the description names."""
    doubt: Excuse | None = None
    """Why the flaws may have an innocent cause."""
    made_from: str = ""
    """The quantized type through which the source passed on its way to these blocks, if it did."""
    unjudged: str = ""
    """Why some blocks could not be judged."""
    hint: str = ""


@runtime_checkable
class BlockStored(Stored, Protocol):
    def measure(self, pair: WeightPair) -> BlockEvidence:
        """Hold every block against the pair's expected values. It may be called on a worker thread."""


@dataclass(frozen=True, kw_only=True)
class Hypothesis:
    """A mistake that would explain a wrong tensor: the pair as it would be with that mistake undone."""

    cause: Cause = Cause.OFFERED
    stored: Stored | None = None
    """Another decoding of the same bytes."""
    expected: Lazy | None = None
    """Other expected values."""
    sentence: str = ""
    """The mistake in words, if no `Cause` names it."""
    hint: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class WeightPair:
    name: str
    """In the source."""
    expected: Lazy
    """The source's values, folded and permuted into the stored layout."""
    source_dtype: DType
    """A source in half precision rounds twice on the way to its codes, and the slack must know."""
    stored: Stored
    channels: Channels | None = None
    match: Certainty = Certainty.CERTAIN
    rounding: Rounding = Rounding.UNKNOWN

    explanation: str = ""
    """Why the expected values are not simply the source's: `folded`, `smoothed`, `equalized`, `merged`, `reshaped`."""
    magnitude: Lazy | None = None
    """If the expected values were computed in floats: the size of the terms, which bounds that computation's error."""
    uncertainty: Lazy | None = None
    """By how much each expected value may be off, if it holds an estimated factor."""
    gain: Lazy | None = None
    """What a rescale multiplied each of the source's values by."""
    doubt: Excuse | None = None
    """Why a difference may be innocent. It turns an error that is not proven into a warning."""
    hypotheses: Callable[[], Iterable[Hypothesis]] = tuple
    """Mistakes particular to the format. Called only for a tensor that is not sound."""

    label: Label = UNLABELLED
    stored_bits: float = 0
    """What the counterpart takes in the file, with its scales and zero points."""
    source_bytes: int = 0
    """What the source takes, if that does not follow from its shape and type."""

    def expecting(self, values: Lazy, explanation: str) -> WeightPair:
        """Expect values that were made from the present ones. How large the source was stays as it is."""
        source_bytes = self.source_bytes or self.source_dtype.nbytes(self.size)
        changed = replace(self, expected=values, explanation=explanation, source_bytes=source_bytes)
        if values.shape == self.expected.shape:
            return changed
        channels = self.channels and channels_of(values.shape)
        return replace(changed, channels=channels, magnitude=self.magnitude and values, uncertainty=None)

    @property
    def size(self) -> int:
        return prod(self.expected.shape)

    @property
    def is_matrix(self) -> bool:
        return is_matrix(self.expected.shape)

    @property
    def kept_its_type(self) -> bool:
        """It is stored as plain values, or blocks, of the source's own type."""
        stored = self.stored
        if isinstance(stored, Encoded) and stored.scale is not None:
            return False
        return stored.dtype == self.source_dtype

    @property
    def must_be_identical(self) -> bool:
        """Nothing was converted or computed, so there is no excuse to differ in any bit."""
        return self.magnitude is None and self.uncertainty is None and self.kept_its_type


def is_matrix(shape: Shape) -> bool:
    """Whether a tensor has two axes longer than 1, unlike biases, gains and scalars."""
    return len(shape) - shape.count(1) > 1


def channels_of(shape: Shape) -> Channels | None:
    """Take a row of a matrix for one output. Each expert of a stack has inputs of its own."""
    if len(shape) < 2:
        return None
    *experts, outputs, inputs = shape
    return Channels(inputs=(*experts, 1, inputs), outputs=(*experts, outputs, 1))
