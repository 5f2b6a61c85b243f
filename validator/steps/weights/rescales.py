"""Equalization, SmoothQuant and AWQ scale one layer's output channels, and divide the next layer's weights to match.

Any permutation of scales also looks like such a rescale, so one counts as explained only once it is seen undone.
This follows each factor through the source graph to the layers that should undo it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from validator.formats.onnx.constants import DECODE_ERRORS
from validator.formats.onnx.graph import Node, Value
from validator.formats.onnx.layers import HEAVY, SCALE_SHIFT, SHAPE_ONLY, Layer
from validator.formats.onnx.matching import Match, Matching
from validator.formats.onnx.operands import Role
from validator.metrics.factors import Factor, fit
from validator.metrics.rounding import RECOMPUTED
from validator.steps.weights.assessment import Assessment
from validator.steps.weights.judge import State, Verdict, judge
from validator.tensors.lazy import CHUNK, InMemory, Mapped, Shape

# f(a x) = a f(x) for a positive factor on each channel. Quark also equalizes across the Clip of a ReLU6.
_PASSES = frozenset(
    "Relu LeakyRelu PRelu Clip MaxPool AveragePool GlobalAveragePool GlobalMaxPool ReduceMean ReduceMax ReduceSum "
    "Pad Resize Upsample Flatten Reshape Squeeze Unsqueeze Transpose Expand Neg Abs".split()
)
# These certainly compute something else once their input is scaled.
_BLOCKS = frozenset(
    "Add Sub Sum Sigmoid HardSigmoid HardSwish Swish Tanh Softmax LogSoftmax Erf Gelu FastGelu BiasGelu QuickGelu Elu "
    "Selu Mish Softplus Exp Log Sqrt Pow LayerNormalization RMSNormalization SkipLayerNormalization "
    "BatchNormalization MatMul LSTM GRU RNN ArgMax TopK".split()
)
_LOOK_BACK = 8
# Which input is the gain and which the shift.
_GAINS = {
    "Mul": (1, None),
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1, None),
    "InstanceNormalization": (1, 2),
    "GroupNormalization": (1, 2),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2, None),
    SCALE_SHIFT: (1, 2),
}


@dataclass(eq=False)
class _Rescale:
    """A layer whose weight is sound once each channel is given a factor."""

    result: Assessment
    verdict: Verdict
    significant: bool = False
    """The factor on its output is certainly not 1."""
    confirmed: bool = False
    refuted: str = ""
    unknown: str = ""
    shifts: list[tuple[Assessment, Verdict]] = field(default_factory=list)


@dataclass(frozen=True)
class _Carried:
    """The factor by which an activation of the quantized model exceeds the source's."""

    factor: Factor
    origins: tuple[_Rescale, ...]


def _agree(ours: Factor, theirs: Factor) -> bool:
    return not (np.abs(ours.value - theirs.value) > ours.bound + theirs.bound).any()


_ONE = Factor(np.ones(1), np.zeros(1))


def _times(ours: Factor, theirs: Factor) -> Factor:
    bound = np.abs(ours.value) * theirs.bound + np.abs(theirs.value) * ours.bound + ours.bound * theirs.bound
    return Factor(ours.value * theirs.value, np.where(np.isnan(bound), np.inf, bound))


def _mean(factor: Factor, axes: tuple[int, ...]) -> Factor:
    weights = 1 / np.maximum(factor.bound, 1e-30) ** 2
    total = weights.sum(axes, keepdims=True)
    value = np.where(total > 0, (weights * factor.value).sum(axes, keepdims=True) / total, 1)
    # The bounds are worst cases of errors that mostly cancel; four times their statistical sum is ample.
    return Factor(value, np.minimum(factor.bound.min(axes, keepdims=True), 4 / np.sqrt(total)))


class _Tracer:
    def __init__(self, pairs: Matching, results: Sequence[Assessment]) -> None:
        self.pairs, self.layers = pairs, pairs.source
        self.results: dict[Layer, list[Assessment]] = {}
        for result in results:
            if result.operand.match:
                self.results.setdefault(result.operand.match.source, []).append(result)
        self.carried: dict[Value | None, _Carried] = {}
        self.rescales: list[_Rescale] = []

    def visit(self, node: Node) -> None:
        op, inputs = self.layers.acts_as(node)
        arriving = [self.carried[value] for value in inputs if value in self.carried]
        layers = self.layers.by_node.get(node, [])
        if op in SHAPE_ONLY or not (arriving or layers):
            return
        weighted = [r for layer in layers for r in self.results.get(layer, ()) if r.operand.role is Role.WEIGHT]
        for result in weighted:
            self._weighted(result, self.carried.get(layers[0].data))
        if weighted:
            return
        passing = self._through(node, op, inputs, layers[0] if layers else None) if arriving else None
        if layers and layers[0].kind in _GAINS:
            passing = self._gain(layers[0], passing)
        self._send(node.output, passing)

    def _send(self, value: Value | None, carried: _Carried | None) -> None:
        if value is not None and carried is not None:
            self.carried[value] = carried
            if value.is_output:
                self._stop(carried, f"the graph output {value.name}", certain=value.graph.owner is None)

    @staticmethod
    def _stop(carried: _Carried, where: str, certain: bool) -> None:
        if not _agree(carried.factor, _ONE):
            for origin in carried.origins:
                if certain:
                    origin.refuted = origin.refuted or f"the factors reach {where}, which does not undo them"
                else:
                    origin.unknown = origin.unknown or f"its channels were rescaled, and {where} may or may not undo it"

    def _through(self, node: Node, op: str, inputs: list[Value | None], layer: Layer | None) -> _Carried | None:
        found = [self.carried.get(value) for value in inputs]
        arriving = [carried for carried in found if carried]
        first, alone = arriving[0], len(arriving) == 1
        if alone and found[0] and (op in _PASSES or op == "Div" or node in self.layers.plumbing):
            return first
        if alone and (op == "Mul" or (op == "MatMul" and layer is None and not found[0])):
            return first
        if op in ("Add", "Sub") and layer is not None:
            self._shift([r for r in self.results.get(layer, ())], first)
            return first
        if op in ("Add", "Sub", "Sum") and all(found):
            alike = (
                c.factor.value.shape == first.factor.value.shape and _agree(c.factor, first.factor) for c in arriving
            )
            if all(alike):
                return _Carried(first.factor, tuple(dict.fromkeys(o for c in arriving for o in c.origins)))
        # A layer that the quantized model lacks cannot stop anything: it may be what the factors come from.
        gone = layer is not None and layer not in self.pairs.matches
        for carried in arriving:
            self._stop(carried, node.label, certain=(op in _BLOCKS or op == "Mul") and not gone)
        return None

    def _gain(self, layer: Layer, passing: _Carried | None) -> _Carried | None:
        """A norm's or a Mul's gain that was changed channel by channel."""
        gain, shift = (layer.operands.get(slot) if slot else None for slot in _GAINS[layer.kind])
        results = self.results.get(layer, [])
        result = next((result for result in results if result.operand.source is gain), None)
        if result is None or gain is None or result.verdict is None or result.sound or result.verdict.local:
            return passing
        if gain.size > CHUNK or gain.size != max(gain.shape, default=1):
            return passing
        _, comparison = result.compare()
        shape = comparison.found.shape
        own = fit(comparison, (1,) * len(shape), shape).outputs if shape else None
        if own is None or not (own.value > 0).all():
            return passing
        factor = Factor(own.value.reshape(-1), own.bound.reshape(-1))
        rescale = _Rescale(result, Verdict(State.TUNED), significant=not _agree(factor, _ONE))
        self.rescales.append(rescale)
        carried = _Carried(factor, (rescale,))
        self._shift([result for result in results if result.operand.source is shift], carried)
        if passing is None or passing.factor.value.size not in (1, gain.size):
            return carried
        carried = _Carried(_times(factor, passing.factor), (*passing.origins, rescale))
        if not _agree(carried.factor, _ONE):
            return carried
        for origin in carried.origins:
            origin.confirmed = True
        return None

    @staticmethod
    def _shift(results: list[Assessment], carried: _Carried) -> None:
        """A bias must be scaled along with the channels that it is added to."""
        for result in results:
            if result.verdict is None or _agree(carried.factor, _ONE) and result.sound:
                continue
            frame, comparison = result.compare()
            shape, (value, bound) = frame.found.shape, carried.factor
            if value.size in (1, prod(shape)):
                factor, most = (InMemory(np.resize(part, shape)) for part in (value, np.minimum(bound, 1e30)))
                slack = Mapped(lambda values, bounds: np.abs(values) * bounds, frame.expected, most)
                scaled = comparison.against(Mapped(np.multiply, frame.expected, factor), slack)
                carried.origins[-1].shifts.append((result, judge(scaled)))

    def _weighted(self, result: Assessment, arriving: _Carried | None) -> None:
        match = result.operand.match
        assert match is not None
        if result.state is State.EXACT and (arriving is None or _agree(arriving.factor, _ONE)):
            return
        outcome = self._refit(result) if result.verdict else None
        if outcome is None:
            if arriving:
                self._stop(arriving, f"{match.source.node.label}, which could not be verified,", certain=False)
            self._taint(match.folded[-1].output if match.folded else match.source.output, result)
            return
        rescale, inner, outer, shapes = outcome
        incoming = self._laid_out(arriving, shapes[0])
        axes = tuple(axis for axis, (size, other) in enumerate(zip(*shapes, strict=True)) if other == 1 or size == 1)
        product = _times(inner, incoming or _ONE)
        gauge = _mean(product, axes)
        factor = _times(outer, gauge)
        rescale.significant = not _agree(factor, _ONE)
        uneven = not _agree(inner, _mean(inner, axes))
        if arriving and (incoming is None or np.isinf(incoming.bound).all()):
            self._stop(arriving, match.source.node.label, certain=False)
            rescale.unknown = "its channels were rescaled, and what comes before it may or may not undo that"
        elif not _agree(product, gauge):
            if arriving and not _agree(arriving.factor, _ONE):
                self._stop(arriving, match.source.node.label, certain=True)
                rescale.unknown = "it does not undo the rescale of the layer before it, which is reported"
            elif self._follows_unmatched(match):
                rescale.unknown = "its input channels were rescaled, and what comes before it could not be verified"
            else:
                rescale.refuted = "nothing before it undoes that"
        elif arriving:
            undoes = uneven or len(axes) < len(shapes[0]) or not _agree(gauge, _mean(inner, axes))
            rescale.confirmed = undoes and not _agree(arriving.factor, _ONE)
            for origin in arriving.origins:
                origin.confirmed = origin.confirmed or undoes
        self.rescales.append(rescale)
        carried = _Carried(Factor(*(np.broadcast_to(part, shapes[1]).reshape(-1) for part in factor)), (rescale,))
        self._shift([r for r in self.results[match.source] if r.operand.role is Role.BIAS], carried)
        if (step := self.pairs.undoing(match)) and rescale.significant:
            gain = step.operands[1].array().astype(np.float64).reshape(-1) ** (1 if step.kind == "Mul" else -1)
            carried = _Carried(_times(carried.factor, Factor(gain, np.abs(gain) * RECOMPUTED)), carried.origins)
            rescale.confirmed = rescale.confirmed or _agree(carried.factor, _ONE)
        self._send(match.folded[-1].output if match.folded else match.source.output, carried)

    def _refit(self, result: Assessment) -> tuple[_Rescale, Factor, Factor, tuple[Shape, Shape]] | None:
        assert result.verdict is not None
        frame, comparison = result.compare()
        found, shape = fit(comparison, frame.inputs, frame.outputs), frame.found.shape
        expected = Mapped(np.multiply, frame.expected, found.lazy(shape))
        rescaled = comparison.against(expected, Mapped(np.multiply, Mapped(np.abs, expected), found.doubt(shape)))
        verdict = judge(rescaled, frame.inputs, fitted=True)
        # Tuning adds its own error to that of rounding, and the factors are that much less certain.
        spread = max(2.0, 4 * verdict.deviation.rms) if verdict.deviation else 2.0 if result.step else 1.0
        inner, outer = (Factor(part.value, part.bound * spread) for part in found)
        if verdict.state is not State.WRONG and not any((part.value < -part.bound).any() for part in (inner, outer)):
            return _Rescale(result, verdict), inner, outer, (frame.inputs, frame.outputs)
        direct, refitted = result.verdict.deviation, verdict.deviation
        if verdict.local and not result.sound and direct and refitted and 4 * refitted.off < direct.off:
            # The rescale accounts for nearly all of the difference, and what is left is damage.
            result.verdict, result.rescaled = verdict, rescaled
        elif not result.verdict.local and result.coarsen():
            return self._refit(result)
        return None

    def _taint(self, value: Value | None, result: Assessment) -> None:
        """Whatever factor leaves a layer that could not be fitted is unknown."""
        self._send(value, _Carried(Factor(np.ones(1), np.full(1, np.inf)), (_Rescale(result, Verdict(State.WRONG)),)))

    def _follows_unmatched(self, match: Match) -> bool:
        """Whether a factor can have come from something that we do not follow."""
        for layers, layer in ((self.layers, match.source), (self.pairs.target, match.target)):
            value = layers.origin(layer.data)
            for _ in range(_LOOK_BACK):
                if value is None or value.producer is None:
                    break
                (op, inputs), before = layers.acts_as(value.producer), layers.at(value.producer)
                unmatched = before is not None and before not in self.pairs.taken and before is not match.smoothing
                if op not in _PASSES:
                    if unmatched or op not in _BLOCKS | HEAVY | {"Mul", "Div", "Gemm"}:
                        return True
                    break
                value = layers.origin(inputs[0] if inputs else None)
        return False

    @staticmethod
    def _laid_out(arriving: _Carried | None, inputs: Shape) -> Factor | None:
        """The incoming factor by input channel. Flattening an image repeats each channel's."""
        if arriving is None or prod(inputs) % arriving.factor.value.size:
            return None
        repeats = prod(inputs) // arriving.factor.value.size
        return Factor(*(np.repeat(part, repeats).reshape(inputs) for part in arriving.factor))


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
    for rescale in tracer.rescales:
        result = rescale.result
        assert result.verdict is not None
        if rescale.refuted:
            if not result.sound:
                result.verdict.state = State.WRONG
                result.verdict.cause = f"its channels are rescaled, but {rescale.refuted}"
        elif rescale.unknown:
            if not result.sound:
                result.doubt = rescale.unknown
        elif rescale.confirmed and (rescale.significant or result.state is not State.EXACT):
            result.verdict = rescale.verdict
            result.how = "smoothed" if result.operand.role is Role.OTHER else "equalized"
        for shift, verdict in rescale.shifts:
            if rescale.confirmed and not rescale.refuted and not rescale.unknown:
                shift.verdict, shift.how, shift.identical = verdict, result.how, False
            elif not shift.sound and not result.sound:
                shift.give_up(f"it is scaled along with {result.operand.source.stored.name}, which is not verified")
