"""The first comparison: the quantized model against its source, by what always fails and by the user's own bounds."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from validator.formats.onnx.checks.outputs import locate
from validator.formats.onnx.checks.outputs.bench import Bench, Gaps
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.runtime.metrics import Gap
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.settings import RunSettings

DEFAULT_TOLERANCE = 1e-5


def tolerances(settings: RunSettings) -> tuple[float, float]:
    rtol, atol = (DEFAULT_TOLERANCE if given is None else given for given in (settings.rtol, settings.atol))
    return rtol, atol


def has_bounds(settings: RunSettings) -> bool:
    return any(bound is not None for bound in (settings.rtol, settings.atol, settings.min_sqnr, settings.min_cosine))


def judge(bench: Bench, gaps: Gaps, settings: RunSettings) -> list[Finding]:
    """One finding for each output that fails. The first error also says where the models part."""
    findings = [found for name, gap in gaps.items() if (found := _judge(bench.source, name, gap, settings))]
    for index, found in enumerate(findings):
        if found.severity is Severity.ERROR and gaps[found.subject].shape is not None:
            symptom = locate.Symptom(found.subject, gaps[found.subject])
            node = locate.from_source(bench, symptom, bench.draft(bench.source), rounded=True)
            findings[index] = replace(found, message=found.message + locate.said(node))
            break
    return findings


def _judge(source: OnnxModel, name: str, gap: Gap, settings: RunSettings) -> Finding | None:
    if gap.shape is None:
        return rules.OUTPUT_SHAPE_CHANGED.at(name, "the quantized model has no such output")
    if gap.not_finite:
        return rules.OUTPUT_NOT_FINITE.at(name, f"{gap.not_finite:,} values are NaN or infinite, but not in the source")
    if gap.misshapen:
        expected, found = gap.misshapen
        boxes = len(expected) == len(found) and "NonMaxSuppression" in upstream_ops(source.graph.values[name])
        message = f"its shape is {list(found)}, but the source's is {list(expected)}"
        if boxes and not has_bounds(settings):
            message += ", as NonMaxSuppression kept other boxes; such samples were not compared"
            return rules.OUTPUT_SHAPE_CHANGED.at(name, message, severity=Severity.WARNING)
        return rules.OUTPUT_SHAPE_CHANGED.at(name, message)
    passed = "; ".join(_passed(gap, settings))
    return rules.OUTPUT_OUT_OF_BOUNDS.at(name, passed) if passed else None


def _passed(gap: Gap, settings: RunSettings) -> Iterator[str]:
    if gap.not_close and (settings.rtol is not None or settings.atol is not None):
        yield (
            f"{gap.not_close:,} values differ by more than rtol {gap.rtol:g} and atol {gap.atol:g} allow "
            f"(the largest difference is {gap.max_diff:.3g})"
        )
    if settings.min_sqnr is not None and not gap.sqnr >= settings.min_sqnr:
        yield f"its SQNR is {gap.sqnr:.2f} dB, below the bound of {settings.min_sqnr:g} dB"
    if settings.min_cosine is not None and not gap.cosine >= settings.min_cosine:
        yield f"its cosine is {gap.cosine:.6f}, below the bound of {settings.min_cosine:g}"


def upstream_ops(value: Value, through: Collection[str] | None = None) -> set[str]:
    """The operators that a value comes from: all of them, or as far back as it passes only `through` these."""
    seen, queue = set(), [value]
    while queue:
        node = queue.pop().producer
        if node is not None and node not in seen:
            seen.add(node)
            if through is None or node.op in through:
                queue += filter(None, node.inputs if through is None else node.inputs[:1])
                queue += (output for graph in node.subgraphs for output in graph.outputs)
    return {node.op for node in seen}


def summary(gaps: Gaps, failing: Collection[str], error: str | None) -> dict[str, Any]:
    """The six fields that `VerificationReport` has too. An output is close unless it is among the `failing`."""
    details: list[dict[str, Any]] = [
        {
            "index": index,
            "name": name,
            "shape": list(gap.shape or ()),
            "is_close": name not in failing,
            "max_diff": gap.max_diff,
            "mean_diff": gap.mean_diff,
            "sqnr_db": sqnr_fact(gap),
            "cosine": round(gap.cosine, 6) if gap.count else None,
            "top1_agreement": gap.top1 and round(gap.top1, 4),
        }
        for index, (name, gap) in enumerate(gaps.items())
    ]
    for entry, gap in zip(details, gaps.values(), strict=True):
        if entry["name"] in failing and (gap.not_finite or gap.misshapen or gap.shape is None):
            entry |= {"max_diff": float("inf"), "mean_diff": float("inf")}
    return {
        "is_valid": error is None,
        "max_diff": max((entry["max_diff"] for entry in details), default=float("inf")),
        "mean_diff": max((entry["mean_diff"] for entry in details), default=float("inf")),
        "num_outputs": len(gaps),
        "output_details": details,
        "error_message": error,
    }


def sqnr_fact(gap: Gap | None) -> float | None:
    return round(gap.sqnr, 2) if gap and gap.count else None
