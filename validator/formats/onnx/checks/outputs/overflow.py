"""Float16 values that overflow, shown to matter by running the model with their infinities put in."""

from __future__ import annotations

import math

from validator.formats.onnx.checks.outputs import wording
from validator.formats.onnx.checks.outputs.allowance import arithmetic_error
from validator.formats.onnx.runtime.bench import Bench, Runs
from validator.formats.onnx.runtime.float16 import find_overflows, run_overflowing
from validator.rules import outputs as rules
from validator.runners.failures import RunFailure
from validator.steps.outputs.outcome import Outcome


def check_overflow(bench: Bench, runs: Runs) -> tuple[Outcome, str | None]:
    """Give the findings, and why the values could not be watched, if so."""
    try:
        overflows = find_overflows(bench)
        if not overflows:
            return Outcome(), None
        # A mask's fill may overflow downwards, which does no harm, so any value that overflows upwards comes first.
        first = min(overflows, key=lambda each: each.peak < 0)
        overflowing = run_overflowing(bench, [each.value for each in overflows], bench.samples[first.sample])
    except RunFailure as failure:
        return Outcome(), f"the float16 values could not be watched: {failure}"

    before = bench.differences([runs.source[first.sample]], [runs.quantized[first.sample]])
    after = bench.differences([runs.source[first.sample]], [overflowing])
    change = bench.differences([runs.quantized[first.sample]], [overflowing])
    harmed = [
        name
        for name, each in after.items()
        if each.not_finite
        or change[name].error > arithmetic_error(each, bench.quantized)
        # If the CPU provider rounded the value too, the model as it ran shows the harm.
        or (math.isinf(first.peak) and first.peak > 0 and before[name].error > before[name].signal / 2)
    ]
    if not harmed:
        return Outcome(), None
    node = first.node
    peak = "more than 65,504" if math.isinf(first.peak) else f"{first.peak:.3g}, where float16 ends at 65,504"
    message = (
        f"{node.label} ({node.op}) computes {peak}; on a runtime that computes in float16, as a GPU does, "
        f"{harmed[0]} is {wording.distance(after[harmed[0]])} from the source"
    )
    related = list(dict.fromkeys(each.node.label for each in overflows if (each.peak < 0) == (first.peak < 0)))
    return Outcome((rules.FLOAT16_OVERFLOW.at(node.label, message, related=related),), frozenset(harmed)), None
