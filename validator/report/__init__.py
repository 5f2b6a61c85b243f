"""What a check says, and its saved form."""

from validator.report.findings import Finding, Rule, Severity, by_rule, total
from validator.report.json_v1_writer import SCHEMA, strict_json
from validator.report.names import MERGE_STEP, StepName
from validator.report.types import Change, Comparison, ModelReport, Origin, Report, StepResult
from validator.report.words import and_more, first_few, plural

__all__ = [
    "MERGE_STEP",
    "SCHEMA",
    "Change",
    "Comparison",
    "Finding",
    "ModelReport",
    "Origin",
    "Report",
    "Rule",
    "Severity",
    "StepName",
    "StepResult",
    "and_more",
    "by_rule",
    "first_few",
    "plural",
    "strict_json",
    "total",
]
