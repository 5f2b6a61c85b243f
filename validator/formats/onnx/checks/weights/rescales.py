"""Equalization, SmoothQuant and AWQ scale one layer's output channels, and divide the next layer's weights to match.

Any permutation of scales also looks like such a rescale, so one counts as explained only once it is seen undone.
This follows each factor through the source graph to the layers that should undo it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.weights.assessment import Assessment
from validator.formats.onnx.checks.weights.biases import multiple_of_source
from validator.formats.onnx.checks.weights.refit import Refit, refit
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.match.layers import HEAVY, SCALE_SHIFT, SHAPE_ONLY, Layer
from validator.formats.onnx.match.matching import Match, Matching
from validator.formats.onnx.match.operands import Role
from validator.tensors.lazy import CHUNK, InMemory, Mapped, Shape
from validator.weights.decide import FEW, State, Verdict, judge
from validator.weights.factors import ONE, UNKNOWN, Factor, fit
from validator.weights.measure import RECOMPUTED, Comparison

# f(a x) = a f(x) for a positive factor on each channel. Quark also equalizes across the Clip of a ReLU6.
_PASSES = frozenset(
    {
        *("Relu", "LeakyRelu", "PRelu", "Clip", "Neg", "Abs", "Pad", "Resize", "Upsample", "Expand"),
        *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceSum"),
        *("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"),
    }
)
# These certainly compute something else once their input is scaled.
_BLOCKS = frozenset(
    {
        *("Add", "Sub", "Sum", "Mul", "MatMul", "Exp", "Log", "Sqrt", "Pow", "Erf", "ArgMax", "TopK"),
        *("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Tanh", "Softmax", "LogSoftmax", "Softplus", "Mish"),
        *("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Elu", "Selu", "LSTM", "GRU", "RNN"),
        *("LayerNormalization", "RMSNormalization", "SkipLayerNormalization", "BatchNormalization"),
    }
)
# Which input is the gain and which the shift.
_GAINS = {
    "Mul": (1, None),
    "Div": (1, None),
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1, None),
    "InstanceNormalization": (1, 2),
    "GroupNormalization": (1, 2),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2, None),
    SCALE_SHIFT: (1, 2),
}
_LOOK_BACK = 8
# Fitting reads a weight several times over. After this many large ones that no fit explains, the verdict is clear.
_ENOUGH_WRONG = 8


@dataclass(eq=False)
class _Rescale:
    """A weight or gain that is sound, as `verdict` says, once each channel is given a factor."""

    result: Assessment
    verdict: Verdict
    confirmed: bool = False
    refuted: str = ""
    unknown: str = ""
    shifts: list[tuple[Assessment, Verdict]] = field(default_factory=list)
    """Its biases, each with its verdict under the same factors."""


class _Carried(NamedTuple):
    """The factor by which an activation of the quantized model exceeds the source's."""

    factor: Factor
    origins: tuple[_Rescale, ...] = ()

    def confirm(self) -> None:
        for origin in self.origins:
            origin.confirmed = True

    def stop(self, where: str, certain: bool) -> None:
        for origin in self.origins if self.factor.significant else ():
            if certain:
                origin.refuted = origin.refuted or f"the factors reach {where}, which does not undo them"
            else:
                origin.unknown = origin.unknown or f"its channels were rescaled, and {where} may or may not undo that"

    def times(self, other: _Carried) -> _Carried:
        return _Carried(self.factor.times(other.factor), tuple(dict.fromkeys((*self.origins, *other.origins))))

    def fits(self, other: _Carried) -> bool:
        return len({self.factor.value.size, other.factor.value.size} - {1}) < 2

    def laid_out(self, inputs: Shape) -> Factor | None:
        """By input channel of the next layer. Flattening an image repeats each channel's factor."""
        repeats, rest = divmod(prod(inputs), self.factor.value.size)
        return None if rest else Factor(*(np.repeat(part, repeats).reshape(inputs) for part in self.factor))


class _Tracer:
    def __init__(self, pairs: Matching, results: Sequence[Assessment]) -> None:
        self.pairs, self.layers = pairs, pairs.source
        self.results: dict[Layer, list[Assessment]] = {}
        for result in results:
            if result.operand.match:
                self.results.setdefault(result.operand.match.source, []).append(result)
        self.carried: dict[Value | None, _Carried] = {}
        self.rescales: list[_Rescale] = []
        self.wrong = 0

    def visit(self, node: Node) -> None:
        op, inputs = self.layers.acts_as(node)
        arriving, layer = [self.carried.get(value) for value in inputs], self.layers.at(node)
        if op in SHAPE_ONLY or not (layer or any(arriving)):
            return
        layers = self.layers.by_node.get(node, ())
        weights = [r for part in layers for r in self.results.get(part, ()) if r.operand.role is Role.WEIGHT]
        for result in weights:
            assert result.operand.match is not None
            match = result.operand.match
            leaving = self._weight(match, result, self.carried.get(match.source.data))
            self._send(match.folded[-1].output if match.folded else match.source.output, leaving)
        if not weights:
            passing = self._through(node, op, arriving, layer) if any(arriving) else None
            self._send(node.output, self._gain(layer, passing) if layer and layer.kind in _GAINS else passing)

    def _send(self, value: Value | None, carried: _Carried | None) -> None:
        if value is not None and carried is not None:
            self.carried[value] = carried
            if value.is_output:
                carried.stop(f"the graph output {value.name}", certain=value.graph.owner is None)

    def _through(self, node: Node, op: str, found: list[_Carried | None], layer: Layer | None) -> _Carried | None:
        first, *others = arriving = [carried for carried in found if carried]
        if not others and found[0] and (op in _PASSES or op == "Div" or node in self.layers.plumbing):
            return first
        if op == "MatMul" and layer is None and found[-1]:  # attention mixes values, and keeps their channels
            if found[0]:
                found[0].stop(node.label, certain=False)
            return found[-1]
        if op == "Mul" and all(first.fits(other) for other in others):
            return first.times(others[0]) if others else first
        if op == "Concat" and node.integer("axis", 0) == 1 and (joined := self._joined(node, found)):
            return joined
        if op in ("Add", "Sub") and layer is not None:
            self._shift(self.results.get(layer, []), first)
            return first
        if (
            op in ("Add", "Sub", "Sum")
            and all(found)
            and all(first.fits(c) and first.factor.agrees(c.factor) for c in others)
        ):
            return _Carried(first.factor, tuple(dict.fromkeys(origin for c in arriving for origin in c.origins)))
        # A layer that the quantized model lacks cannot stop anything: it may be where the factors come from.
        gone = layer is not None and layer not in self.pairs.matches
        certain = op in _BLOCKS and not gone
        for carried in arriving:
            carried.stop(node.label, certain)
        return (
            None if certain or not any(c.factor.significant or not c.origins for c in arriving) else _Carried(UNKNOWN)
        )

    def _joined(self, node: Node, found: list[_Carried | None]) -> _Carried | None:
        """The factors of feature maps that a Concat stacks along their channels."""
        factors = []
        for value, carried in zip(node.inputs, found, strict=True):
            if carried is None or not carried.origins:
                width, filler = self._channels(value), carried.factor if carried else ONE
                if not width:
                    return None
                factors.append(Factor(*(np.repeat(part, width) for part in filler)))
            else:
                factors.append(carried.factor)
        origins = dict.fromkeys(origin for carried in found if carried for origin in carried.origins)
        return _Carried(Factor(*map(np.concatenate, zip(*factors, strict=True))), tuple(origins))

    def _channels(self, value: Value | None) -> int:
        for _ in range(_LOOK_BACK):
            node = value.producer if value else None
            layer = node and (self.layers.at(node) or self.layers.owner.get(node))
            if layer and layer.weight:
                return layer.channels if layer.channels <= CHUNK else 0
            if node is None or node.op in ("Concat", "Split", "Slice", "Reshape", "Transpose", "Flatten"):
                break
            value = layer.data if layer else node.input(0)
        return 0

    def _gain(self, layer: Layer, passing: _Carried | None) -> _Carried | None:
        """A norm's or a Mul's gain that was changed channel by channel."""
        gain, shift = (layer.operands.get(slot) if slot else None for slot in _GAINS[layer.kind])
        results = self.results.get(layer, [])
        result = next((result for result in results if result.operand.source is gain), None)
        if result is None or gain is None or result.verdict is None or result.sound:
            return passing
        if result.verdict.local or not 1 < gain.size == max(gain.shape) <= CHUNK:
            return _Carried(UNKNOWN)
        comparison = result.compare()[1]
        factor = fit(comparison, (1,) * len(comparison.found.shape), comparison.found.shape).outputs.flat()
        if not (factor.value > 0).all():
            return _Carried(UNKNOWN)
        if layer.kind == "Div":
            factor = Factor(1 / factor.value, factor.bound / factor.value**2)
        self.rescales.append(_Rescale(result, Verdict(State.TUNED)))
        carried = _Carried(factor, (self.rescales[-1],))
        self._shift([result for result in results if result.operand.source is shift], carried)
        if passing is None or not passing.fits(carried):
            return carried
        carried = passing.times(carried)
        if carried.factor.significant:
            return carried
        carried.confirm()
        return None

    @staticmethod
    def _shift(results: list[Assessment], carried: _Carried) -> Comparison | None:
        """A bias must be scaled along with its channels. Returns the comparison of one that was not."""
        unscaled = None
        for result in results if carried.origins else ():
            if result.verdict is None or (result.sound and not carried.factor.significant):
                continue
            frame, comparison = result.compare()
            shape, (value, bound) = frame.found.shape, carried.factor
            if value.size in (1, prod(shape)):
                factor, most = (InMemory(np.resize(part, shape)) for part in (value, np.minimum(bound, 1e30)))
                slack = Mapped(lambda values, bounds: np.abs(values) * bounds, frame.expected, most)
                scaled = comparison.against(Mapped(np.multiply, frame.expected, factor), slack)
                origin, verdict = carried.origins[-1], judge(scaled)
                origin.shifts.append((result, verdict))
                if not verdict.sound:
                    unscaled = scaled
                    if (
                        result.state is State.EXACT
                        and verdict.deviation
                        and verdict.deviation.far
                        and not origin.unknown
                    ):
                        origin.refuted = f"the bias {result.operand.source.stored.name} is not"
        return unscaled

    def _weight(self, match: Match, result: Assessment, arriving: _Carried | None) -> _Carried | None:
        """Check that a layer undoes the factor on its input, and return the one that it puts on its output."""
        label = match.source.node.label
        if result.state is State.EXACT and not (arriving and arriving.factor.significant):
            return None
        found = refit(result) if result.verdict and self.wrong < _ENOUGH_WRONG else None
        if found is None:
            self.wrong += result.state is State.WRONG and result.operand.source.size > CHUNK
            if arriving:
                arriving.stop(f"{label}, which could not be verified,", certain=False)
            return _Carried(UNKNOWN)
        axes = _gauge_axes(found)
        even = found.inputs.agrees(found.inputs.mean(axes))
        if arriving and not arriving.origins and even and len(axes) == found.inputs.value.ndim:
            arriving = None  # whatever is wrong further up, this layer undoes no rescale of it
        incoming = arriving.laid_out(found.inputs.value.shape) if arriving else ONE
        own = found.outputs.times(found.inputs.mean(axes))
        if result.sound and not own.significant and even:
            # As far as its precision tells, this layer is unchanged. Mild factors can hide in that.
            blur = Factor(np.ones(1), (found.inputs.bound / np.abs(found.inputs.value)) + np.median(own.bound))
            if arriving and incoming and incoming.agrees(blur) and result.state is not State.EXACT:
                arriving.confirm()
            elif arriving:
                arriving.stop(label, certain=incoming is not None and not incoming.agrees(blur))
            return None if result.state is State.EXACT else _Carried(own.flat(), (self._rescale(result, found),))
        rescale = self._rescale(result, found)
        product = found.inputs.times(incoming or ONE)
        gauge = product.mean(axes)
        if arriving and (incoming is None or np.isinf(incoming.bound).all()):
            arriving.stop(label, certain=False)
            rescale.unknown = "its channels were rescaled, and what comes before it may or may not undo that"
        elif product.agrees(gauge):
            if arriving:
                arriving.confirm()
                rescale.confirmed = arriving.factor.significant or any(not o.result.sound for o in arriving.origins)
        elif arriving and arriving.factor.significant:
            arriving.stop(label, certain=True)
            rescale.unknown = "it does not undo the rescale of the layer before it"
        elif self._follows_unmatched(match):
            rescale.unknown = "its input channels were rescaled, and what comes before it could not be verified"
        else:
            rescale.refuted = "nothing before it undoes that"
        return self._leaving(match, _Carried(found.outputs.times(gauge).flat(), (rescale,)))

    def _rescale(self, result: Assessment, found: Refit) -> _Rescale:
        self.rescales.append(_Rescale(result, found.verdict))
        return self.rescales[-1]

    def _leaving(self, match: Match, carried: _Carried) -> _Carried:
        rescale = carried.origins[0]
        unscaled = self._shift([r for r in self.results[match.source] if r.operand.role is Role.BIAS], carried)
        if (
            unscaled
            and (ratio := multiple_of_source(unscaled))
            and ratio > 0
            and abs(ratio - 1) > FEW
            and not rescale.unknown
        ):
            rescale.refuted = rescale.refuted or f"by {1 / ratio:.3g} times as much as its bias is"
        if rescale.refuted or rescale.unknown:
            return _Carried(UNKNOWN)
        if (step := self.pairs.undoing(match)) and carried.factor.significant:
            gain = step.operands[1].array().astype(np.float64).reshape(-1) ** (1 if step.kind == "Mul" else -1)
            carried = carried.times(_Carried(Factor(gain, np.abs(gain) * RECOMPUTED)))
            rescale.confirmed = rescale.confirmed or not carried.factor.significant
        return carried

    def _follows_unmatched(self, match: Match) -> bool:
        """Whether a factor can have come from something that we do not follow."""
        for layers, layer in ((self.layers, match.source), (self.pairs.target, match.target)):
            value = layers.origin(layer.data)
            for _ in range(_LOOK_BACK):
                if value is None or value.producer is None:
                    break
                (op, inputs), before = layers.acts_as(value.producer), layers.at(value.producer)
                if op not in _PASSES:
                    unmatched = before is not None and before not in self.pairs.taken and before is not match.smoothing
                    if unmatched or op not in _BLOCKS | HEAVY | {"Div", "Gemm"}:
                        return True
                    break
                value = layers.origin(inputs[0] if inputs else None)
        return False


def _gauge_axes(found: Refit) -> tuple[int, ...]:
    """All axes but that of a Conv's groups, each of which can trade a constant between its two factors."""
    sizes = zip(found.inputs.value.shape, found.outputs.value.shape, strict=True)
    return tuple(axis for axis, pair in enumerate(sizes) if 1 in pair)


def explain(pairs: Matching, results: Sequence[Assessment]) -> None:
    """Change the verdicts of the weights that differ from their source by a rescale which is undone."""
    tracer = _Tracer(pairs, results)
    folded = {step.node for match in pairs.matches.values() for step in match.folded}
    for node in pairs.source.nodes:
        if node not in folded and node not in pairs.source.owner:
            try:
                tracer.visit(node)
            except DECODE_ERRORS:
                continue  # the operands that cannot be read say so themselves
    # It takes two: a second tensor that changed, or a layer that came or went.
    changed = sum(not r.sound and r.operand.role is not Role.BIAS and r.operand.source.size > 1 for r in results)
    lone = changed < 2 and all(
        layer in pairs.taken or not (layer.kind in _GAINS or layer.weight) or max(c.size for c in layer.constants) == 1
        for side in (pairs.source, pairs.target)
        for layer in side.all
    )
    for rescale in tracer.rescales:
        _settle(rescale, lone)


def _settle(rescale: _Rescale, lone: bool) -> None:
    result = rescale.result
    assert result.verdict is not None
    refuted = rescale.refuted or ("no other tensor has changed to undo that" if rescale.unknown and lone else "")
    explained = rescale.confirmed and not refuted and not rescale.unknown
    if explained:
        result.verdict, result.how = rescale.verdict, "smoothed" if result.operand.role is Role.OTHER else "equalized"
    elif refuted and not result.sound:
        result.verdict.state, result.verdict.cause = State.WRONG, f"its channels are rescaled, but {refuted}"
    elif not result.sound:
        result.doubt = rescale.unknown
    for shift, verdict in rescale.shifts:
        if explained:
            shift.verdict, shift.how, shift.identical = verdict, result.how, False
        elif not shift.sound and not result.sound:
            shift.give_up(f"it is scaled along with {result.operand.source.stored.name}, which is not verified")
