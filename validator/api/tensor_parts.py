"""Joins the runs that each judged a part of one model's tensors into the report of an unsplit run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from validator.report import Finding, ModelReport, Report, Severity, StepName, StepResult
from validator.report.facts.weights import TensorRow, WeightsFacts, WeightsPart
from validator.report.json_v1_reader import MAX_SHARDS
from validator.rules.reports import SHARDS_DISAGREE
from validator.rules.weights import WEIGHT_SQNR_LOW
from validator.saved.merge import missing_shards, placeholder
from validator.settings import Override, Settings
from validator.severities import settle
from validator.weights.summary import FileSizes, reason_of_part, summarize


class _Part(NamedTuple):
    model: ModelReport
    step: StepResult
    facts: WeightsFacts
    share: WeightsPart

    @classmethod
    def of(cls, model: ModelReport) -> _Part | None:
        step = model.step(StepName.WEIGHTS)
        facts = model.facts(WeightsFacts)
        if step is None or facts is None or facts.part is None:
            return None
        return cls(model, step, facts, facts.part)


def join_parts(report: Report) -> Report:
    """Put one entry in the place of each model's parts. Parts that leave a gap stay as they are, and fail."""
    groups: list[list[_Part] | ModelReport] = []
    by_pair: dict[tuple[str, str | None], list[_Part]] = {}
    for model in report.models:
        part = _Part.of(model)
        if part is None:
            groups.append(model)
            continue
        parts = by_pair.setdefault((model.quantized, model.source), [])
        if not parts:
            groups.append(parts)
        parts.append(part)

    models: list[ModelReport] = []
    for group in groups:
        if isinstance(group, ModelReport):
            models.append(group)
            continue
        group.sort(key=lambda part: part.share.index)
        if gap := _gap(group):
            models += [*(part.model for part in group), placeholder("(parts that do not add up)", gap)]
        else:
            models.append(_join(group))
    return replace(report, models=tuple(models))


def _gap(parts: Sequence[_Part]) -> Finding | None:
    """Say why these are not all the parts of one run, each once."""
    path = parts[0].model.quantized
    if not _are_of_one_run(parts):
        return SHARDS_DISAGREE.at(
            path, "its parts come from different files, settings or versions, or one has two results"
        )
    count = parts[0].share.count
    reported = {part.share.index for part in parts}
    missing = [f"part {index}/{count} of {path}" for index in range(1, count + 1) if index not in reported]
    if missing:
        return missing_shards(missing, f"only {len(parts)} of {count} parts reported, so some tensors have no verdict")
    positions = [row.position for row in _rows(parts)]
    if len(set(positions)) < len(positions):
        return SHARDS_DISAGREE.at(path, "its parts did not divide the tensors alike")
    return None


def _are_of_one_run(parts: Sequence[_Part]) -> bool:
    indexes = {part.share.index for part in parts}
    in_range = 1 <= min(indexes) <= max(indexes) <= parts[0].share.count <= MAX_SHARDS
    alike = all(_run_of(part) == _run_of(parts[0]) for part in parts)
    return in_range and alike and len(indexes) == len(parts)


def _rows(parts: Sequence[_Part]) -> list[TensorRow]:
    return [row for part in parts for row in part.facts.tensors or ()]


def _run_of(part: _Part) -> tuple[object, ...]:
    """What all parts of one run have in common."""
    sizes = (part.facts.source_bytes, part.facts.quantized_bytes)
    return replace(part.share, index=0), sizes, part.model.origin, part.model.provenance


def _join(parts: Sequence[_Part]) -> ModelReport:
    # Each part ran all other steps. They differ only where one knew that the weights had failed.
    knowing_first = [part.model for part in sorted(parts, key=lambda part: not part.step.failed)]
    results: dict[str, StepResult] = {}
    for model in knowing_first:
        for step in model.steps:
            known = results.setdefault(step.step, step)
            if step.failed and not known.failed:
                results[step.step] = step
    results[StepName.WEIGHTS] = _join_weights(parts)
    for name in results.keys() & {StepName.MD5, StepName.INVARIANTS}:
        results[name] = _join_findings(results[name], parts)
    first = parts[0].model
    provenance = first.provenance and replace(first.provenance, contents=None)
    # A part's comparison with a baseline describes only its share.
    return replace(first, steps=tuple(results.values()), baseline=None, provenance=provenance)


def _join_findings(known: StepResult, parts: Sequence[_Part]) -> StepResult:
    """Each part may have looked at the values of its own tensors only."""
    steps = [part.model.step(known.step) or known for part in parts]
    if all(step.findings == known.findings for step in steps):
        return known
    rows = sorted(_rows(parts), key=lambda row: row.position or 0)
    return settle(replace(known, findings=tuple(_findings_in_order(steps, rows))), Settings())


def _join_weights(parts: Sequence[_Part]) -> StepResult:
    first = parts[0]
    rows = sorted(_rows(parts), key=lambda row: row.position or 0)
    settings = _settings(first.share)
    sizes = FileSizes(first.facts.source_bytes, first.facts.quantized_bytes)
    totals = summarize([replace(row, position=None) for row in rows], settings, sizes)
    whole = settle(_with_block_statistics(totals, parts), settings)

    found = _findings_in_order([part.step for part in parts], rows)
    below_bound = [finding for finding in found if finding.rule == WEIGHT_SQNR_LOW.id]
    others = [finding for finding in found if finding.rule != WEIGHT_SQNR_LOW.id]
    joined = replace(whole, findings=(*others, *whole.findings, *below_bound), facts=_with_ignored(whole, parts))
    for part in parts:
        if part.step.reason != reason_of_part(part.share.index, part.share.count):  # it left more undone
            joined = replace(joined, reason=part.step.reason, incomplete=True)
    return settle(joined, Settings())  # the severities are final, so this only sorts and folds


def _with_ignored(whole: StepResult, parts: Sequence[_Part]) -> WeightsFacts:
    assert isinstance(whole.facts, WeightsFacts)
    ignored = Counter(whole.facts.ignored_findings)
    for part in parts:
        ignored.update(part.facts.ignored_findings)
    return replace(whole.facts, ignored_findings=dict(sorted(ignored.items())) or None)


def _settings(share: WeightsPart) -> Settings:
    known = (None, *Severity)
    overrides = tuple(
        Override(saved.rule, Severity(saved.severity) if saved.severity else None, saved.subjects)
        for saved in share.overrides
        if saved.severity in known
    )
    return Settings(overrides=overrides, strict=share.strict, min_verified_fraction=share.min_verified_fraction)


def _with_block_statistics(totals: StepResult, parts: Sequence[_Part]) -> StepResult:
    """Add the figures and notes about blocks, in a format that has them."""
    if parts[0].facts.blocks is None:
        return totals
    from validator.formats.gguf.checks.weights.statistics import BlockStatistics

    assert isinstance(totals.facts, WeightsFacts)
    statistics = BlockStatistics([row for part in parts for row in part.facts.differing_tensors or ()])
    return replace(totals, findings=(*statistics.notes(), *totals.findings), facts=statistics.added_to(totals.facts))


def _findings_in_order(steps: Sequence[StepResult], rows: Sequence[TensorRow]) -> list[Finding]:
    """List each finding once: those about one tensor in the order of the rows, then those about the whole model."""
    by_part = [[single for finding in step.findings for single in _unfolded(finding)] for step in steps]
    counts = Counter(finding for findings in by_part for finding in dict.fromkeys(findings))
    positions = {row.name: index for index, row in enumerate(rows)}

    def position(finding: Finding) -> float:
        in_several_parts = counts[finding] > 1
        return math.inf if in_several_parts else positions.get(finding.subject, math.inf)

    return sorted(counts, key=position)


def _unfolded(finding: Finding) -> list[Finding]:
    """A folded subject has lost its own message. It is folded again in the whole, where it comes no earlier."""
    return [replace(finding, subject=subject, also=()) for subject in finding.subjects]
