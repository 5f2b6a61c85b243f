"""Follows the factors of rescaled channels through a graph, to the layers that should undo them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import numpy as np

from validator.formats.onnx.checks.weights.carried import UNTRACEABLE, Carried, Rescale, origins_of
from validator.formats.onnx.checks.weights.in_graph import InGraph, by_layer
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.match.layers import HEAVY, Layer, Layers
from validator.formats.onnx.match.matching import Match, Matching
from validator.formats.onnx.match.operands import Role
from validator.tensors.lazy import CHUNK, InMemory, Mapped
from validator.weights import thresholds
from validator.weights.channel_fit import ChannelFit, fit_channels, may_be_rescaled
from validator.weights.decide import decide
from validator.weights.explain.bias import multiple_of_source
from validator.weights.factors import ONE, Factor, fit
from validator.weights.measure import GridComparison
from validator.weights.pair import Channels, WeightPair
from validator.weights.verdict import State

# These certainly compute something else once one input is scaled.
_CHANGED_BY_A_FACTOR = traits.NONLINEAR | traits.SUMS | traits.VARIADIC_SUMS | {"Mul", "MatMul", "ArgMax", "TopK"}
# A search for the layer that sets an activation's number of channels cannot look past these.
_MOVE_CHANNELS = traits.CONCATS | traits.SLICES | traits.TRANSPOSES | {"Reshape", "Flatten"}
# Nodes. How far back from a layer such searches go.
LOOK_BACK = 8
# Fitting reads a weight several times over. After this many large ones that no fit explains, the verdict is clear.
ENOUGH_WRONG = 8
# Relative difference. A bias whose one factor is further than this from its weight's was not rescaled with it.
BIAS_FACTOR_TOLERANCE = 0.1
# Stands for an infinite bound, whose product with a bias of zero would be NaN.
_LARGEST_BOUND = 1e30


class Tracer:
    def __init__(self, layers: Layers, pairs: Sequence[InGraph], matching: Matching | None) -> None:
        self.layers = layers
        self.matching = matching
        self.rescales: list[Rescale] = []
        self._pairs = by_layer(pairs)
        self._paired: Container[Layer] = matching.matches if matching else self._pairs
        self._taken: Container[Layer] = matching.taken if matching else self._pairs
        sides = (layers, matching.target) if matching else (layers,)
        self.unpaired_layers = [layer for side in sides for layer in side.all if layer not in self._taken]
        self._carried: dict[Value | None, Carried] = {}
        self._large_and_wrong = 0

    def trace(self) -> None:
        matches = self.matching.matches.values() if self.matching else ()
        folded = {step.node for match in matches for step in match.folded}
        for node in self.layers.nodes:
            if node in folded or node in self.layers.owner:
                continue
            try:
                self._visit(node)
            except DECODE_ERRORS:
                continue  # the tensors that cannot be read say so themselves
        for rescale in reversed(self.rescales):
            for earlier in rescale.inherited:
                earlier.refuted = earlier.refuted or rescale.refuted
                earlier.unknown = earlier.unknown or rescale.unknown

    def _visit(self, node: Node) -> None:
        op, inputs = self.layers.acts_as(node)
        arriving = [self._carried.get(value) for value in inputs]
        layer = self.layers.at(node)
        if op in traits.SHAPE_ONLY or not (layer or any(arriving)):
            return
        if weights := self._pairs_of(self.layers.by_node.get(node, ()), Role.WEIGHT):
            for weight in weights:
                match = weight.match
                assert match is not None
                self._send(match.result, self._through_weight(match, weight, self._carried.get(match.source.data)))
            return
        leaving = self._through_operator(node, op, arriving, layer) if any(arriving) else None
        if layer and layer.kind in traits.GAIN_INPUTS:
            leaving = self._through_gain(layer, leaving)
        self._send(node.output, leaving)

    def _pairs_of(self, layers: Iterable[Layer], role: Role) -> list[InGraph]:
        return [each for layer in layers for each in self._pairs.get(layer, ()) if each.role is role]

    def _send(self, value: Value | None, carried: Carried | None) -> None:
        if value is None or carried is None:
            return
        self._carried[value] = carried
        if value.is_output:
            stop = carried.refute if value.graph.owner is None else carried.lose
            stop(f"the graph output {value.name}")

    # Operators without a weight.

    def _through_operator(
        self, node: Node, op: str, by_input: list[Carried | None], layer: Layer | None
    ) -> Carried | None:
        if passing := self._passing(node, op, by_input, layer):
            return passing
        arriving = [carried for carried in by_input if carried]
        # A layer that the quantized model lacks cannot stop anything: it may be where the factors come from.
        is_gone = layer is not None and layer not in self._paired
        if op in _CHANGED_BY_A_FACTOR and not is_gone:
            for carried in arriving:
                carried.refute(node.label)
            return None
        for carried in arriving:
            carried.lose(node.label)
        if any(carried.factor.significant or not carried.origins for carried in arriving):
            return UNTRACEABLE
        return None

    def _passing(self, node: Node, op: str, by_input: list[Carried | None], layer: Layer | None) -> Carried | None:
        """Give the factor on an operator's output, if it passes on those of its inputs."""
        first, *others = [carried for carried in by_input if carried]
        # Quark also equalizes across the Clip of a ReLU6.
        commutes = op in traits.COMMUTE_WITH_SCALING or op == "Div" or node in self.layers.plumbing
        if commutes:
            return first if by_input[0] and not others else None
        if op == "MatMul" and layer is None:
            return _through_attention(node, by_input[0], by_input[-1])
        if op == "Mul":
            return _product(first, others)
        if op == "Concat":
            return self._joined(node, by_input)
        if op in traits.SUMS and layer is not None:
            self._scale_biases(self._pairs.get(layer, []), first)
            return first
        if op in traits.SUMS | traits.VARIADIC_SUMS and all(by_input):
            return _common(first, others)
        return None

    def _joined(self, node: Node, by_input: list[Carried | None]) -> Carried | None:
        """Give the factors of feature maps that a Concat stacks along their channels."""
        if node.integer("axis", 0) != 1:
            return None
        factors = []
        for value, carried in zip(node.inputs, by_input, strict=True):
            if carried and carried.origins:
                factors.append(carried.factor)
            elif width := _channel_count(self.layers, value):
                filler = carried.factor if carried else ONE
                factors.append(Factor(*(np.repeat(part, width) for part in filler)))
            else:
                return None
        joined = Factor(*map(np.concatenate, zip(*factors, strict=True)))
        return Carried(joined, origins_of(filter(None, by_input)))

    def _through_gain(self, layer: Layer, passing: Carried | None) -> Carried | None:
        """Add the factor of a norm's or a Mul's gain that was changed channel by channel."""
        slots = traits.GAIN_INPUTS[layer.kind]
        gains = self._reading(layer, layer.operands.get(slots.gain))
        if not gains or not gains[0].has_failed:
            return passing
        factor = _gain_factor(gains[0], is_divisor=layer.kind == "Div")
        if factor is None:
            return UNTRACEABLE
        carried = Carried(factor, (self._record(gains[0], (factor,)),))
        if slots.shift is not None:
            self._scale_biases(self._reading(layer, layer.operands.get(slots.shift)), carried)
        if passing is None or not passing.fits(carried):
            return carried
        carried = passing.times(carried)
        if carried.factor.significant:
            return carried
        carried.confirm()
        return None

    def _reading(self, layer: Layer, constant: Constant | None) -> list[InGraph]:
        return [each for each in self._pairs.get(layer, ()) if constant and each.read.stored is constant.stored]

    def _record(self, each: InGraph, factors: tuple[Factor, ...], fit: ChannelFit | None = None) -> Rescale:
        self.rescales.append(Rescale(each, factors, fit, was_sound=each.verdict.sound))
        return self.rescales[-1]

    def _scale_biases(self, biases: Iterable[InGraph], carried: Carried) -> WeightPair | None:
        """Check that biases were scaled along with their channels. Give the pair of one that was not."""
        if not carried.origins:
            return None
        origin = carried.origins[-1]
        unscaled = None
        for bias in biases:
            is_affected = bias.has_failed or (bias.verdict.sound and carried.factor.significant)
            if not is_affected or carried.factor.value.size not in (1, bias.pair.size):
                continue
            scaled = _scaled_bias(bias.pair, carried.factor)
            verdict = decide(scaled)
            origin.biases.append((bias, scaled, verdict))
            if verdict.sound:
                continue
            unscaled = scaled
            is_far_off = verdict.deviation is not None and verdict.deviation.far.total > 0
            if bias.verdict.exact and is_far_off and not origin.unknown:
                origin.refuted = f"the bias {bias.name} is not"
        return unscaled

    # Layers with a weight.

    def _through_weight(self, match: Match, weight: InGraph, arriving: Carried | None) -> Carried | None:
        """Check that a layer undoes the factor on its input, and give the one that it puts on its output."""
        label = match.source.node.label
        if weight.verdict.exact and not (arriving and arriving.factor.significant):
            return None
        found = self._fit(weight)
        if found is None:
            if arriving:
                arriving.lose(f"{label}, which could not be verified,")
            return UNTRACEABLE

        axes = _shared_axes(found)
        mean_input = found.inputs.mean(axes)
        has_even_inputs = found.inputs.agrees(mean_input)
        own = found.outputs.times(mean_input)
        if arriving and not arriving.origins and has_even_inputs and mean_input.value.size == 1:
            arriving = None  # whatever is wrong further up, this layer undoes no rescale of it
        if weight.verdict.sound and has_even_inputs and not own.significant:
            if arriving:
                _meet_unchanged_layer(arriving, found, own, label, is_exact=weight.verdict.exact)
            if weight.verdict.exact:
                return None
            return Carried(own.flat(), (self._record(weight, (found.inputs, found.outputs), found),))

        rescale = self._record(weight, (found.inputs, found.outputs), found)
        rescale.is_on_outputs = weight.verdict.other_scales and has_even_inputs and arriving is None
        common = _limit_doubt(self._meet_rescaled_layer(match, arriving, found, rescale), own)
        if arriving and has_even_inputs and arriving.factor.significant:
            rescale.inherited = arriving.origins
        return self._leaving(match, Carried(found.outputs.times(common).flat(), (rescale,)))

    def _fit(self, weight: InGraph) -> ChannelFit | None:
        """Fit factors under which a weight is not wrong. Keep any better verdict that the attempt brings."""
        if not (weight.verdict.sound or weight.has_failed):
            return None
        found = None
        if self._large_and_wrong < ENOUGH_WRONG and may_be_rescaled(weight.pair):
            found = fit_channels(weight.pair, weight.verdict)
            if found is None and not weight.verdict.local and weight.coarsen():
                found = fit_channels(weight.pair, weight.verdict)
        if found and found.verdict.state is State.WRONG:
            weight.hold_to(found.pair, found.verdict)
            found = None
        if found is None and weight.verdict.state is State.WRONG and weight.size > CHUNK:
            self._large_and_wrong += 1
        return found

    def _meet_rescaled_layer(
        self, match: Match, arriving: Carried | None, found: ChannelFit, rescale: Rescale
    ) -> Factor:
        """See whether a weight's input factors cancel the arriving ones. Give the constant that is left of the two."""
        label = match.source.node.label
        incoming = arriving.laid_out(found.inputs.value.shape) if arriving else ONE
        product = found.inputs.times(incoming or ONE)
        common = product.mean(_shared_axes(found))
        if arriving and (incoming is None or np.isinf(incoming.bound).all()):
            arriving.lose(label)
            rescale.unknown = "its channels were rescaled, and what comes before it may or may not undo that"
        elif product.agrees(common):
            if arriving:
                arriving.confirm()
                undoes_a_change = any(not origin.was_sound for origin in arriving.origins)
                rescale.confirmed = arriving.factor.significant or undoes_a_change
        elif arriving and arriving.factor.significant:
            arriving.refute(label)
            rescale.unknown = "it does not undo the rescale of the layer before it"
        elif self._may_follow_unseen_factor(match):
            rescale.unknown = "its input channels were rescaled, and what comes before it could not be verified"
        else:
            rescale.refuted = "nothing before it undoes that"
        return common

    def _leaving(self, match: Match, carried: Carried) -> Carried:
        """Hold a rescaled weight's biases to its factors, and apply a Mul that was put behind it."""
        rescale = carried.origins[0]
        unscaled = self._scale_biases(self._pairs_of([match.source], Role.BIAS), carried)
        ratio = multiple_of_source(unscaled) if unscaled else None
        if ratio is not None and ratio > 0 and abs(ratio - 1) > BIAS_FACTOR_TOLERANCE and not rescale.unknown:
            rescale.refuted = rescale.refuted or f"by {1 / ratio:.3g} times as much as its bias is"
        if rescale.refuted or rescale.unknown:
            return UNTRACEABLE
        step = self.matching.undoing(match) if self.matching else None
        if step is None or not carried.factor.significant:
            return carried
        gain = step.operands[1].array().astype(np.float64).reshape(-1)
        if step.kind == "Div":
            gain = 1 / gain
        carried = carried.times(Carried(Factor(gain, np.abs(gain) * thresholds.RECOMPUTING_ERROR)))
        rescale.confirmed |= not carried.factor.significant
        return carried

    def _may_follow_unseen_factor(self, match: Match) -> bool:
        sides = ((self.layers, match.source), (self.matching.target if self.matching else self.layers, match.target))
        for layers, layer in sides:
            node = _last_computation(layers, layer)
            if node is None:
                continue
            before = layers.at(node)
            if before is not None and before not in self._taken and before is not match.smoothing:
                return True
            if layers.acts_as(node)[0] not in _CHANGED_BY_A_FACTOR | HEAVY | {"Div", "Gemm"}:
                return True
        return False


def _through_attention(node: Node, scores: Carried | None, values: Carried | None) -> Carried | None:
    """Attention mixes its values, and keeps their channels."""
    if scores and values:
        scores.lose(node.label)
    return values


def _product(first: Carried, others: Sequence[Carried]) -> Carried | None:
    if not others:
        return first
    return first.times(others[0]) if first.fits(others[0]) else None


def _common(first: Carried, others: Sequence[Carried]) -> Carried | None:
    """A sum keeps a factor that all of its terms have."""
    if all(first.fits(other) and first.factor.agrees(other.factor) for other in others):
        return Carried(first.factor, origins_of((first, *others)))
    return None


def _channel_count(layers: Layers, value: Value | None) -> int:
    """Count an activation's channels by the layer that made it. Give 0 if none is near."""
    for _ in range(LOOK_BACK):
        if value is None or value.producer is None:
            break
        node = value.producer
        layer = layers.at(node) or layers.owner.get(node)
        if layer and layer.weight:
            return layer.channels if layer.channels <= CHUNK else 0
        if node.op in _MOVE_CHANNELS:
            break
        value = layer.data if layer else node.input(0)
    return 0


def _last_computation(layers: Layers, layer: Layer) -> Node | None:
    """Find the nearest node before a layer that does not just pass a factor on."""
    value = layers.origin(layer.data)
    for _ in range(LOOK_BACK):
        if value is None or value.producer is None:
            break
        op, inputs = layers.acts_as(value.producer)
        if op not in traits.COMMUTE_WITH_SCALING:
            return value.producer
        value = layers.origin(next(iter(inputs), None))
    return None


def _gain_factor(gain: InGraph, *, is_divisor: bool) -> Factor | None:
    """Give the positive factors by which a vector of gains changed, if that is how it changed."""
    if gain.verdict.local or not 1 < gain.size == max(gain.read.shape) <= CHUNK:
        return None
    comparison = GridComparison(gain.pair)
    factor = fit(comparison, Channels((1,) * len(comparison.shape), comparison.shape)).outputs.flat()
    if not (factor.value > 0).all():
        return None
    if is_divisor:
        return Factor(1 / factor.value, factor.bound / factor.value**2)
    return factor


def _scaled_bias(pair: WeightPair, factor: Factor) -> WeightPair:
    shape = pair.expected.shape
    expected = Mapped(np.multiply, pair.expected, InMemory(np.resize(factor.value, shape)))
    bounds = InMemory(np.resize(np.minimum(factor.bound, _LARGEST_BOUND), shape))
    uncertainty = Mapped(np.multiply, Mapped(np.abs, pair.expected), bounds)
    return replace(pair, expected=expected, magnitude=pair.magnitude or expected, uncertainty=uncertainty)


def _meet_unchanged_layer(arriving: Carried, found: ChannelFit, own: Factor, label: str, *, is_exact: bool) -> None:
    """As far as its precision tells, this layer is unchanged. Under tuned codes, mild factors can hide in that."""
    incoming = arriving.laid_out(found.inputs.value.shape)
    hidden = Factor(np.ones(1), found.inputs.bound / np.abs(found.inputs.value) + np.median(own.bound))
    if incoming is None:
        arriving.lose(label)
    elif not incoming.agrees(hidden):
        arriving.refute(label)
    elif is_exact:
        arriving.lose(label)
    else:
        arriving.confirm()


def _limit_doubt(inherited: Factor, own: Factor) -> Factor:
    """Keep the bound of a factor that passes from layer to layer from growing until anything fits.

    Bounds are worst cases, and adding them up supposes that every layer errs fully and in the same direction. The
    errors are independent and far smaller, so one layer's own bound covers those of hundreds.
    """
    least = _least_doubt(inherited)
    limit = max(thresholds.MAX_FACTOR_DOUBT, _least_doubt(own))
    if not limit < least < np.inf:
        return inherited
    return Factor(inherited.value, inherited.bound * (limit / least))


def _least_doubt(factor: Factor) -> float:
    """Give the relative bound of the channel that is known best."""
    return float(np.fmin.reduce(factor.bound / np.abs(factor.value), axis=None, initial=np.inf))


def _shared_axes(found: ChannelFit) -> tuple[int, ...]:
    """List the axes along which the two factors can trade a constant: all but that of a Conv's groups."""
    sizes = zip(found.inputs.value.shape, found.outputs.value.shape, strict=True)
    return tuple(axis for axis, both in enumerate(sizes) if 1 in both)
