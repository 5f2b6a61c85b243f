"""Step 3, as far as it is the same for every format: its result, from the findings."""

from __future__ import annotations

from collections.abc import Iterable

from validator.report import Finding, Severity, StepName, StepResult, first_few
from validator.report.facts.metadata import MetadataFacts
from validator.rules.settings import SETTING_NOT_ACCOUNTED_FOR
from validator.settings import Pair

MAX_LISTED_MISMATCHES = 50


def unaccounted(findings: Iterable[Finding]) -> str | None:
    """Give the reason for which a step with these findings is incomplete, if it is."""
    subjects = list(dict.fromkeys(each.subject for each in findings if each.rule == SETTING_NOT_ACCOUNTED_FOR.id))
    return f"not every setting is accounted for: see {first_few(subjects, 3)}" if subjects else None


def metadata_result(pair: Pair, findings: Iterable[Finding], undone: str | None = None) -> StepResult:
    """Make the step's result. `undone` says what could not be compared, if anything."""
    found = tuple(findings)
    undone = undone or unaccounted(found)
    mismatches = [finding.message for finding in found if finding.severity is Severity.ERROR]
    facts = MetadataFacts(
        source_model_path=pair.source.as_posix() if pair.source else None,
        quantized_model_path=pair.quantized.as_posix(),
        mismatches=tuple(mismatches[:MAX_LISTED_MISMATCHES]),
        mismatch_count=len(mismatches),
    )
    return StepResult(StepName.METADATA, found, facts, undone, incomplete=undone is not None)
