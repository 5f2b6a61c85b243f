"""What a check says, and its saved form."""

from validator.report.names import MERGE_STEP, StepName
from validator.report.types import (
    SCHEMA,
    Change,
    Comparison,
    Finding,
    ModelReport,
    Report,
    Rule,
    Severity,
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
