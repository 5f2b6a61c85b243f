"""What a check says, and its saved form."""

from validator.report.types import (
    MERGE_STEP,
    SCHEMA,
    Change,
    Comparison,
    Finding,
    ModelReport,
    Report,
    Rule,
    Severity,
    StepName,
    StepResult,
    by_rule,
    plural,
    strict_json,
    total,
)

__all__ = [
    "MERGE_STEP",
    "SCHEMA",
    "Change",
    "Comparison",
    "Finding",
    "ModelReport",
    "Report",
    "Rule",
    "Severity",
    "StepName",
    "StepResult",
    "by_rule",
    "plural",
    "strict_json",
    "total",
]
