"""Step 2 against a checkpoint. A converter changes every tensor's bytes, so it asks only whether one stayed float."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from validator.report import StepName, StepResult
from validator.report.facts.md5 import Md5Facts
from validator.rules import md5 as rules
from validator.settings import QuantConfig
from validator.steps.md5 import Mismatch, unmatched

NOT_HASHED = "a conversion changes the bytes, so nothing was hashed; the weights step compares the values"


@dataclass(frozen=True)
class Excluded:
    """A tensor of the model that a rule of the quant config covers."""

    name: str
    is_quantized: bool


def check_stayed_float(covered: Mapping[str, Sequence[Excluded]], config: QuantConfig) -> StepResult:
    """Make the step's result from the tensors that each rule covers."""
    excluded = dict.fromkeys(each for group in covered.values() for each in group)
    unused_rules = [rule for rule, group in covered.items() if not group]
    mismatches = [
        Mismatch(each.name, "header_mismatch", rules.EXCLUDED_TENSOR_QUANTIZED.at(each.name, "it is stored quantized"))
        for each in excluded
        if each.is_quantized
    ]
    facts = Md5Facts(
        candidate_count=len(excluded),
        max_samples=config.max_samples,
        exclude_patterns=(*config.exclude, *config.nodes_to_exclude),
        mismatches=tuple(mismatch.fact for mismatch in mismatches),
    )
    findings = (*unmatched(unused_rules, bool(excluded)), *(mismatch.finding for mismatch in mismatches))
    return StepResult(StepName.MD5, findings, facts, NOT_HASHED)
