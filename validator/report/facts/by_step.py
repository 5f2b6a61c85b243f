"""Which class holds the facts of which step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from validator.report.facts.auxiliary import AuxiliaryFacts
from validator.report.facts.fuzzy import FuzzyFacts
from validator.report.facts.graph import GraphFacts
from validator.report.facts.integrity import IntegrityFacts
from validator.report.facts.invariants import InvariantsFacts
from validator.report.facts.md5 import Md5Facts
from validator.report.facts.metadata import MetadataFacts
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.record import Facts
from validator.report.facts.target import TargetFacts
from validator.report.facts.weights import WeightsFacts
from validator.report.names import StepName

FACTS_BY_STEP: dict[str, type[Facts]] = {
    StepName.INTEGRITY: IntegrityFacts,
    StepName.FUZZY: FuzzyFacts,
    StepName.AUXILIARY: AuxiliaryFacts,
    StepName.METADATA: MetadataFacts,
    StepName.MD5: Md5Facts,
    StepName.INVARIANTS: InvariantsFacts,
    StepName.WEIGHTS: WeightsFacts,
    StepName.GRAPH: GraphFacts,
    StepName.TARGET: TargetFacts,
    StepName.OUTPUTS: OutputsFacts,
}


def read_facts(step: str, saved: Mapping[str, Any]) -> Facts:
    """Type the facts that a saved report gives for a step, which may be one that this version does not know."""
    has_own_facts = any(key != "ignored_findings" for key in saved)
    kind = FACTS_BY_STEP.get(step, Facts) if has_own_facts else Facts
    return kind.from_plain(saved)
