"""Reports made by hand, for tests of what happens to a report after the check."""

from dataclasses import replace

from validator.render import render
from validator.report import Change, Comparison, Finding, ModelReport, Origin, Report, Severity, StepResult
from validator.report.facts.by_step import read_facts
from validator.report.facts.outputs import OutputsFacts
from validator.report.facts.weights import TensorRow
from validator.rules.catalogue import all_rules
from validator.saved.baseline import against

WEIGHTS = {
    "verified_fraction": 1.0,
    "classes": {"identical": {"count": 4, "bytes": 2048}, "quantized": {"count": 12, "bytes": 4_000_000}},
    "float_fraction": 0.01,
    "bits_per_weight": 8.25,
    "source_bytes": 4_010_000,
    "quantized_bytes": 1_050_000,
    "worst_layers": [
        {"pattern": "layer.*.weight", "count": 11, "worst": "layer.3.weight", "sqnr_db": 21.5, "max_steps": 0.5},
        {"pattern": "head.weight", "count": 1, "worst": "head.weight", "sqnr_db": 43.25, "max_steps": 0.5},
    ],
}
FUZZY = {"scheme": "INT8 QDQ", "op_type_counts": {"Conv": 3, "DequantizeLinear": 9}, "quantization_signal": "present"}


def finding(subject="conv1.bias", rule="bias_scale_mismatch", severity=Severity.ERROR, also=()):
    return Finding(rule, severity, subject, f"the scale of {subject} is 0.5, not 0.25", "Quantize `again`.", also)


def saved_step(name, facts, findings=()):
    """A step as it is read from a saved report, whose facts may be any few of the fields."""
    return StepResult(name, findings, read_facts(name, facts))


def model(*findings, path="int8/model.onnx", source="fp32/model.onnx", **weights):
    steps = (
        StepResult("integrity"),
        saved_step("fuzzy", FUZZY),
        StepResult.not_applicable("md5", "no exclude rules were given"),
        StepResult("invariants", findings),
        saved_step("weights", {**WEIGHTS, **weights}),
    )
    return ModelReport(path, source, steps)


def tensor(name, sqnr_db=40.0, verdict="quantized", **more):
    return TensorRow(name=name, sqnr_db=sqnr_db, verdict=verdict, elements=1000, stored_bits=8000, **more)


def with_tensors(entry, rows):
    *others, weights = entry.steps
    return replace(entry, steps=(*others, replace(weights, facts=replace(weights.facts, tensors=tuple(rows)))))


def with_outputs(entry, **facts):
    return replace(entry, steps=(*entry.steps, StepResult("outputs", facts=OutputsFacts(inputs="given", **facts))))


def partial(entry, reason="some are unverified"):
    *others, last = entry.steps
    return replace(entry, steps=(*others, replace(last, incomplete=True, reason=reason)))


def without_source(path="lone.onnx", accepted=False):
    reason = "there is no source"
    warning = Finding("source_not_found", Severity.WARNING, path, "no float model fits it", "Name the source.")
    weights = StepResult("weights", (warning,), reason=reason, skipped=True, incomplete=True)
    if accepted:
        weights = StepResult.not_applicable("weights", reason)
    return ModelReport(path, None, (StepResult("integrity"), saved_step("fuzzy", FUZZY), weights))


def float_file(*findings, path="float.onnx"):
    skipped = (StepResult.not_applicable(name, "this is a float model") for name in ("fuzzy", "weights"))
    return ModelReport(path, None, (StepResult("integrity", findings), *skipped))


def passing():
    return Report((model(),))


def failing():
    return Report((model(finding()),))


def everything():
    """Uses each field that a report of the first release has."""
    old = model(finding("old.bias"), finding("gone.bias"), quantized_bytes=1_000_000)
    new = model(
        finding(also=("b", "c", "d", "e", "f")), finding("old.bias"), finding("x", "producer_changed", Severity.NOTE)
    )
    truncated = finding("int8/model.onnx", "file_truncated")
    unread = StepResult("outputs", (truncated,), reason="unread", skipped=True, incomplete=True)
    new = replace(new, steps=(*new.steps, StepResult.blocked("metadata", "the source cannot be read"), unread))
    return against(Report((new,), shard=(1, 1)), Report((old,)), "new")


def show(report, format, **options):
    return render(report, format, rules=all_rules, **options)


def save(report, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(show(report, "json"))
    return path


def quoting(name, copies):
    """A report with `name` wherever a model or a saved report can put text."""
    found = Finding("a_rule", Severity.ERROR, name, name, name, (name,))
    pattern = {"pattern": name, "op_type_counts": {name: 1, "Add": 1}}
    row = {"name": f"{name}.0", "layer": f"{name}.1", "sqnr_db": 3, "error_map": {"shape": [1], "cells": [[1.0]]}}
    row |= dict.fromkeys(("kind", "verdict", "detail", "stored_as"), name)
    weights = {
        "quantized_bytes": 1,
        "sqnr_db": 3,
        "worst_layers": [{"pattern": name, "worst": name, "sqnr_db": 3}],
        "unverified": [{"name": name, "reason": name}],
        "classes": {name: {"count": 1}},
        "tensors": [row],
    }
    outputs = {"nodes_to_exclude": [{"node": name}], "output_details": [{"name": name}], "caveats": [name]}
    steps = (
        saved_step("fuzzy", {"scheme": name, "op_type_counts": {name: 1}, "node_patterns": [pattern]}, (found,)),
        saved_step("metadata", {"mismatches": [name]}),
        saved_step("weights", weights),
        saved_step("outputs", outputs),
        saved_step("target", {"targets": [{"name": name, "title": name, "versions": name}]}),
        StepResult.blocked("graph", name),
    )
    comparison = Comparison(f"{name}x", layers=(Change(name, 1, 2),), new=(found,))
    origin = Origin(source_found=name, source_commit=name)
    return Report(tuple(ModelReport(f"{name}{i}", f"{name}.s", steps, comparison, origin) for i in range(copies)))
