"""A GGUF tensor as the shared judge takes it. It measures itself, and leaves the decision to the judge."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.views import as_encoded
from validator.formats.gguf.checks.weights.copies import compare_copy
from validator.formats.gguf.checks.weights.faults import MeasuredEvidence, evidence_of
from validator.formats.gguf.evidence.flaws import Uncertainty
from validator.formats.gguf.evidence.measure import Measurement, measure, probe
from validator.formats.gguf.evidence.plan import Plan
from validator.formats.gguf.expected import Expectation
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.tensors.dtypes import DType
from validator.tensors.encoded import Encoded
from validator.tensors.lazy import Lazy, Shape, boxes
from validator.weights.pair import BlockEvidence, WeightPair


@dataclass(frozen=True)
class Blocks:
    tensor: TensorInfo
    expectation: Expectation
    plan: Plan | None
    """None if the tensor's type holds its source exactly."""
    may_be_tuned: bool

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

    def measure(self, pair: WeightPair) -> BlockEvidence:
        if self.plan is None:
            return compare_copy(self.tensor, self.expectation)
        if pair.expected is not self.expectation.values:
            return self._evidence(measure(_plan_for(self.plan, pair)))
        _, *other_sources = self.expectation.encoder_inputs(self.tensor.type)
        direct = self._evidence(measure(self.plan, other_sources))
        if direct.is_faulty or (self.plan.can_reproduce and not direct.reproduced):
            return self._as_requantized(self.plan, direct) or direct
        return direct

    def _evidence(self, measurement: Measurement) -> MeasuredEvidence:
        return evidence_of(measurement, may_be_tuned=self.may_be_tuned)

    def _as_requantized(self, plan: Plan, direct: MeasuredEvidence) -> MeasuredEvidence | None:
        """Find a finer type whose rounding of the source the tensor is a faultless encoding of, and nearer to.

        Rounding makes values tie, which hides flaws in the order of codes. Only the true type also lessens the error.
        """
        if plan.layout is None or not plan.layout.levels:
            return None
        worst = direct.measurement.tally.worst_of(direct.measurement.flaws_that_count)
        row = worst.index // plan.blocks_per_row if worst else 0  # where damage would show again
        for values, name in self.expectation.requantized(self.tensor.type, finer=True).items():
            other = replace(plan, source=values)
            sample = self._evidence(probe(other, row))
            if not sample.is_faulty and (direct.is_faulty or sample.reproduced):
                found = self._evidence(measure(other))
                if not found.is_faulty and found.noise < direct.noise:
                    return replace(found, made_from=name)
        return None


def _plan_for(plan: Plan, pair: WeightPair) -> Plan:
    """Expect rescaled or padded values of a type that has no codes for the judge to measure."""
    relative, absolute = plan.uncertainty.relative, plan.uncertainty.absolute
    if pair.uncertainty:
        box = next(boxes(pair.expected.shape))
        relative += float(np.nanmax(pair.uncertainty.full(box) / np.abs(pair.expected.full(box)), initial=0))
    return replace(plan, source=pair.expected, uncertainty=Uncertainty(relative, absolute))
