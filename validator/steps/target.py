"""The `target` step: tests the parts of a model against the limits in each target's profile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from validator.profiles import Effect, Limit, Profile, Scope, load_profile, needs_fixed_shapes
from validator.report import Finding, Severity, StepName, StepResult, first_few
from validator.report.facts.target import TargetFacts, TargetResult
from validator.rules import target as rules
from validator.rules.metadata import DYNAMIC_AXIS_FROZEN

_RULE_BY_EFFECT = {
    Effect.REFUSED: rules.TARGET_REFUSES,
    Effect.WRONG: rules.TARGET_COMPUTES_WRONGLY,
    Effect.FALLS_BACK: rules.TARGET_FALLS_BACK,
    Effect.DOUBTFUL: rules.TARGET_DOUBTFUL,
}


class Part(Protocol):
    """A model, an input, a node or a tensor. A profile's conditions name its further attributes."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str:
        """What it is, as a clause that starts with its name."""


def check_targets(targets: Sequence[str], parts: Mapping[Scope, Sequence[Part]]) -> StepResult:
    """Test the targets whose limits are about these kinds of part. The others take another format."""
    named = map(load_profile, dict.fromkeys(targets))
    profiles = [profile for profile in named if all(limit.scope in parts for limit in profile.limits)]
    if not profiles:
        return StepResult.not_applicable(StepName.TARGET, "no runtime that was named takes this format")
    findings: list[Finding] = []
    results = []
    for profile in profiles:
        broken = list(filter(None, (_check_limit(profile, limit, parts[limit.scope]) for limit in profile.limits)))
        findings += broken
        results.append(
            TargetResult(
                name=profile.name,
                title=profile.title,
                versions=profile.versions,
                tested=profile.tested,
                ok=all(finding.severity is not Severity.ERROR for finding in broken),
                limits_checked=len(profile.limits),
            )
        )
    return StepResult(StepName.TARGET, tuple(findings), TargetFacts(targets=tuple(results)))


def allow_frozen_axes(findings: Iterable[Finding], targets: Sequence[str]) -> Iterator[Finding]:
    """Lower `dynamic_axis_frozen` to a note if a target needs fixed shapes."""
    for finding in findings:
        if finding.rule == DYNAMIC_AXIS_FROZEN.id and needs_fixed_shapes(targets):
            yield replace(finding, severity=Severity.NOTE, hint="Nothing to fix: a named target needs fixed shapes.")
        else:
            yield finding


def _check_limit(profile: Profile, limit: Limit, parts: Sequence[Part]) -> Finding | None:
    """Give one finding for all the parts that break a limit."""
    for condition in limit.when:
        parts = [part for part in parts if condition.holds_for(getattr(part, condition.property))]
    if not parts:
        return None
    first = parts[0]
    names = list(dict.fromkeys(part.name for part in parts))
    message = f"{first.description}, but {profile.title} {limit.says} ({limit.versions})"
    if len(names) > 1:
        message += f"; the same goes for {first_few(names[1:])}"
    return _RULE_BY_EFFECT[limit.effect].at(first.name, message, limit.fix, related=names)
