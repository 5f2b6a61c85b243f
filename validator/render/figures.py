"""What the terminal and Markdown both say, as plain phrases. These quote the model, so callers escape them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from validator.render.escape import printable
from validator.report import Change, Comparison, Finding, ModelReport, Severity, StepResult, by_rule, plural, total
from validator.report.untyped import Facts, counts, facts_of, items, mapping, number, records, text

TITLES = {
    "integrity": "Integrity: a whole, well-formed model",
    "fuzzy": "Step 4: fuzzy node / op summary",
    "auxiliary": "Step 1: auxiliary files",
    "metadata": "Step 3: model metadata",
    "md5": "Step 2: MD5 of non-quantized initializers",
    "invariants": "Invariants: scales, zero points and packing",
    "weights": "Weights: each against its source",
    "outputs": "Outputs: both models run",
    "reports": "Merged reports",
}
STATUS = {"ok": "ok", "fail": "FAIL", "skipped": "skipped"}
UNCHANGED = "nothing changed"
# A rule with more findings than this shows its first, and a count.
UNFOLDED = 3
BAR_CELLS = 20
# A full bar is what rounding to 8 bits gives at best (6.02 dB a bit, plus 1.76), so charts of two models compare.
FULL_BAR_DB = 50
CHART_ROWS = 8


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def percent(share: float) -> str:
    """Only all reads as 100%, and only none as 0%."""
    if 0 < share < 1:
        share = min(max(share, 0.001), 0.999)
    return f"{share * 100:.1f}".removesuffix(".0") + "%"


def tally(findings: Sequence[Finding]) -> str:
    """`2 errors, 1 warning`; notes do not count."""
    found = [(total(f for f in findings if f.severity is level), level) for level in (Severity.ERROR, Severity.WARNING)]
    return ", ".join(plural(count, level.value) for count, level in found if count)


def fold(group: Sequence[Finding]) -> list[tuple[Finding, list[str]]]:
    """The findings of one rule that get a line, each with the further subjects that it stands for."""
    if total(group) <= UNFOLDED:
        return [(finding, list(finding.also)) for finding in group]
    return [(group[0], [name for finding in group for name in (finding.subject, *finding.also)][1:])]


def scheme(model: ModelReport) -> str:
    return text(facts_of(model, "fuzzy"), "scheme")


def sizes(facts: Facts) -> str:
    before, after = number(facts, "source_bytes"), number(facts, "quantized_bytes")
    return f"{size(before)} to {size(after)}" if before and after else ""


def step_figures(step: StepResult) -> list[str]:
    """The few figures that say what a step looked at, and why it did no more."""
    phrases = list(_FIGURES[step.step](step.facts)) if step.step in _FIGURES else []
    if ignored := sum(counts(step.facts, "ignored_findings").values()):
        phrases.append(f"{plural(int(ignored), 'finding')} ignored by the settings")
    return [phrase for phrase in (*phrases, step.reason) if phrase]


def _counted(facts: Facts, key: str, noun: str) -> str:
    count = number(facts, key)
    return plural(int(count), noun) if count else ""


def _integrity(facts: Facts) -> Iterator[str]:
    yield _counted(facts, "node_count", "node")
    yield _counted(facts, "tensor_count", "tensor")
    if opset := number(facts, "opset"):
        yield f"opset {opset:.0f}"


def _fuzzy(facts: Facts) -> Iterator[str]:
    yield text(facts, "scheme")
    if ops := counts(facts, "op_type_counts"):
        yield f"{plural(int(sum(ops.values())), 'node')} of {plural(len(ops), 'type')}"
    yield _counted(facts, "qdq_op_count", "QDQ op")
    yield _counted(facts, "quark_custom_op_count", "Quark op")
    if signal := text(facts, "quantization_signal"):
        yield f"quantization {signal}"


def _auxiliary(facts: Facts) -> Iterator[str]:
    if (count := number(facts, "source_auxiliary_file_count")) is not None:
        yield f"{plural(int(count), 'side file')} in the source"
    for key, word in (("missing", "missing"), ("mismatched", "changed"), ("extra", "extra")):
        if count := number(facts, f"{key}_file_count"):
            yield f"{count:,.0f} {word}"


def _metadata(facts: Facts) -> Iterator[str]:
    if (count := number(facts, "mismatch_count")) is not None:
        yield plural(int(count), "unexplained difference") if count else "nothing differs but for quantization"


def _md5(facts: Facts) -> Iterator[str]:
    checked, candidates = number(facts, "checked_count"), number(facts, "candidate_count")
    if checked is not None and candidates is not None:
        yield f"{checked:,.0f} of {plural(int(candidates), 'excluded tensor')} hashed"
    if differing := len(items(facts, "mismatches")):
        yield f"{differing:,} not identical"


def _invariants(facts: Facts) -> Iterator[str]:
    yield _counted(facts, "quantized_node_count", "quantized node")
    yield _counted(facts, "tensor_count", "tensor")


def _weights(facts: Facts) -> Iterator[str]:
    classes = mapping(facts, "classes")
    if (verified := number(facts, "verified_fraction")) is not None:
        yield f"{percent(verified)} {'judged' if number(mapping(classes, 'wrong'), 'count') else 'verified'}"
    found = [(number(mapping(classes, name), "count"), name) for name in classes]
    yield ", ".join(f"{count:,.0f} {name}" for count, name in found if count)
    if left := number(facts, "float_fraction"):
        yield f"{percent(left)} left float"
    if bits := number(facts, "bits_per_weight"):
        yield f"{bits:.3g} bits a weight"
    yield sizes(facts)


def _outputs(facts: Facts) -> Iterator[str]:
    yield _counted(facts, "num_outputs", "output")
    yield _counted(facts, "num_samples", f"{text(facts, 'inputs')} sample".strip())
    for key, form in (("sqnr_db", "SQNR {:.1f} dB"), ("cosine", "cosine {:.4f}"), ("max_diff", "off by up to {:.3g}")):
        if (value := number(facts, key)) is not None:
            yield form.format(value)


_FIGURES: dict[str, Callable[[Facts], Iterator[str]]] = {
    "integrity": _integrity,
    "fuzzy": _fuzzy,
    "auxiliary": _auxiliary,
    "metadata": _metadata,
    "md5": _md5,
    "invariants": _invariants,
    "weights": _weights,
    "outputs": _outputs,
}

CHART_TITLE = "Worst layers, by signal to quantization noise (longer is better)"


def chart(facts: Facts) -> list[str]:
    """A bar for each of the worst name patterns. The lines are printable, and a name never starts one."""
    lines = []
    for row in records(facts, "worst_layers")[:CHART_ROWS]:
        if (sqnr := number(row, "sqnr_db")) is None:
            continue
        filled = round(min(max(sqnr / FULL_BAR_DB, 0), 1) * BAR_CELLS)
        count = number(row, "count") or 1
        name = text(row, "pattern") if count > 1 else text(row, "worst") or text(row, "pattern")
        label = printable(name, 60) + (f" (worst of {count:,.0f})" if count > 1 else "")
        lines.append(f"{sqnr:5.1f} dB {'█' * filled}{'░' * (BAR_CELLS - filled)} {label}")
    return lines


_CHANGED: dict[str, tuple[str, Callable[[float], str]]] = {
    "quantized_bytes": ("size", size),
    "quantized_fraction": ("share quantized", percent),
    "bits_per_weight": ("bits a weight", "{:.3g}".format),
    "verified_fraction": ("share verified", percent),
    "worst_sqnr_db": ("SQNR of the worst layer", "{:.1f} dB".format),
}


def changes(model: ModelReport, comparison: Comparison) -> list[str]:
    """What differs from the baseline, a phrase each."""
    if comparison.model is None:
        return ["the baseline does not have this model"]
    phrases = [_moved(change, *_CHANGED[change.name]) for change in comparison.figures if change.name in _CHANGED]
    phrases += [_moved(change, f"SQNR of {change.name}", "{:.1f} dB".format) for change in comparison.layers]
    for word, findings in (("new", comparison.new), ("mended", comparison.mended)):
        for severity in Severity:
            for group in by_rule(findings, severity):
                more = f" and {total(group) - 1:,} more" if total(group) > 1 else ""
                phrases.append(f"{word} {severity}: {group[0].rule} at {group[0].subject}{more}")
    other = [f"compared with {comparison.model}"] if comparison.model != model.quantized else []
    return other + ([phrase for phrase in phrases if phrase] or [UNCHANGED])


def _moved(change: Change, label: str, show: Callable[[float], str]) -> str:
    before, after = show(change.before), show(change.after)
    return f"{label} went from {before} to {after}" if before != after else ""
