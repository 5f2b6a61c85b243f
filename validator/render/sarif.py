"""SARIF 2.1.0, with the parts that GitHub's code scanning requires."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from validator.render.escape import MAX_NAME, printable
from validator.report import Finding, ModelReport, Report, Rule, Severity, and_more
from validator.version import __version__

SCHEMA_URI = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# GitHub refuses a run with more results. Errors come first, so what is cut is the least serious.
MAX_RESULTS = 25_000


def sarif(report: Report, rules: Mapping[str, Rule]) -> dict[str, Any]:
    """Make a result of each error and warning. A note is none, or a sound model would get an alert."""
    faults = [*_of_severity(report, Severity.ERROR), *_of_severity(report, Severity.WARNING)][:MAX_RESULTS]
    used = {finding.rule: rules.get(finding.rule) or _foreign(finding) for _, finding in faults}
    indexes = {rule: index for index, rule in enumerate(sorted(used))}
    seen: Counter[str] = Counter()
    results = []
    for model, finding in faults:
        identity = _identity(model, finding)
        seen[identity] += 1
        results.append(_result(model, finding, indexes[finding.rule], f"{identity}:{seen[identity]}"))
    notifications = [*_undone(report), *_notes(report)][:MAX_RESULTS]
    driver = {"name": "quantvet", "semanticVersion": __version__, "rules": [_rule(used[rule]) for rule in indexes]}
    run = {
        "tool": {"driver": driver},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    return {"$schema": SCHEMA_URI, "version": "2.1.0", "runs": [run]}


def _of_severity(report: Report, severity: Severity) -> Iterator[tuple[ModelReport, Finding]]:
    for model in report.models:
        yield from ((model, finding) for finding in model.findings if finding.severity is severity)


def _identity(model: ModelReport, finding: Finding) -> str:
    """A model has no lines to hash. An alert stays the same one while its model, rule and subject do."""
    return hashlib.sha256(ascii((model.quantized, finding.rule, finding.subject)).encode()).hexdigest()[:16]


def _foreign(finding: Finding) -> Rule:
    """A saved report may come from a version with other rules."""
    why = "This version of quantvet does not know the rule."
    return Rule(finding.rule, finding.severity, finding.rule.replace("_", " "), why, "See the message.")


def _rule(rule: Rule) -> dict[str, Any]:
    return {
        "id": rule.id,
        "name": rule.id.title().replace("_", ""),
        "shortDescription": {"text": rule.summary},
        "fullDescription": {"text": rule.why},
        "help": {"text": f"{rule.why} {rule.fix}", "markdown": f"{rule.why}\n\n**Fix:** {rule.fix}"},
        "defaultConfiguration": {"level": rule.severity.value},
    }


def _message(text: str) -> dict[str, str]:
    """In SARIF's plain text, brackets make a link (3.11.6) and braces a placeholder (3.11.5)."""
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")}


def _uri(path: str) -> str:
    quoted = quote(path, errors="backslashreplace")
    if re.match(r"[A-Za-z]:/", path):
        return f"file:///{path[:2]}{quoted[4:]}"
    if path.startswith("/"):
        return f"file:///{quoted.lstrip('/')}"
    return quoted


def _result(model: ModelReport, finding: Finding, index: int, fingerprint: str) -> dict[str, Any]:
    subject = printable(finding.subject, MAX_NAME)
    problem = printable(finding.message).rstrip(".")
    text = f"{and_more(subject, len(finding.also))}: {problem}. {printable(finding.hint)}"
    # With a `region`, upload-sarif hashes the whole model in JavaScript (codeql-action, src/fingerprints.ts).
    place = {"artifactLocation": {"uri": _uri(model.quantized)}}
    return {
        "ruleId": finding.rule,
        "ruleIndex": index,
        "level": finding.severity.value,
        "message": _message(text),
        "locations": [{"physicalLocation": place, "logicalLocations": [{"name": subject}]}],
        "partialFingerprints": {"primaryLocationLineHash": fingerprint},
    }


def _undone(report: Report) -> Iterator[dict[str, Any]]:
    for model in report.models:
        for step in model.steps:
            if step.incomplete:
                text = printable(f"{model.quantized}: {step.step} is incomplete: {step.reason}")
                yield {"level": "warning", "message": _message(text)}


def _notes(report: Report) -> Iterator[dict[str, Any]]:
    for model, note in _of_severity(report, Severity.NOTE):
        text = printable(f"{model.quantized}: {note.rule} at {note.subject}: {note.message}")
        yield {"level": "note", "message": _message(text)}
