"""Slices of an output that became constant. They can be a small share of its power, so the SQNR does not show them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from validator.formats.onnx.checks.outputs.bench import Bench, Gaps, Run
from validator.formats.onnx.checks.outputs.bounds import upstream_ops
from validator.formats.onnx.runtime.metrics import Spans
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.tensors.lazy import Array

# Channels come last, or right after the batch.
AXES = (-1, 1)
# Values that cover two codes fall on one of them this many times in a row less than once in a hundred.
MIN_VALUES = 8
# Scores between 0 and 1 that cover this much would keep two codes even at two bits.
SCORE_SPREAD = 1 / 3
_LAYOUT = ("Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten")


def collapsed_slices(bench: Bench, twin: Run, quantized: Run, gaps: Gaps) -> Iterator[Finding]:
    """`gaps` are those of the two runs. The twin is the reference, since coarse weights may silence a channel."""
    spans = {(name, axis): (Spans(axis), Spans(axis)) for name in bench.outputs for axis in AXES}
    for name, *arrays in bench.pairs(twin, quantized):
        for axis in AXES:
            for span, array in zip(spans[name, axis], arrays, strict=True):
                span.add(array)
    for name, gap in gaps.items():
        if gap.misshapen or gap.not_finite or not gap.count:
            continue
        joined = "Concat" in upstream_ops(bench.source.graph.values[name], _LAYOUT)
        step = math.sqrt(12 * gap.error / gap.count)  # of the rounding that would make the output's error
        for axis in AXES:
            expected, found = spans[name, axis]
            if min(expected.count, found.count) < MIN_VALUES:
                continue
            constant, spread = found.high == found.low, expected.high - expected.low
            scores = constant & (expected.low >= 0) & (expected.high <= 1) & (spread >= SCORE_SPREAD) & joined
            lost = scores | (constant & (spread > 2 * step) & (spread > (gap.high - gap.low) / 255))
            if lost.any():
                severity = Severity.ERROR if scores.any() else Severity.WARNING
                yield rules.OUTPUT_SLICE_COLLAPSED.at(name, _message(lost, expected, found), severity=severity)
                break


def _message(lost: Array, expected: Spans, found: Spans) -> str:
    indexes = np.flatnonzero(lost)
    listed = ", ".join(map(str, indexes[:8])) + (", ..." if len(indexes) > 8 else "")
    return (
        f"{len(indexes):,} of {len(lost):,} slices along axis {found.axis} ({listed}) are constant, the first at "
        f"{found.low[indexes[0]]:.3g}, where the float model gives {expected.low[lost].min():.3g} to "
        f"{expected.high[lost].max():.3g}"
    )
