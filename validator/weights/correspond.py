"""What a route hands to the driver: which tensor of the model stands for which of its source, and what is left over."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from validator.report import Finding, Rule
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Array, release_buffers
from validator.tensors.stacking import stack
from validator.tensors.tensor import Tensor
from validator.weights.decide import decide
from validator.weights.excuse import Excuse
from validator.weights.pair import Certainty, Label, WeightPair, is_matrix
from validator.weights.summary import FileSizes
from validator.weights.verdict import Verdict

if TYPE_CHECKING:
    from validator.weights.derived import Derived
    from validator.weights.links import Link


@dataclass(slots=True)
class Line:
    """What the ledger says of a tensor, whatever its verdict."""

    name: str
    elements: int
    source_bytes: int
    is_matrix: bool = True
    """Biases, gains and scalars stay out of the chart of worst layers and of the user's SQNR bound."""
    stored_bits: float = 0
    """What the counterpart takes in the quantized file, with its scales and zero points."""
    left_float: bool = False
    has_steps: bool = False
    """It is stored as codes, so that an error in steps means something."""
    layer: str = ""
    kind: str = ""
    stored_as: str = ""
    key: Hashable = None
    """Lines with the same key are uses of one tensor, and make one row. None makes a row of its own."""
    is_term: bool = False
    """The tensor only went into the one that was compared, as a BatchNorm's statistics go into a kernel."""

    @staticmethod
    def of(tensor: Tensor | Derived) -> Line:
        return Line(tensor.name, tensor.size, tensor.nbytes, is_matrix(tensor.shape))


class InputGrid(NamedTuple):
    """The calibrated codes that a layer's input is rounded to."""

    peak: float
    """The largest magnitude that they can hold."""
    step: float
    is_padded: bool = False
    """The layer also reads zeros around it, and its quantizer may have been misled by them."""


class Use(NamedTuple):
    """What a graph shows about a tensor, which is asked only if the tensor is not sound."""

    weight: Counterpart | None = None
    """For a bias: the weight of its layer."""
    is_corrigible: bool = False
    """It is the bias of a layer whose weight or input is quantized, so there is an error for it to correct."""
    input_grid: InputGrid | None = None
    """For a bias: that of its layer, if it is known."""
    is_bound: bool = False
    """It is a limit that values are clipped to."""
    masks_scores: bool = False
    """It reaches a Softmax, or another operator to which any very low score is as good as none."""
    doubt: Excuse | None = None


class Stack(NamedTuple):
    """Small weights of one form, along a new first axis. Scales and zero points broadcast to the codes."""

    expected: Array
    codes: Array
    scales: Array
    zeros: Array | None


class Counterpart:
    """One use of a source tensor, beside what the model holds for it, and what has been learnt of the two.

    A model may have millions, so a route can subclass this to lay out the pair only when it is asked for.
    """

    __slots__ = ("_pair", "_verdict", "excuse", "fault", "name", "size")

    def __init__(self, name: str, size: int, pair: WeightPair | None = None) -> None:
        self.name = name
        self.size = size
        self.excuse: Excuse | None = None
        self.fault: Finding | None = None
        """Set if something other than its own values shows it to be wrong."""
        self._pair = pair
        self._verdict: Verdict | None = None

    @classmethod
    def of(cls, pair: WeightPair) -> Self:
        return cls(pair.name, pair.size, pair)

    @property
    def pair(self) -> WeightPair:
        return self._pair or self.lay_out()

    @property
    def verdict(self) -> Verdict:
        """Asking may measure the tensor."""
        if self._verdict is None:
            self._verdict = self.measure()
            release_buffers()
        return self._verdict

    @verdict.setter
    def verdict(self, verdict: Verdict) -> None:
        self._verdict = verdict

    @property
    def is_measured(self) -> bool:
        return self._verdict is not None

    @property
    def has_failed(self) -> bool:
        """Its values were compared already, and are not sound."""
        return self._verdict is not None and self._verdict.differs

    @property
    def is_settled(self) -> bool:
        """Its values were compared already, are sound, and show that they come from this source."""
        return self._verdict is not None and self._verdict.sound and not self._verdict.unanchored

    def hold_to(self, pair: WeightPair, verdict: Verdict | None = None) -> None:
        """Expect other values. A block format's own measurement knows nothing of them, so its codes are judged."""
        self._pair = replace(pair, stored=pair.stored.encoded() or pair.stored)
        self._verdict = verdict

    # What a route may know better.

    def lay_out(self) -> WeightPair:
        raise NotImplementedError

    def measure(self) -> Verdict:
        return decide(self.pair)

    @property
    def is_weight(self) -> bool:
        """It is the matrix or kernel of a layer."""
        return self.pair.is_matrix and not self.pair.kept_its_type

    @property
    def is_matrix(self) -> bool:
        return self.pair.is_matrix

    @property
    def explanation(self) -> str:
        return self.pair.explanation

    @property
    def label(self) -> Label:
        return self.pair.label

    @property
    def is_certain(self) -> bool:
        return self.pair.match is Certainty.CERTAIN

    def use(self) -> Use:
        return Use(doubt=self.pair.doubt)

    def rounded_as_it_runs(self) -> tuple[float | None, WeightPair | None] | None:
        """If the model stores floats and rounds them itself: the SQNR, and if that is low the floats beside codes."""
        return None

    def in_steps(self) -> WeightPair | None:
        """If the model stores floats and rounds them itself: the pair, measured in the steps of that rounding."""
        return None

    def lines(self) -> Sequence[Line]:
        """Give the line of the source tensor, and then those of any further terms."""
        pair = self.pair
        stored = pair.stored
        is_plain = stored.is_float if isinstance(stored, Encoded) else stored.dtype.is_wide_float
        line = Line(
            self.name,
            self.size,
            pair.source_bytes or pair.source_dtype.nbytes(self.size),
            pair.is_matrix,
            stored_bits=pair.stored_bits or 8 * stored.dtype.nbytes(self.size),
            left_float=is_plain and stored.dtype.bits >= pair.source_dtype.bits,
            has_steps=not is_plain,
            layer=pair.label.layer,
            kind=pair.label.kind,
            stored_as=pair.label.scheme or stored.dtype.name,
        )
        return (line,)

    def identity(self) -> Hashable:
        """Equal for two uses that compare the same two tensors in the same way."""
        return self

    def form(self) -> Hashable:
        """Equal for weights that can be stacked, and None for one that cannot."""
        pair = self.pair
        stored = pair.stored
        if not isinstance(stored, Encoded) or stored.scale is None or stored.shape != pair.expected.shape:
            return None
        if pair.magnitude or pair.uncertainty:  # its slack is its own
            return None
        return stored.shape, stored.grid, stored.group, stored.scale_type, stored.zero is None, pair.source_dtype

    def stacked(self, batch: Sequence[Self]) -> Stack:
        """Read weights that have this one's form."""
        pairs = [each.pair for each in batch]
        stored = [pair.stored for pair in pairs if isinstance(pair.stored, Encoded)]
        scales = [each.scale for each in stored if each.scale]
        zeros = [each.zero for each in stored if each.zero]
        expected = stack([pair.expected for pair in pairs])
        return Stack(expected, stack([each.codes for each in stored]), stack(scales), stack(zeros) if zeros else None)


@dataclass(frozen=True, slots=True)
class Unpaired:
    """A tensor that one model has, and that has nothing in the other to be compared with."""

    line: Line
    matters: bool | None
    """Whether the model computes something else for that: an error if so, and unverified if that is not known."""
    reason: str = ""
    hint: str = ""
    rule: Rule | None = None
    """The default is `tensor_missing`. An added tensor names its format's rule to be reported at all."""
    subject: str = ""
    """The default is the line's name."""
    hosts: Sequence[Counterpart] = ()
    """Tensors that an optimizer may have folded it into. If one of them changed throughout, nothing is known."""


@dataclass(frozen=True, kw_only=True)
class Quantizer:
    """What the model tells of the tool that made it. The rounding that it promises is in each pair."""

    rescales: bool = False
    """Its recipe moves factors between layers, as SmoothQuant and AWQ do."""
    rewrite: str = ""
    """How its recipe leaves the weights far from the source's by design."""
    is_calibrated: Callable[[], bool] = bool
    """It rounds activations on fixed ranges, so it has seen data."""
    corrects_biases: bool = True
    """False for a tool that is known never to."""


@dataclass(frozen=True, kw_only=True)
class Correspondence:
    pairs: Sequence[Counterpart] = ()
    absent: Sequence[Unpaired] = ()
    """The source's tensors that have no counterpart, or none that can be read."""
    added: Sequence[Unpaired] = ()
    """The model's tensors that come from none of the source's."""
    sizes: FileSizes
    quantizer: Quantizer = Quantizer()

    links: Callable[[Sequence[Counterpart]], Iterable[Link]] = lambda pairs: ()
    """Which of the pairs can exchange a factor, by the graph or by the architecture."""
    gain_offsets: Callable[[str], tuple[float, ...]] = lambda name: (0.0,)
    """What may be added to a norm's weight to give its gain."""
    feed_forward_widths: Container[int | None] = ()
    """Those that the model's settings declare."""

    findings: Sequence[Finding] = ()
    """Any that concern no single tensor."""
    gap: str | None = None
    """Why the models are not wholly compared, even if every tensor listed here is sound."""
    decode_errors: tuple[type[Exception], ...] = ()
    """What reading a tensor raises if only that tensor is lost."""
