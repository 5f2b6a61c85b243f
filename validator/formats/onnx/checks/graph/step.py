"""The `graph` step: are the operators, attributes, constants and wiring those of the source?"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from validator.formats.onnx.checks.graph import wording
from validator.formats.onnx.equivalence.comparison import Comparison, compare
from validator.formats.onnx.equivalence.half import Loss, LostConstant, lost_constants
from validator.formats.onnx.equivalence.outcome import Approximation, Difference, Gap, Place, RemovedClamp
from validator.formats.onnx.equivalence.view.builder import TooLarge
from validator.formats.onnx.file.model import OnnxModel
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult, first_few
from validator.report.facts.graph import GraphFacts
from validator.rules import graph as rules

# With less than this share of the nodes compared, "ok" would read as a pass, and the step counts as skipped.
_SLIVER = 0.01
_LISTED_NODES = 3


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    try:
        comparison = compare(job.reference, job.quantized, _subjects_of_weights(job, *Severity))
    except TooLarge:
        return StepResult.blocked(StepName.GRAPH, "the functions are recursive, or too large once they are inlined")
    outcome = comparison.outcome
    wrong = _subjects_of_weights(job, Severity.ERROR)
    findings = (
        *map(_lost_constant, lost_constants(job.reference, job.quantized)),
        *dict.fromkeys(_difference(difference, wrong) for difference in outcome.differences),
        *(rules.RANGE_STALE.at(stale.cause.label, wording.stale_range(stale)) for stale in outcome.stale_ranges),
        *_gaps(outcome.gaps),
        *_approximations(outcome.approximations),
    )
    return _conclude(comparison, findings)


def _subjects_of_weights(job: Job[OnnxModel, OnnxModel], *severities: Severity) -> set[str]:
    findings = (finding for result in job.earlier if result.step == StepName.WEIGHTS for finding in result.findings)
    return {finding.subject for finding in findings if finding.severity in severities}


def _is_only_in(constants: set[str], place: Place) -> bool:
    """Tell whether a node differs in nothing but these constants of the source, which have their error already."""
    expected = [change.expected for change in place.changed_inputs]
    is_same_operator = place.found.form.meaning == place.expected.form.meaning
    return (
        is_same_operator
        and bool(expected)
        and all(term and term.literal and term.label in constants for term in expected)
    )


def _conclude(comparison: Comparison, findings: tuple[Finding, ...]) -> StepResult:
    uncompared = len(comparison.uncompared)
    compared = 1 - uncompared / max(1, uncompared, comparison.node_count)
    facts = GraphFacts(
        compared_fraction=math.floor(compared * 1e6) / 1e6,
        node_count=comparison.node_count,
        uncompared_count=uncompared,
    )
    if not uncompared:
        return StepResult(StepName.GRAPH, findings, facts)
    reason = f"{uncompared:,} of {max(uncompared, comparison.node_count):,} nodes could not be compared"
    return StepResult(StepName.GRAPH, findings, facts, reason, skipped=compared < _SLIVER, incomplete=True)


def _difference(difference: Difference, wrong_constants: set[str]) -> Finding:
    place, evidence = difference
    if isinstance(evidence, RemovedClamp):
        return rules.CLAMP_REMOVED.at(evidence.clamp.label, wording.missing_clamp(evidence, place))
    message = f"{wording.describe(place)}. {wording.demonstration(evidence)}"
    finding = rules.GRAPH_DIFFERS.at(wording.subject_of(place), message, related=_names(place))
    if _is_only_in(wrong_constants, place):
        return replace(finding, severity=Severity.NOTE)
    return finding


def _names(place: Place) -> list[str]:
    """Return the names of the nodes in both regions, if there are more than the two that a message names."""
    nodes = wording.nodes_of((*place.found_region, *place.expected_region))
    if len(nodes) <= 2:
        return []
    return list(dict.fromkeys(node.label for node in nodes))


def _lost_constant(lost: LostConstant) -> Finding:
    stored = "is stored as float16" if lost.cast is None else f"is turned into float16 by {wording.titled(lost.cast)}"
    reader = wording.titled(lost.reader)
    if lost.loss is Loss.FLUSHED:
        message = f"{lost.name} {stored}, where the source's {lost.original:.3g} is 0, so nothing guards {reader}"
        return rules.EPSILON_FLUSHED.at(lost.name, message)
    infinity = math.copysign(math.inf, lost.original)
    message = f"{lost.name} {stored}, where the source's {lost.original:.3g} is {infinity}, and {reader} reads that"
    return rules.MASK_OVERFLOW.at(lost.name, message)


def _gaps(gaps: Sequence[Gap]) -> Iterator[Finding]:
    """Report changed custom nodes one by one, and all else once for each reason."""
    by_reason: dict[str, list[str]] = {}
    for gap in gaps:
        if gap.place is not None and _is_changed_custom_node(gap.place):
            yield rules.GRAPH_CHANGE_UNPROVEN.at(wording.subject_of(gap.place), wording.describe(gap.place))
        else:
            nodes = wording.nodes_of(sorted(gap.terms, key=lambda term: term.index))
            by_reason.setdefault(gap.reason, []).extend(node.label for node in nodes)
    for reason, labels in by_reason.items():
        if names := list(dict.fromkeys(labels)):
            message = f"{first_few(names, _LISTED_NODES)} could not be compared: {reason}"
            yield rules.GRAPH_NOT_COMPARED.at(names[0], message, related=names)


def _is_changed_custom_node(place: Place) -> bool:
    found = place.found.form
    expected = place.expected.form
    is_same_custom_operator = bool(found.domain) and (found.domain, found.op) == (expected.domain, expected.op)
    return is_same_custom_operator and not place.changed_inputs and bool(wording.changed_attributes(place))


def _approximations(approximations: Sequence[Approximation]) -> Iterator[Finding]:
    by_description: dict[str, list[str]] = {}
    for term, description in approximations:
        by_description.setdefault(description, []).append(term.label)
    for description, names in by_description.items():
        lead = "each of " if len(names) > 1 else ""
        yield rules.GRAPH_APPROXIMATED.at(
            names[0], f"{lead}{first_few(names, _LISTED_NODES)} {description}", related=names
        )
