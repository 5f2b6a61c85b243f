"""A whole report in a few lines: its headline, the evidence for it, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from validator.report.facts.weights import WeightsFacts
from validator.report.findings import Finding, Severity, by_rule, total
from validator.report.names import SHARD_MISSING_ID
from validator.report.words import plural

if TYPE_CHECKING:
    from validator.report.types import ModelReport, Report

WEIGHTS_NOT_CHECKED = "weights not checked"


def headline(report: Report) -> str:
    text = _count_models(_distinct_models(report))
    merge_findings = [found for model in report.models if model.is_placeholder for found in model.findings]
    missing = total(found for found in merge_findings if found.rule == SHARD_MISSING_ID)
    if missing:
        text = f"{plural(missing, 'shard')} missing; of the rest, {text}"
    elif merge_findings:
        text = f"the shards do not fit together; of those reported, {text}"
    if report.shard:
        index, count = report.shard
        text += f" (shard {index} of {count})"
    return text


def _distinct_models(report: Report) -> list[ModelReport]:
    """List each model once, though a merge that lacks a part keeps an entry for each other part. A failed one wins."""
    whole = []
    by_pair: dict[tuple[str, str | None], ModelReport] = {}
    for model in report.models:
        facts = model.facts(WeightsFacts)
        if facts is None or facts.part is None:
            whole.append(model)
        elif model.ok:
            by_pair.setdefault((model.quantized, model.source), model)
        else:
            by_pair[model.quantized, model.source] = model
    return [model for model in (*whole, *by_pair.values()) if not model.is_placeholder]


def _count_models(models: Sequence[ModelReport]) -> str:
    """A well-formed float file has passed no check of quantization, so it is counted apart."""
    counted = [model for model in models if not (model.is_float and model.ok)]
    float_count = len(models) - len(counted)
    if not models:
        return "no models were checked"
    if not counted:
        return f"no quantized models were checked, only {plural(float_count, 'float file')}"
    text = _count_verdicts(counted)
    if float_count:
        text += f"; {plural(float_count, 'float file')} not counted"
    return text


def _count_verdicts(models: Sequence[ModelReport]) -> str:
    """A model that was checked only in part has not passed."""
    failed = sum(not model.ok for model in models)
    unchecked = sum(model.weights_not_checked for model in models)
    partial = sum(model.ok and model.incomplete and not model.weights_not_checked for model in models)
    passed = len(models) - unchecked - partial
    phrases = []
    if failed or passed:
        phrases.append(f"{failed or passed} of {len(models)} models {'failed' if failed else 'passed'}")
    for count, phrase in ((partial, "{} only partly checked"), (unchecked, WEIGHTS_NOT_CHECKED + " in {}")):
        if count:
            phrases.append(phrase.format(count if phrases else f"{count} of {len(models)} models"))
    return ", ".join(phrases)


def evidence(models: Sequence[ModelReport]) -> Iterator[str]:
    """Say what was found, then what was left undone, then what passed."""
    for model, group in _faults(models):
        first = group[0]
        place = first.subject
        if others := total(group) - 1:
            place += f" (and {others} more)"
        yield f"{model.quantized}: {first.severity} {first.rule} at {place}: {first.message}"
    for model in models:
        for step in model.steps:
            if step.incomplete:
                yield f"{model.quantized}: {step.step} is incomplete: {step.reason}"
    for model in models:
        if model.ok:
            passed = [step.step for step in model.steps if step.ok and not step.incomplete]
            yield f"{model.quantized}: passed {', '.join(passed)}"


def next_actions(models: Sequence[ModelReport]) -> Iterator[str]:
    for _, group in _faults(models):
        yield group[0].hint
    for model in models:
        for step in model.steps:
            if step.incomplete and model.ok:
                yield f"Check again once this no longer holds: {step.reason}."


def _faults(models: Sequence[ModelReport]) -> Iterator[tuple[ModelReport, list[Finding]]]:
    """Group each model's errors by rule, and then each model's warnings."""
    for severity in (Severity.ERROR, Severity.WARNING):
        for model in models:
            for group in by_rule(model.findings, severity):
                yield model, group
