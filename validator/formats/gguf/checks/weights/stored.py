"""A GGUF tensor as the shared judge takes it. It measures itself, and leaves the decision to the judge."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.views import as_encoded
from validator.formats.gguf.checks.weights import wording
from validator.formats.gguf.checks.weights.copies import describe_change
from validator.formats.gguf.checks.weights.faults import Fault, find_fault, is_reproduced
from validator.formats.gguf.evidence.flaws import Flaw, Uncertainty
from validator.formats.gguf.evidence.measure import Measurement, measure, probe
from validator.formats.gguf.evidence.plan import Plan
from validator.formats.gguf.expected import Expectation
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Lazy, Shape, boxes
from validator.weights.causes import Cause
from validator.weights.pair import BlockEvidence, WeightPair

MOVED_CODES = Flaw.FAR | Flaw.NOT_NEAREST


@dataclass(frozen=True, kw_only=True)
class MeasuredEvidence(BlockEvidence):
    measurement: Measurement
    fault: Fault | None


@dataclass(frozen=True)
class _Stored:
    tensor: TensorInfo
    expectation: Expectation

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.type.dtype

    def values(self) -> Lazy:
        return codecs.values_of(self.tensor)

    def encoded(self) -> Encoded | None:
        if self.tensor.type.is_quantized:
            return as_encoded(self.tensor)
        return Encoded.plain(self.tensor.data)


@dataclass(frozen=True)
class Copy(_Stored):
    """A tensor whose type holds its source exactly."""

    def measure(self, pair: WeightPair) -> BlockEvidence:
        change = describe_change(self.tensor, self.expectation)
        blocks = self.tensor.block_count
        if change is None:
            return BlockEvidence(signal=0, noise=0, blocks=blocks, identical=True)
        return BlockEvidence(signal=0, noise=0, blocks=blocks, damaged=change.blocks, description=change.description)


@dataclass(frozen=True)
class Encoding(_Stored):
    """A tensor that was quantized, or cast to another float type."""

    plan: Plan
    may_be_tuned: bool
    """Something other than llama.cpp's encoders may have chosen the file's codes."""

    def measure(self, pair: WeightPair) -> MeasuredEvidence:
        made_from = ""
        if pair.expected is self.expectation.values:
            _, *other_sources = self.expectation.encoder_inputs(self.tensor.type)
            measurement = measure(self.plan, other_sources)
            if find_fault(measurement) or (self.plan.can_reproduce and not is_reproduced(measurement)):
                measurement, made_from = self._as_requantized(measurement) or (measurement, "")
        else:
            measurement = measure(_plan_for(self.plan, pair))
        tally = measurement.tally
        fault = find_fault(measurement)
        evidence = MeasuredEvidence(
            measurement=measurement,
            fault=fault,
            signal=tally.signal,
            noise=tally.error,
            blocks=tally.blocks,
            reproduced=is_reproduced(measurement),
            exact=tally.equals_reference,
            made_from=made_from,
            description=wording.describe_ruin(self.tensor.type, tally),
            hint=wording.GIVE_MORE_BITS,
        )
        if fault:
            return self._with_fault(evidence, fault)
        if tally.unjudged_blocks:
            return replace(evidence, unjudged=f"the source of {tally.unjudged_blocks:,} blocks is not finite")
        return evidence

    def _as_requantized(self, direct: Measurement) -> tuple[Measurement, str] | None:
        """Find a finer type whose rounding of the source the tensor is a faultless encoding of, and nearer to.

        Rounding makes values tie, which hides flaws in the order of codes. Only the true type also lessens the error.
        """
        if self.plan.layout is None or not self.plan.layout.levels:
            return None
        worst = direct.tally.worst_of(direct.flaws_that_count)
        row = worst.index // self.plan.blocks_per_row if worst else 0  # where damage would show again
        for values, name in self.expectation.requantized(self.tensor.type, finer=True).items():
            plan = replace(self.plan, source=values)
            sample = probe(plan, row)
            if find_fault(sample) or not (find_fault(direct) or is_reproduced(sample)):
                continue
            found = measure(plan)
            if not find_fault(found) and found.tally.error < direct.tally.error:
                return found, name
        return None

    def _with_fault(self, evidence: MeasuredEvidence, fault: Fault) -> MeasuredEvidence:
        evidence = replace(evidence, description=fault.description, doubt=fault.doubt, hint=fault.hint)
        if fault.worst:
            evidence = replace(evidence, worst_value=fault.worst.index * len(fault.worst.source) + fault.worst.furthest)
        if not fault.bad_blocks:
            return replace(evidence, cause=Cause.UNKNOWN)
        # The judge weighs moved codes as it does in any format. Other flaws it takes as they are.
        if not self.may_be_tuned and fault.flaws != Flaw.NOT_NEAREST:
            return replace(evidence, damaged=fault.bad_blocks)
        tally = evidence.measurement.tally
        moved = tally.count(MOVED_CODES)
        damaged = fault.bad_blocks - moved
        if moved and self.may_be_tuned and not evidence.reproduced:
            # Where a refitted scale could excuse it, a moved code is no defect. It still shows how far tuning reaches.
            moved = tally.count(MOVED_CODES | Flaw.OFF_REFERENCE)
        return replace(evidence, not_nearest=moved, far=tally.count(Flaw.FAR), damaged=damaged)


def _plan_for(plan: Plan, pair: WeightPair) -> Plan:
    """Expect rescaled or padded values of a type that has no codes for the judge to measure."""
    relative, absolute = plan.uncertainty.relative, plan.uncertainty.absolute
    if pair.uncertainty:
        box = next(boxes(pair.expected.shape))
        relative += float(np.nanmax(pair.uncertainty.full(box) / np.abs(pair.expected.full(box)), initial=0))
    return replace(plan, source=pair.expected, uncertainty=Uncertainty(relative, absolute))
