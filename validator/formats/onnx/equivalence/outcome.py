"""What a comparison finds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from validator.formats.onnx.equivalence.closeness import Mismatch
from validator.formats.onnx.equivalence.terms import Term
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph.ranges import Clamp, Range
from validator.formats.onnx.schemes.site import Site
from validator.tensors.lazy import Shape


class OtherShape(NamedTuple):
    found: Shape
    expected: Shape


class Misfit(NamedTuple):
    """A node of the quantized model cannot run on inputs that the source takes."""

    node: Node | None
    reason: str


Counterexample = Mismatch | OtherShape | Misfit


class InputChange(NamedTuple):
    found: Term | None
    expected: Term | None
    bypassed: tuple[Term, ...] = ()
    """The source's terms between the two, if the quantized model reads an earlier value of the same path."""


@dataclass(frozen=True)
class Place:
    """A term of the quantized model that should equal a term of the source, and is not known to."""

    found: Term
    expected: Term
    changed_inputs: tuple[InputChange, ...]
    has_exchanged_inputs: bool
    found_region: tuple[Term, ...]
    expected_region: tuple[Term, ...]
    """What each side computes from the last values that the two have in common, the term itself last."""
    output: str | None = None
    """The name of the graph output, if the place is one and no node of the quantized model is at fault."""


class RemovedClamp(NamedTuple):
    """A Relu or Clip of the source, and the quantization that lets through what it cut, if there is one."""

    clamp: Term
    bounds: Clamp
    site: Site | None
    range: Range | None


class Difference(NamedTuple):
    place: Place
    evidence: Counterexample | RemovedClamp


class StaleRange(NamedTuple):
    """Arithmetic that the source lacks, before a rounding whose range was not moved with the values."""

    cause: Term
    site: Site
    reference: Site
    """It rounds the same values where they are still, or again, the source's."""
    found: Clamp
    expected: Clamp
    """The range of `site`, and that of `reference` in the same units."""


class Gap(NamedTuple):
    """A part of the source that was shown neither equal nor different."""

    terms: frozenset[Term]
    reason: str
    place: Place | None = None
    wanted_sizes: Shape | None = None
    """If the source itself does not take the sizes that the trial chose: any that the failing node insists on."""


class Approximation(NamedTuple):
    term: Term
    description: str


@dataclass(frozen=True)
class Outcome:
    differences: tuple[Difference, ...] = ()
    gaps: tuple[Gap, ...] = ()
    approximations: tuple[Approximation, ...] = ()
    stale_ranges: tuple[StaleRange, ...] = ()
    evaluated: bool = False
    """The structure alone did not settle it."""
