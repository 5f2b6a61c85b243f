"""What one file can show about itself, in any format: constant weights, and a name that its contents contradict."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from validator.report import Finding, Severity, first_few
from validator.rules.contents import NAME_CONTRADICTS_CONTENTS, WEIGHTS_CONSTANT
from validator.tensors.lazy import Array, Shape

# Values. The coarsest codes have one bit, so this many learned values agree by chance once in 2**63 matrices.
MIN_MATRIX_SIZE = 64
# Values read first. A learned matrix differs within them, so a sound model costs one small read a matrix.
FIRST_READ = 256
# Values read at a time after that.
LATER_READS = 2**20
# Weights that are looked at if there is a source. A fault that strikes most of a model strikes most of these.
SAMPLED = 64

Item = TypeVar("Item")

_ADAPTER = re.compile("lora|adapter", re.IGNORECASE)


class Matrix(NamedTuple):
    """A stored weight, as the test for constant weights reads it."""

    name: str
    shape: Shape
    read: Callable[[int, int], Array]
    """Gives the elements from `start` to `stop`: codes where they lie apart from their scales, else values."""
    length: int | None = None
    """How many elements `read` offers, if that is not the number of values, as for packed codes or whole blocks."""
    may_be_constant: bool = False
    """The format knows a sound reason, such as an averaging kernel. Adapters are also told by their name."""


def is_constant(read: Callable[[int, int], Array], length: int) -> bool:
    """Tell whether all elements are equal, reading no further than the first that differs. NaN equals nothing."""
    head = read(0, min(FIRST_READ, length))
    first = head.flat[0]
    if not np.all(head == first):
        return False
    starts = range(FIRST_READ, length, LATER_READS)
    return all(np.all(read(start, min(start + LATER_READS, length)) == first) for start in starts)


def spread(weights: Sequence[Item], *, has_source: bool) -> Sequence[Item]:
    """Choose the weights to look at: all, or some from all over the model if the weights step will read the rest."""
    return weights[:: -(-len(weights) // SAMPLED) or 1] if has_source else weights


def constant_weights(weights: Iterable[Matrix], *, has_source: bool = False) -> Iterator[Finding]:
    """Report the matrices that hold one value throughout. Vectors and tiny tensors are passed over.

    Give it the quantized weights, or the float ones if there are none. A source tells whether a few matrices are
    meant to be constant, but no source makes a model of them sound.
    """
    matrices = [weight for weight in weights if _should_vary(weight)]
    constant = [matrix for matrix in matrices if is_constant(matrix.read, matrix.length or prod(matrix.shape))]
    if not constant:
        return
    share = sum(prod(matrix.shape) for matrix in constant) / sum(prod(matrix.shape) for matrix in matrices)
    if has_source and share <= 1 / 2:
        return
    names = [matrix.name for matrix in constant]
    message = (
        f"{len(constant):,} of {len(matrices):,} {'sampled' if has_source else 'weight'} matrices, "
        f"with {share:.0%} of their values, hold one value throughout: {first_few(names)}"
    )
    severity = Severity.ERROR if share > 1 / 2 else Severity.WARNING
    yield WEIGHTS_CONSTANT.at(names[0], message, severity=severity, related=names)


def _should_vary(weight: Matrix) -> bool:
    if weight.may_be_constant or _ADAPTER.search(weight.name):
        return False
    long_axes = sum(size > 1 for size in weight.shape)
    return long_axes >= 2 and prod(weight.shape) >= MIN_MATRIX_SIZE


class Storage(NamedTuple):
    """How weights are stored, as far as names tell it."""

    bits: int
    is_float: bool | None = None
    """None if it is not said, as in `q4`, or if either word would do, as for a code book."""

    def agrees_with(self, other: Storage) -> bool:
        kinds = {self.is_float, other.is_float} - {None}
        return self.bits == other.bits and len(kinds) <= 1


_WORD = "(?<![a-z0-9])(?:{})(?![a-z0-9])"
_CLAIMS = (
    (re.compile(_WORD.format(r"q?u?int([2-8])")), False),
    (re.compile(_WORD.format(r"(?:mx|nv)?fp([468])|(?:b?f|fp|b?float)(16)")), True),
    (re.compile(_WORD.format(r"i?q([2-8])(?:f16)?|(?:bnb|nf)(4)|([2-8])-?bits?|(?:a\d\d?)?w([2-8])(?:a\d\d?)?")), None),
)


def _narrowest_claim(name: str) -> tuple[str, Storage] | None:
    """Find the word of a name that gives the weights' type. A wider one, as in `int4_fp16`, is that of the rest."""
    claims = [
        (word.group(), Storage(int(word.group(word.lastindex or 0)), is_float))
        for pattern, is_float in _CLAIMS
        for word in pattern.finditer(name.lower())
    ]
    return min(claims, key=lambda claim: claim[1].bits, default=None)


def name_contradicted(subject: str, name: str, stored: Collection[Storage], scheme: str) -> Iterator[Finding]:
    """Report a file or folder name that claims a type in which no weight is stored. `scheme` says what it holds."""
    claim = _narrowest_claim(name)
    if claim is None or not stored:
        return
    word, claimed = claim
    if not any(map(claimed.agrees_with, stored)):
        yield NAME_CONTRADICTS_CONTENTS.at(subject, f"the name says {word}, but the weights are {scheme}")
