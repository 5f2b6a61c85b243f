"""The tables that Markdown folds away under a step: plain values, which the caller escapes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from validator.render.figures import size
from validator.report import StepResult
from validator.report.untyped import Facts, counts, items, mapping, number, records, text


class Name(str):
    """Text to be set as code whatever it looks like."""


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def tables(step: StepResult) -> list[Table]:
    found = _TABLES[step.step](step.facts) if step.step in _TABLES else ()
    ignored = _histogram(step.facts, "ignored_findings", "Ignored rule", "Findings")
    return [table for table in (*found, ignored) if table.rows]


def _figure(facts: Facts, key: str, form: str = ".3g") -> str:
    value = number(facts, key)
    return "" if value is None else format(value, form)


def _histogram(facts: Facts, key: str, *header: str) -> Table:
    return Table(header, [(Name(name), f"{count:,.0f}") for name, count in counts(facts, key).items()])


def _listed(facts: Facts, key: str, header: str, kind: Callable[[str], str] = Name) -> Table:
    return Table((header,), [(kind(item),) for item in items(facts, key) if isinstance(item, str)])


def _reasons(facts: Facts, key: str, name: str, header: str) -> Table:
    return Table((header, "Reason"), [(Name(text(row, name)), text(row, "reason")) for row in records(facts, key)])


def _fuzzy(facts: Facts) -> Iterator[Table]:
    yield _histogram(facts, "op_type_counts", "Op type", "Nodes")
    yield _histogram(facts, "weights_by_type", "Type", "Weights")
    for key, kinds, header in (
        ("node_patterns", "op_type_counts", ("Node name pattern", "Op types")),
        ("initializer_patterns", "dtype_counts", ("Initializer name pattern", "Types")),
    ):
        # Patterns of mixed kinds come first: they show like layers that were treated differently.
        found = [(text(row, "pattern"), counts(row, kinds)) for row in records(facts, key)]
        found.sort(key=lambda row: (-len(row[1]), -sum(row[1].values())))
        yield Table(header, [(Name(name), ", ".join(f"{n:,.0f} {k}" for k, n in of.items())) for name, of in found])


def _auxiliary(facts: Facts) -> Iterator[Table]:
    yield _listed(facts, "missing_files", "Missing file")
    yield _reasons(facts, "mismatched_files", "path", "Changed file")
    yield _listed(facts, "extra_files", "Extra file")
    yield _listed(facts, "hash_skipped_files", "Compared by size only")


def _metadata(facts: Facts) -> Iterator[Table]:
    yield _listed(facts, "mismatches", "Difference", str)
    rows = records(facts, "quark_injected_domains")
    yield Table(("Added domain", "Version"), [(Name(text(r, "domain")), _figure(r, "version", ".0f")) for r in rows])


def _md5(facts: Facts) -> Iterator[Table]:
    yield _reasons(facts, "mismatches", "name", "Tensor that differs")
    yield _listed(facts, "external_data_missing", "Missing data file")
    yield _listed(facts, "exclude_patterns", "Exclude rule")


def _integrity(facts: Facts) -> Iterator[Table]:
    yield _histogram(facts, "unknown_operators", "Unknown operator", "Nodes")


def _invariants(facts: Facts) -> Iterator[Table]:
    yield _reasons(facts, "unchecked", "subject", "Not checked")


def _weights(facts: Facts) -> Iterator[Table]:
    classes = {name: mapping(mapping(facts, "classes"), name) for name in mapping(facts, "classes")}
    yield Table(
        ("Source tensors", "Count", "Size"),
        [
            (name, _figure(row, "count", ",.0f"), size(number(row, "bytes") or 0))
            for name, row in classes.items()
            if number(row, "count")
        ],
    )
    yield _histogram(facts, "explained", "Explained as", "Tensors")
    yield _reasons(facts, "unverified", "name", "Unverified tensor")


def _shape(dims: list[Any]) -> Name:
    return Name(f"[{', '.join(str(dim) if isinstance(dim, int | str) else '?' for dim in dims)}]")


def _outputs(facts: Facts) -> Iterator[Table]:
    yield Table(
        ("Output", "Shape", "Close", "Largest difference", "Mean difference", "SQNR, dB"),
        [
            (
                Name(text(row, "name") or _figure(row, "index", ".0f")),
                _shape(items(row, "shape")),
                "yes" if row.get("is_close") is True else "no",
                _figure(row, "max_diff"),
                _figure(row, "mean_diff"),
                _figure(row, "sqnr_db", ".1f"),
            )
            for row in records(facts, "output_details")
        ],
    )
    yield _listed(facts, "caveats", "Caveat", str)


_TABLES: dict[str, Callable[[Facts], Iterator[Table]]] = {
    "integrity": _integrity,
    "fuzzy": _fuzzy,
    "auxiliary": _auxiliary,
    "metadata": _metadata,
    "md5": _md5,
    "invariants": _invariants,
    "weights": _weights,
    "outputs": _outputs,
}
