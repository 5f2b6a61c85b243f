"""Equalization, SmoothQuant and AWQ scale one layer's output channels, and divide the next layer's weights to match.

Any permutation of scales also looks like such a rescale, so one counts as explained only once it is seen undone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from validator.formats.onnx.checks.weights.assessment import Assessment, Measured, Unmeasured
from validator.formats.onnx.checks.weights.carried import Rescale
from validator.formats.onnx.checks.weights.tracer import Tracer
from validator.formats.onnx.graph import traits
from validator.formats.onnx.match.layers import Layer
from validator.formats.onnx.match.matching import Matching
from validator.formats.onnx.match.operands import Operand, Role
from validator.weights.causes import Cause, Diagnosis
from validator.weights.verdict import State


def explain_rescales(matching: Matching, results: Sequence[Assessment]) -> list[Assessment]:
    """Give the results again, with new verdicts for the tensors that differ from their source by a rescale."""
    tracer = Tracer(matching, results)
    tracer.trace()
    latest = dict(tracer.results)
    is_lone = _is_only_change(matching, list(latest.values()))
    for rescale in tracer.rescales:
        latest.update(_settle(rescale, latest, is_lone=is_lone))
    return [latest[result.operand] for result in results]


def _is_only_change(matching: Matching, results: Sequence[Assessment]) -> bool:
    """A rescale takes two: a second tensor that changed, or a layer that came or went."""
    changed = 0
    for result in results:
        is_sound = isinstance(result, Measured) and result.verdict.sound
        changed += not is_sound and result.operand.role is not Role.BIAS and result.operand.source.size > 1
    unmatched = (layer for side in (matching.source, matching.target) for layer in side.all)
    return changed < 2 and not any(_scales_channels(layer) for layer in unmatched if layer not in matching.taken)


def _scales_channels(layer: Layer) -> bool:
    if layer.kind not in traits.GAIN_INPUTS and not layer.weight:
        return False
    return any(constant.size != 1 for constant in layer.constants)


def _settle(rescale: Rescale, latest: dict[Operand, Assessment], *, is_lone: bool) -> dict[Operand, Assessment]:
    """Give the new results of a rescaled tensor and of its biases."""
    result = latest[rescale.operand]
    if not isinstance(result, Measured):
        return {}
    if rescale.confirmed and not (rescale.refuted or rescale.unknown):
        return _explained(rescale, result, latest)
    if result.verdict.sound:
        return {}

    refuted = rescale.refuted
    if rescale.unknown and is_lone:
        refuted = refuted or "no other tensor has changed to undo that"
    if refuted:
        diagnosis = Diagnosis(Cause.RESCALE_NOT_UNDONE, refuted)
        verdict = replace(result.verdict, state=State.WRONG, diagnosis=diagnosis, doubt="")
    else:
        verdict = replace(result.verdict, doubt=rescale.unknown or result.verdict.doubt)
    changes: dict[Operand, Assessment] = {rescale.operand: replace(result, verdict=verdict)}
    for operand, _ in rescale.biases:
        bias = latest[operand]
        if isinstance(bias, Measured) and bias.has_failed:
            changes[operand] = Unmeasured(bias.operand, f"it is scaled along with {result.name}, which is not verified")
    return changes


def _explained(rescale: Rescale, result: Measured, latest: dict[Operand, Assessment]) -> dict[Operand, Assessment]:
    explanation = "smoothed" if rescale.operand.role is Role.OTHER else "equalized"
    changes: dict[Operand, Assessment] = {
        rescale.operand: replace(result, verdict=rescale.verdict, explanation=explanation)
    }
    for operand, verdict in rescale.biases:
        changes[operand] = Measured(latest[operand].operand, verdict, explanation)
    return changes
