"""Slices of an output that became constant. They can be a small share of its power, so the SQNR does not show them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.walk import upstream
from validator.formats.onnx.runtime.bench import Bench, Run
from validator.report import Finding, Severity, first_few
from validator.rules import outputs as rules
from validator.runners.metrics import Difference, Differences, SliceSpans
from validator.tensors.lazy import Array

# Channels come last, or right after the batch.
CHANNEL_AXES = (-1, 1)
# Values that cover two codes fall on one of them this many times in a row less than once in a hundred.
MIN_VALUES = 8
# Scores between 0 and 1 that cover this much would keep two codes even at two bits.
SCORE_SPREAD = 1 / 3


class _Slices(NamedTuple):
    """One output along one axis, in both runs."""

    expected: SliceSpans
    found: SliceSpans


def collapsed_slices(bench: Bench, reference: Run, quantized: Run, differences: Differences) -> Iterator[Finding]:
    """`differences` are those of the two runs. The twin is the best reference: coarse weights may silence a channel."""
    comparable = [name for name in bench.outputs if _is_comparable(differences[name])]
    slices = {name: [_Slices(SliceSpans(axis), SliceSpans(axis)) for axis in CHANNEL_AXES] for name in comparable}
    for pair in bench.pairs(reference, quantized):
        for along_axis in slices.get(pair.name, ()):
            along_axis.expected.add(pair.reference)
            along_axis.found.add(pair.other)
    for name in comparable:
        output = bench.interface.graph.values[name]
        findings = (_check_axis(output, along_axis, differences[name]) for along_axis in slices[name])
        if finding := next(filter(None, findings), None):
            yield finding


def _is_comparable(difference: Difference) -> bool:
    return difference.count > 0 and not (difference.shape_mismatch or difference.not_finite)


def _check_axis(output: Value, slices: _Slices, difference: Difference) -> Finding | None:
    expected, found = slices
    if min(expected.count, found.count) < MIN_VALUES:
        return None
    is_constant = found.high == found.low
    spread = expected.high - expected.low
    is_concatenated = any(node.op == "Concat" for node in upstream(output, traits.KEEP_VALUES))
    is_score = (expected.low >= 0) & (expected.high <= 1) & (spread >= SCORE_SPREAD)
    lost_scores = is_constant & is_score & is_concatenated
    # The step of the rounding that would make the output's error, and of rounding the output to eight bits.
    error_step = math.sqrt(12 * difference.error / difference.count)
    output_step = (difference.high - difference.low) / 255
    lost = lost_scores | (is_constant & (spread > max(2 * error_step, output_step)))
    if not lost.any():
        return None
    return _finding(output.name, lost, slices, Severity.ERROR if lost_scores.any() else Severity.WARNING)


def _finding(output: str, lost: Array, slices: _Slices, severity: Severity) -> Finding:
    expected, found = slices
    indexes = [str(index) for index in np.flatnonzero(lost)]
    message = (
        f"{len(indexes):,} of {len(lost):,} slices along axis {found.axis} ({first_few(indexes, 8)}) are constant, "
        f"the first at {found.low[lost][0]:.3g}, where the float model gives {expected.low[lost].min():.3g} to "
        f"{expected.high[lost].max():.3g}"
    )
    return rules.OUTPUT_SLICE_COLLAPSED.at(output, message, severity=severity, related=indexes)
