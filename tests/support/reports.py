"""Reports made by hand, for tests of what happens to a report after the check."""

from dataclasses import replace

from validator.render import render
from validator.report import Finding, ModelReport, Report, Severity, StepResult
from validator.report.baseline import against
from validator.rules.catalogue import all_rules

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


def model(*findings, path="int8/model.onnx", source="fp32/model.onnx", **weights):
    steps = (
        StepResult("integrity"),
        StepResult("fuzzy", facts=FUZZY),
        StepResult.not_applicable("md5", "no exclude rules were given"),
        StepResult("invariants", findings),
        StepResult("weights", facts={**WEIGHTS, **weights}),
    )
    return ModelReport(path, source, steps)


def passing():
    return Report((model(),))


def failing():
    return Report((model(finding()),))


def everything():
    """Uses each field that a report has."""
    old = model(finding("old.bias"), finding("gone.bias"), quantized_bytes=1_000_000)
    new = model(
        finding(also=("b", "c", "d", "e", "f")), finding("old.bias"), finding("x", "producer_changed", Severity.NOTE)
    )
    unread = StepResult("outputs", (finding("int8/model.onnx", "file_truncated"),), {}, "unread", True, True)
    new = replace(new, steps=(*new.steps, StepResult.blocked("metadata", "the source cannot be read"), unread))
    return against(Report((new,), shard=(1, 1)), Report((old,)), "new")


def show(report, format, **options):
    return render(report, format, rules=all_rules, **options)


def save(report, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(show(report, "json"))
    return path
