"""The few figures that say what each step looked at, as phrases."""

from __future__ import annotations

from collections.abc import Iterator
from functools import singledispatch

from validator.render import units
from validator.render.view.causes import tally
from validator.report import StepResult, plural
from validator.report.facts.auxiliary import AuxiliaryFacts
from validator.report.facts.fuzzy import FuzzyFacts
from validator.report.facts.graph import GraphFacts
from validator.report.facts.integrity import IntegrityFacts
from validator.report.facts.invariants import InvariantsFacts
from validator.report.facts.md5 import Md5Facts
from validator.report.facts.metadata import MetadataFacts
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.record import Facts
from validator.report.facts.target import TargetFacts
from validator.report.facts.weights import WRONG, WeightsFacts

_NOTHING_DIFFERS = "nothing differs but for quantization"


def figures_of(step: StepResult) -> tuple[str, ...]:
    """Say what a step looked at, and why it did no more."""
    phrases = list(_phrases(step.facts_as(Facts) or Facts()))
    if step.incomplete or tally(step.findings):
        phrases = [phrase for phrase in phrases if phrase != _NOTHING_DIFFERS]
    facts = step.facts_as(Facts)
    if facts and facts.ignored_findings:
        phrases.append(f"{plural(sum(facts.ignored_findings.values()), 'finding')} ignored by the settings")
    if step.reason:
        phrases.append(step.reason)
    return tuple(filter(None, phrases))


def _counted(count: int | None, noun: str) -> str:
    return plural(count, noun) if count else ""


@singledispatch
def _phrases(facts: Facts) -> Iterator[str]:
    """An empty phrase is dropped."""
    return iter(())


@_phrases.register
def _integrity(facts: IntegrityFacts) -> Iterator[str]:
    yield _counted(facts.node_count, "node")
    yield _counted(facts.tensor_count, "tensor")
    if facts.opset:
        yield f"opset {facts.opset}"


@_phrases.register
def _fuzzy(facts: FuzzyFacts) -> Iterator[str]:
    yield facts.scheme
    yield units.figure(facts.bits_per_weight, "{:.3g} bits a weight")
    if operators := facts.op_type_counts:
        yield f"{plural(sum(operators.values()), 'node')} of {plural(len(operators), 'type')}"
    yield _counted(facts.quark_custom_op_count, "Quark op")
    if facts.quantization_signal:
        yield f"quantization {facts.quantization_signal}"


@_phrases.register
def _auxiliary(facts: AuxiliaryFacts) -> Iterator[str]:
    yield f"{plural(facts.source_auxiliary_file_count, 'side file')} in the source"
    counts = {
        "missing": facts.missing_file_count,
        "changed": facts.mismatched_file_count,
        "extra": facts.extra_file_count,
    }
    yield from (f"{count:,} {word}" for word, count in counts.items() if count)


@_phrases.register
def _metadata(facts: MetadataFacts) -> Iterator[str]:
    yield _counted(facts.mismatch_count, "unexplained difference") or _NOTHING_DIFFERS


@_phrases.register
def _md5(facts: Md5Facts) -> Iterator[str]:
    yield f"{facts.checked_count:,} of {plural(facts.candidate_count, 'excluded tensor')} hashed"
    if facts.mismatches:
        yield f"{len(facts.mismatches):,} not identical"


@_phrases.register
def _invariants(facts: InvariantsFacts) -> Iterator[str]:
    yield _counted(facts.quantized_node_count, "quantized node")
    yield _counted(facts.tensor_count, "tensor")


@_phrases.register
def _weights(facts: WeightsFacts) -> Iterator[str]:
    # "100% verified" would read as a mark for quality.
    if facts.verified_fraction is not None:
        yield f"{units.percent(facts.verified_fraction)} compared with the source"
    yield ", ".join(f"{total.count:,} {name}" for name, total in facts.classes.items() if total.count)
    if facts.float_fraction:
        yield f"{units.percent(facts.float_fraction)} left float"
    yield units.figure(facts.bits_per_weight, "{:.3g} bits a weight")
    if not facts.count_of(WRONG):  # an average would hide them
        yield units.figure(facts.sqnr_db, "SQNR {:.1f} dB")
        yield units.figure(facts.weighted_sqnr_db, "{:.1f} dB by importance")
    if facts.source_bytes and facts.quantized_bytes:
        yield f"{units.size(facts.source_bytes)} to {units.size(facts.quantized_bytes)}"


@_phrases.register
def _graph(facts: GraphFacts) -> Iterator[str]:
    if facts.compared_fraction is not None:
        yield f"{units.percent(facts.compared_fraction)} of the source's nodes compared"


@_phrases.register
def _target(facts: TargetFacts) -> Iterator[str]:
    for target in facts.targets:
        verdict = "no limit broken" if target.ok else "not taken whole"
        yield f"{target.title}: {verdict}" if target.tested else f"{target.title}: {verdict}, by its documents"


@_phrases.register
def _outputs(facts: OutputsFacts) -> Iterator[str]:
    yield _counted(facts.num_outputs, "output")
    yield _counted(facts.num_samples, f"{facts.inputs} sample")
    yield units.figure(facts.sqnr_db, "SQNR {:.1f} dB")
    yield units.figure(facts.cosine, "cosine {:.4f}")
    if facts.kl_divergence is not None:
        yield units.figure(facts.top1_agreement, "same next token in {:.1%}")
        yield units.figure(facts.kl_divergence, "KL divergence {:.3g}")
    elif scores := [each for each in facts.output_details if len(each.shape) == 2 and "logit" in each.name.lower()]:
        yield units.figure(scores[0].top1_agreement, "same class in {:.1%}")
    yield units.figure(facts.max_diff, "off by up to {:.3g}")
