"""Is a weight sound once each of its channels is given a factor?"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.weights.assessment import Assessment
from validator.formats.onnx.match.operands import Frame
from validator.tensors.lazy import CHUNK, Mapped, boxes
from validator.weights.decide import RELATED, State, Verdict, judge
from validator.weights.factors import Factor, Fit, fit, fit_without_outliers
from validator.weights.measure import Comparison

# Damage drags a fit towards itself. Each round without the outliers takes away most of that pull.
TRIMMING_ROUNDS = 4


class Refit(NamedTuple):
    verdict: Verdict
    inputs: Factor
    outputs: Factor


def _judged(frame: Frame, comparison: Comparison, found: Fit) -> tuple[Verdict, Comparison]:
    shape = frame.found.shape
    expected = Mapped(np.multiply, frame.expected, found.lazy(shape))
    rescaled = comparison.against(expected, Mapped(np.multiply, Mapped(np.abs, expected), found.doubt(shape)))
    return judge(rescaled, frame.inputs, fitted=True), rescaled


def _keeps_signs(comparison: Comparison) -> bool:
    """Positive factors keep every sign, and unrelated values half of them. A sample tells which is nearer."""
    box = next(boxes(comparison.found.shape))
    signs = np.sign(comparison.found.decode(box)) * np.sign(comparison.expected.full(box))
    return bool(np.count_nonzero(signs < 0) <= np.count_nonzero(signs > 0) / 3)


def refit(result: Assessment) -> Refit | None:
    """None if no factors make it sound. If they do but for some damage, `result` is changed to show that damage."""
    assert result.verdict is not None
    frame, comparison = result.compare()
    if max(prod(frame.inputs), prod(frame.outputs)) > CHUNK or not _keeps_signs(comparison):
        return None
    found = first = fit(comparison, frame.inputs, frame.outputs)
    verdict, rescaled = _judged(frame, comparison, found)
    latest, direct = verdict, result.verdict.deviation
    # Any error can be trimmed a little by fitting; a rescale accounts for much of it.
    idle = bool(direct and verdict.deviation and verdict.deviation.noise > 3 / 4 * direct.noise)
    untrimmed = result.sound or result.step or (idle and prod(frame.found.shape) > CHUNK)
    for round_ in range(0 if untrimmed else TRIMMING_ROUNDS):
        if latest.sound or latest.local or latest.deviation is None or latest.deviation.correlation < RELATED:
            break
        # Floats have no rounding error to stay above, so for them the limit can tighten tenfold each round.
        found = fit_without_outliers(comparison, found, latest.deviation.noise / 100 ** (round_ * frame.found.is_float))
        latest, rescaled = _judged(frame, comparison, found)
    if latest.local and not result.sound and direct and latest.deviation:
        if 4 * latest.deviation.off < direct.off:
            result.verdict, result.rescaled = latest, rescaled
        if result.state is State.WRONG:
            return None
    if idle and not result.sound:
        verdict = Verdict(State.WRONG)
    # Tuning adds its own error to that of rounding, and the factors are that much less certain.
    spread = max(2.0, 4 * verdict.deviation.rms) if verdict.deviation else 2.0 if result.step else 1.0
    inputs, outputs = (Factor(part.value, part.bound * spread) for part in first)
    if verdict.state is not State.WRONG and not any((part.value < -part.bound).any() for part in (inputs, outputs)):
        return Refit(verdict, inputs, outputs)
    return refit(result) if not result.verdict.local and result.coarsen() else None
