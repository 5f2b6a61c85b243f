"""The facts of the `weights` step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import field

from validator.report.facts.record import Facts, Record, nullable, record

# The verdicts of a tensor that a report treats apart.
WRONG = "wrong"
UNVERIFIED = "unverified"
REMOVED = "removed"


@record
class ClassTotal(Record):
    count: int = 0
    bytes: int = 0


@record
class WorstLayer(Record):
    """The tensors that share a name pattern, and the one of them with the lowest SQNR."""

    pattern: str = ""
    count: int = 1
    worst: str = ""
    sqnr_db: float | None = nullable()
    max_steps: float | None = nullable()


@record
class UnverifiedTensor(Record):
    name: str = ""
    bytes: int = 0
    reason: str = ""


@record
class ErrorMap(Record):
    """Where a failed tensor's error lies: the tensor as a matrix, cut into a grid of at most 32 by 32 cells."""

    shape: tuple[int, ...] = ()
    """Of the tensor. The grid's columns span its last axis, and the rows all other axes."""
    cells: tuple[tuple[float | None, ...], ...] = ()
    """Row by row, each cell's RMS error over the RMS of the whole source tensor; None if it is not finite."""
    worst: tuple[int, ...] | None = None
    """The row and column, in that matrix, of the value that the finding names."""
    is_local: bool | None = None
    """The fault is in a few places, and the other cells hold only rounding noise."""


@record
class TensorRow(Record):
    """One float tensor of the source, and what became of it."""

    name: str = ""
    layer: str | None = None
    """The node or module path that uses it, where that says more than its name."""
    kind: str | None = None
    """The operator that uses it, such as `MatMul`, in a format that has operators."""
    verdict: str = ""
    """One of the keys of `WeightsFacts.classes`."""
    detail: str | None = None
    """How it was explained, or why it is unverified."""
    stored_as: str | None = None
    """The counterpart's type, such as `int8` or `Q4_K`."""
    elements: int = 0
    source_bytes: int = 0
    stored_bits: float = 0
    """What the counterpart takes, with its scales and zero points."""
    is_matrix: bool = True
    left_float: bool = False
    exact: bool = False
    sqnr_db: float | None = None
    weighted_sqnr_db: float | None = None
    """With each column weighted by the importance matrix that was given."""
    max_steps: float | None = None
    error_map: ErrorMap | None = None
    position: int | None = None
    """Only in a part of a split run: the row's index in the report of an unsplit one."""

    def urgency(self) -> tuple[int, float]:
        """A sort key: wrong tensors, unverified ones, measured matrices, and the rest; each by SQNR."""
        if self.verdict in (WRONG, UNVERIFIED):
            return int(self.verdict == UNVERIFIED), -math.inf if self.sqnr_db is None else self.sqnr_db
        if self.sqnr_db is None:
            return 4, 0
        return 2 if self.is_matrix else 3, self.sqnr_db


@record
class SavedOverride(Record):
    rule: str = ""
    severity: str | None = nullable()
    subjects: tuple[str, ...] = ()


@record
class WeightsPart(Record):
    """Which share of the tensors a run judged, and the settings that a merge needs to judge their coverage."""

    index: int = 1
    count: int = 1
    min_verified_fraction: float | None = None
    strict: bool = False
    overrides: tuple[SavedOverride, ...] = ()


@record
class BlockCounts(Record):
    total: int = 0
    bad: int = 0
    bad_share: float = 0.0
    compared: int = 0
    differing: int = 0
    differing_share: float = 0.0
    differing_bits: int = 0
    differing_bits_share: float = 0.0


@record
class WorstBlock(Record):
    index: int = 0
    error_ratio: float | None = nullable()
    stored: str = ""
    """Its bytes in hexadecimal, as is `reference`."""
    reference: str | None = nullable()


@record
class DifferingTensor(BlockCounts):
    """A GGUF tensor with blocks that are bad, or that the reference encoder writes otherwise."""

    name: str = ""
    type: str = ""
    reference: str | None = nullable()
    rows: int = 0
    rows_compared: int = 0
    worst_block: WorstBlock | None = nullable()

    # Only in a part of a split run, which lists all its tensors
    compared_bits: int | None = None
    sound: bool | None = None


@record
class WeightsFacts(Facts):
    verified_fraction: float | None = nullable()
    """The share of the source's float weight bytes whose counterpart was read and judged."""
    classes: Mapping[str, ClassTotal] = field(default_factory=dict)
    explained: Mapping[str, int] = field(default_factory=dict)
    exactly_rounded: int = 0
    float_fraction: float | None = nullable()
    bits_per_weight: float | None = nullable()
    sqnr_db: float | None = None
    """Of all measured weight matrices together."""
    weighted_sqnr_db: float | None = None
    """The same by the importance matrix that was given, in the matrices that it covers."""
    source_bytes: int = 0
    quantized_bytes: int = 0
    worst_layers: tuple[WorstLayer, ...] = ()
    unverified: tuple[UnverifiedTensor, ...] = ()

    # GGUF
    blocks: BlockCounts | None = None
    rows: int | None = None
    rows_compared: int | None = None
    differing_tensors: tuple[DifferingTensor, ...] | None = None

    part: WeightsPart | None = None
    """Set if only a share of the tensors was judged. All other figures then describe that share."""
    tensors: tuple[TensorRow, ...] | None = None

    def count_of(self, verdict: str) -> int:
        return self.classes.get(verdict, ClassTotal()).count
