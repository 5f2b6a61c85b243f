"""Equalization, SmoothQuant and AWQ scale one layer's output channels, and divide the next layer's weights to match.

Any permutation of scales also looks like such a rescale, so one counts as explained only once it is seen undone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from validator.formats.onnx.checks.weights.carried import Rescale
from validator.formats.onnx.checks.weights.in_graph import InGraph
from validator.formats.onnx.checks.weights.tracer import Tracer
from validator.formats.onnx.graph import traits
from validator.formats.onnx.match.layers import Layer, Layers
from validator.formats.onnx.match.matching import Matching
from validator.formats.onnx.match.operands import Role
from validator.tensors.lazy import Array
from validator.weights import thresholds
from validator.weights.causes import Cause, Diagnosis
from validator.weights.excuse import EQUALIZED, SMOOTHED, Excuse, Grounds
from validator.weights.verdict import State

# Rescales. With more of them than this, each is taken to have a partner: seeking one takes quadratic time.
MAX_PARTNERS = 1000


def explain_rescales(layers: Layers, pairs: Sequence[InGraph], matching: Matching | None = None) -> None:
    """Prove a rescale if:

    1. the tensor is sound under a positive factor for each channel;
    2. every path from it ends in a layer or Mul that undoes those factors, and its biases have them too.

    If a path ends elsewhere, as in a Sigmoid, a residual sum or an output, the tensor is wrong. If one cannot be
    followed, the rescale is excused without proof, provided that something else changed which could undo it.
    `layers` are the source's if there is a `matching` of two graphs, and else the model's own.
    """
    if not any(each.has_failed for each in pairs):
        return
    tracer = Tracer(layers, pairs, matching)
    tracer.trace()
    partners = _Partners(tracer, pairs)
    refuted = [rescale.refuted or partners.why_alone(rescale) for rescale in tracer.rescales]
    for rescale, refutation in zip(tracer.rescales, refuted, strict=True):
        if rescale.confirmed and not (refutation or rescale.unknown):
            _prove(rescale)
        elif not rescale.counterpart.verdict.sound:
            _leave_unproven(rescale, refutation)


class _Partners:
    """A rescale takes two: a second tensor with the inverse factors, or a layer that came or went."""

    def __init__(self, tracer: Tracer, pairs: Sequence[InGraph]) -> None:
        self.rescales = tracer.rescales
        unsound = [each for each in pairs if not each.verdict.sound and each.role is not Role.BIAS]
        spare = [layer for layer in tracer.unpaired_layers if layer.kind in traits.GAIN_INPUTS or layer.weight]
        self.is_only_change = sum(each.size > 1 for each in unsound) < 2
        self.has_spare_channels = any(map(_has_channels, spare))
        # Factors cannot be fitted to a scalar, to a tensor that was not read, or to one that is wrong in other ways.
        fitted = {rescale.counterpart for rescale in self.rescales}
        unfitted = (each for each in unsound if each not in fitted)
        self.has_unseen_partner = bool(spare) or any(each.verdict.state is not State.DOUBTFUL for each in unfitted)

    def why_alone(self, rescale: Rescale) -> str:
        if not rescale.unknown or self.has_spare_channels:
            return ""
        if self.is_only_change:
            return "no other tensor has changed to undo that"
        if self.has_unseen_partner or len(self.rescales) > MAX_PARTNERS:
            return ""
        others = (other for other in self.rescales if other is not rescale)
        theirs = [logs for other in others for logs in _departures(other)]
        if any(_may_cancel(ours, logs) for ours in _departures(rescale) for logs in theirs):
            return ""
        return "no other tensor has the factors that would undo that"


def _has_channels(layer: Layer) -> bool:
    return any(constant.size != 1 for constant in layer.constants)


def _departures(rescale: Rescale) -> list[Array]:
    """Give the logarithms of the factors that vary by channel, less their mean; or else the one common factor's."""
    varying = []
    common = 0.0
    for factor in rescale.factors:
        logs = np.log(np.where(factor.value > 0, factor.value, 1))
        common += float(logs.mean())
        if not factor.agrees(factor.mean(tuple(range(factor.value.ndim)))):
            varying.append(logs.ravel() - logs.mean())
    return varying or [np.array([common])]


def _may_cancel(ours: Array, theirs: Array) -> bool:
    if ours.size != theirs.size:  # a Concat, a Split or shared heads may lie between
        return min(ours.size, theirs.size) > 1
    left = np.sum((ours + theirs) ** 2)
    return bool(left < thresholds.LEFT_AFTER_REFIT * (np.sum(ours**2) + np.sum(theirs**2)))


def _prove(rescale: Rescale) -> None:
    each = rescale.counterpart
    explanation = SMOOTHED if each.role is Role.OTHER else EQUALIZED
    if rescale.fit:
        each.hold_to(replace(rescale.fit.pair, explanation=explanation), rescale.fit.verdict)
    else:
        each.excuse = Excuse(Grounds.RESCALE, explanation, proven=True)
    for bias, pair, verdict in rescale.biases:
        bias.hold_to(replace(pair, explanation=explanation), verdict)


def _leave_unproven(rescale: Rescale, refutation: str) -> None:
    each = rescale.counterpart
    if refutation:
        diagnosis = Diagnosis(Cause.RESCALE_NOT_UNDONE, refutation)
        each.verdict = replace(each.verdict, state=State.WRONG, diagnosis=diagnosis, doubt=None)
    elif rescale.unknown:
        each.excuse = Excuse(Grounds.RESCALE, rescale.unknown)
    for bias, _, _ in rescale.biases:
        if bias.has_failed:
            bias.excuse = Excuse(Grounds.RESCALE, f"it is scaled along with {each.name}, which is not verified")
