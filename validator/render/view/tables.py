"""The tables of detail under each step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import singledispatch

from validator.render import units
from validator.render.view.layers import LayerNames
from validator.render.view.types import Name, Table
from validator.report import StepResult
from validator.report.facts.auxiliary import AuxiliaryFacts
from validator.report.facts.fuzzy import FuzzyFacts
from validator.report.facts.integrity import IntegrityFacts
from validator.report.facts.invariants import InvariantsFacts
from validator.report.facts.md5 import Md5Facts
from validator.report.facts.metadata import MetadataFacts
from validator.report.facts.outputs import OutputDetail, OutputsFacts
from validator.report.facts.record import Facts
from validator.report.facts.weights import UNVERIFIED, WeightsFacts

Counts = Mapping[str, int]


def tables_of(step: StepResult, names: LayerNames) -> tuple[Table, ...]:
    tables = list(_tables(step.facts_as(Facts) or Facts(), names))
    if facts := step.facts_as(Facts):
        tables.append(_histogram(("Ignored rule", "Findings"), facts.ignored_findings))
    return tuple(table for table in tables if table.rows)


def without_empty_columns(table: Table) -> Table:
    filled = [index for index in range(len(table.header)) if any(row[index] for row in table.rows)]
    header = tuple(table.header[index] for index in filled)
    return Table(header, [tuple(row[index] for index in filled) for row in table.rows])


def _largest_first(counts: Counts) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _histogram(header: tuple[str, str], counts: Counts | None) -> Table:
    return Table(header, [(Name(name), f"{count:,}") for name, count in _largest_first(counts or {})])


def _names(header: str, names: Iterable[str]) -> Table:
    return Table((header,), [(Name(name),) for name in names])


def _sentences(header: str, sentences: Iterable[str]) -> Table:
    return Table((header,), [(sentence,) for sentence in sentences])


def _mixed_patterns(header: tuple[str, str], kinds_by_pattern: Mapping[str, Counts]) -> Table:
    """List only the patterns of several kinds: they show like layers that were treated differently."""
    rows: list[tuple[str, ...]] = []
    for pattern, kinds in kinds_by_pattern.items():
        if len(kinds) > 1:
            rows.append((Name(pattern), ", ".join(f"{count:,} {kind}" for kind, count in _largest_first(kinds))))
    return Table(header, rows)


@singledispatch
def _tables(facts: Facts, names: LayerNames) -> Iterator[Table]:
    """A table without rows is dropped."""
    return iter(())


@_tables.register
def _integrity(facts: IntegrityFacts, names: LayerNames) -> Iterator[Table]:
    yield _histogram(("Unknown operator", "Nodes"), facts.unknown_operators)


@_tables.register
def _fuzzy(facts: FuzzyFacts, names: LayerNames) -> Iterator[Table]:
    yield _histogram(("Op type", "Nodes"), facts.op_type_counts)
    yield _histogram(("Type", "Weights"), facts.weights_by_type)
    nodes = {row.pattern: row.op_type_counts for row in facts.node_patterns or ()}
    yield _mixed_patterns(("Like-named nodes", "Op types"), nodes)
    tensors = {row.pattern: row.dtype_counts for row in facts.initializer_patterns}
    yield _mixed_patterns(("Like-named tensors", "Types"), tensors)


@_tables.register
def _auxiliary(facts: AuxiliaryFacts, names: LayerNames) -> Iterator[Table]:
    yield _names("Missing file", facts.missing_files)
    yield Table(("Changed file", "Reason"), [(Name(file.path), file.reason) for file in facts.mismatched_files])
    yield _names("Extra file", facts.extra_files)
    yield _names("Compared by size only", facts.hash_skipped_files)


@_tables.register
def _metadata(facts: MetadataFacts, names: LayerNames) -> Iterator[Table]:
    yield _sentences("Difference", facts.mismatches)
    domains = facts.quark_injected_domains or ()
    yield Table(("Added domain", "Version"), [(Name(added.domain), str(added.version)) for added in domains])


@_tables.register
def _md5(facts: Md5Facts, names: LayerNames) -> Iterator[Table]:
    rows = [(Name(names.place(tensor.name)), tensor.reason) for tensor in facts.mismatches]
    yield Table(("Tensor that differs", "Reason"), rows)
    yield _names("Missing data file", facts.external_data_missing)
    yield _names("Exclude rule", facts.exclude_patterns)


@_tables.register
def _invariants(facts: InvariantsFacts, names: LayerNames) -> Iterator[Table]:
    # A GGUF model's report from the first release has the second list alone.
    reasons = {row.subject: row.reason for row in facts.unchecked}
    reasons |= {row.name: row.reason for row in facts.unchecked_tensors or ()}
    yield Table(("Not checked", "Reason"), [(Name(names.place(subject)), why) for subject, why in reasons.items()])


@_tables.register
def _weights(facts: WeightsFacts, names: LayerNames) -> Iterator[Table]:
    classes = [(name, f"{of.count:,}", units.size(of.bytes)) for name, of in facts.classes.items() if of.count]
    yield Table(("Source tensors", "Count", "Size"), classes)
    yield _histogram(("Explained as", "Tensors"), facts.explained)
    unverified: list[tuple[str, str]] = [(Name(names.place(tensor.name)), tensor.reason) for tensor in facts.unverified]
    if left_out := max(facts.count_of(UNVERIFIED) - len(unverified), 0):
        unverified.append((f"and {left_out:,} smaller ones", "the table of all tensors has each"))
    yield Table(("Unverified tensor", "Reason"), unverified)


@_tables.register
def _outputs(facts: OutputsFacts, names: LayerNames) -> Iterator[Table]:
    header = ("Output", "Shape", "Close", "Cosine", "SQNR", "Largest difference", "Mean difference")
    yield without_empty_columns(Table(header, [_output_row(output) for output in facts.output_details]))
    yield _sentences("Caveat", facts.caveats or ())


def _output_row(output: OutputDetail) -> tuple[str, ...]:
    return (
        Name(output.name or output.index),
        Name(list(output.shape)),
        "yes" if output.is_close else "no",
        units.cosine(output.cosine),
        units.decibels(output.sqnr_db),
        units.figure(output.max_diff),
        units.figure(output.mean_diff),
    )
