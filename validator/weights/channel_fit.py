"""Judges a weight whose channels were rescaled, as by equalization, SmoothQuant or AWQ.

Wrong or permuted scales look the same, so a format must see a fitted factor undone elsewhere before it accepts it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from validator.tensors.lazy import CHUNK, Mapped, boxes, release_buffers
from validator.weights import thresholds
from validator.weights.decide import decide, decide_on_codes, may_have_dropped_inputs
from validator.weights.deviation import Deviation
from validator.weights.factors import ONE, Factor, Fit, fit, fit_without_outliers
from validator.weights.measure import GridComparison
from validator.weights.pair import WeightPair
from validator.weights.verdict import State, Verdict

# Damage drags a fit towards itself. Each round without the outliers takes away most of that pull.
TRIMMING_ROUNDS = 4
# Floats have no rounding error to stay above, so for them each round's limit has this much less power.
FLOAT_TIGHTENING = 100
# A factor's bound assumes errors of half a step. Tuned codes reach this many times their RMS error, and a step or more.
BOUND_PER_RMS_STEP = 4
TUNED_BOUND = 2.0


@dataclass(frozen=True)
class ChannelFit:
    inputs: Factor
    outputs: Factor
    """The two are only fixed up to a constant that one gains and the other loses."""
    verdict: Verdict
    """Under those factors. If it is wrong, the weight has local damage, whatever the factors account for."""
    pair: WeightPair
    """What that verdict was reached on."""


def with_factors(
    pair: WeightPair, *, inputs: Factor = ONE, outputs: Factor = ONE, explanation: str = "", fitted: bool = False
) -> WeightPair:
    """Multiply a pair's expected values by factors, whose bounds become the pair's uncertainty.

    Each factor broadcasts to the tensor, or has one value for each of the pair's channels. Say `fitted` if one of
    them was fitted to this very tensor.
    """
    if pair.channels:
        inputs = _laid_out(inputs, pair.channels.inputs)
        outputs = _laid_out(outputs, pair.channels.outputs)
    shape = pair.expected.shape
    factors = Fit(inputs, outputs)
    gain = factors.lazy(shape)
    expected = Mapped(np.multiply, pair.expected, gain)
    with np.errstate(all="ignore"):
        uncertainty = Mapped(np.multiply, Mapped(np.abs, expected), factors.doubt(shape))
    return replace(
        pair,
        expected=expected,
        magnitude=expected if pair.magnitude in (None, pair.expected) else pair.magnitude,
        uncertainty=uncertainty,
        gain=Mapped(np.multiply, pair.gain, gain) if pair.gain else gain,
        fitted=fitted or pair.fitted,
        explanation=explanation or pair.explanation,
    )


def _laid_out(factor: Factor, shape: tuple[int, ...]) -> Factor:
    if factor.value.size != prod(shape):
        return factor
    return Factor(factor.value.reshape(shape), np.broadcast_to(factor.bound, factor.value.shape).reshape(shape))


def fit_channels(pair: WeightPair, direct: Verdict | None = None) -> ChannelFit | None:
    """Fit a positive factor to each channel of a weight, or give None if no such factors account for its error.

    `direct` is the pair's verdict without factors, if that is at hand.
    """
    if not may_be_rescaled(pair):
        return None
    with np.errstate(all="ignore"):
        found = _fit_channels(GridComparison(pair), direct or decide(pair))
    release_buffers()
    return found


def may_be_rescaled(pair: WeightPair) -> bool:
    """Whether a weight has channels to fit, and a sample of it has kept its signs as under positive factors."""
    stored = pair.stored.encoded()
    if stored is None or pair.channels is None or max(map(prod, pair.channels)) > CHUNK or not pair.size:
        return False
    box = next(boxes(stored.shape))
    with np.errstate(all="ignore"):
        signs = np.sign(stored.decode(box)) * np.sign(pair.expected.full(box))
    release_buffers()
    return bool(np.count_nonzero(signs < 0) <= thresholds.MAX_OPPOSED_SIGNS * np.count_nonzero(signs > 0))


def _fit_channels(comparison: GridComparison, direct: Verdict) -> ChannelFit | None:
    assert comparison.pair.channels is not None
    first = _judged(comparison, fit(comparison, comparison.pair.channels))
    pair = comparison.pair
    if direct.sound:
        return _accepted(first, is_tuned=pair.fitted)
    is_idle = _gains_little(direct.deviation, first.verdict.deviation)
    latest = first
    is_too_slow = is_idle and pair.size > CHUNK  # trimming reads the tensor many times over
    if not (is_too_slow or pair.fitted):
        latest = _trimmed(comparison, first)
    if latest.verdict.local and _leaves_few_off(direct.deviation, latest.verdict.deviation):
        return latest
    if latest.verdict.local and direct.state is State.WRONG:
        return replace(latest, verdict=direct, pair=pair)
    if is_idle or _only_drops_inputs(first, direct):
        return None
    return _accepted(first, is_tuned=pair.fitted)


def _only_drops_inputs(found: ChannelFit, direct: Verdict) -> bool:
    """Whether the factors are 1, but for the zeros of GPTQ's dead inputs. No other layer has to undo those."""
    if direct.deviation is None or not may_have_dropped_inputs(direct.deviation):
        return False
    is_live = found.inputs.value != 0
    live = Factor(found.inputs.value[is_live], found.inputs.bound[is_live])
    shared = live.mean((0,))
    return live.agrees(shared) and not found.outputs.times(shared).significant


def _judged(comparison: GridComparison, factors: Fit) -> ChannelFit:
    pair = with_factors(comparison.pair, inputs=factors.inputs, outputs=factors.outputs, fitted=True)
    return ChannelFit(factors.inputs, factors.outputs, decide_on_codes(GridComparison(pair, comparison.ends)), pair)


def _gains_little(before: Deviation | None, after: Deviation | None) -> bool:
    if before is None or after is None:
        return False
    return after.noise > thresholds.LEFT_AFTER_RESCALE * before.noise


def _leaves_few_off(before: Deviation | None, after: Deviation | None) -> bool:
    if before is None or after is None:
        return False
    return after.off < thresholds.OFF_AFTER_RESCALE * before.off


def _trimmed(comparison: GridComparison, latest: ChannelFit) -> ChannelFit:
    """Fit again without the outliers, until the weight is sound or its damage stands out."""
    for done in range(TRIMMING_ROUNDS):
        verdict = latest.verdict
        error = verdict.deviation
        if verdict.sound or verdict.local or error is None or error.correlation < thresholds.MIN_CORRELATION:
            break
        noise = error.noise / FLOAT_TIGHTENING**done if comparison.stored.is_float else error.noise
        latest = _judged(comparison, fit_without_outliers(comparison, Fit(latest.inputs, latest.outputs), noise))
    return latest


def _accepted(found: ChannelFit, *, is_tuned: bool) -> ChannelFit | None:
    """Widen the factors' bounds for tuned codes, and refuse a fit that is wrong or has a negative factor.

    A few factors may be zero, for channels that are dead or lost in rounding.
    """
    if found.verdict.state is State.WRONG:
        return None
    error = found.verdict.deviation
    widening = TUNED_BOUND if is_tuned else 1.0
    if error is not None:
        widening = max(TUNED_BOUND, BOUND_PER_RMS_STEP * error.rms_steps)
    inputs, outputs = (Factor(factor.value, factor.bound * widening) for factor in (found.inputs, found.outputs))
    if any((factor.value < -factor.bound).any() for factor in (inputs, outputs)):
        return None
    if any(np.count_nonzero(factor.value) <= factor.value.size / 2 for factor in (inputs, outputs)):
        return None
    return replace(found, inputs=inputs, outputs=outputs)
