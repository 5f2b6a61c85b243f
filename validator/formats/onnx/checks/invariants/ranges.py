"""Ranges so wide that a signal whose size we know falls between two codes."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, log
from typing import NamedTuple

from validator.formats.onnx.checks.invariants.scope import Scope, scalar_operand
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.walk import MAX_HOPS, upstream
from validator.formats.onnx.schemes import float_inputs, float_op
from validator.formats.onnx.schemes.linear import DEQUANTIZERS
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules.invariants import ATTENTION_SCORES_ERASED, PROBABILITIES_COLLAPSED

# A score that is d below another gets exp(-d) of its weight. From this step on that is less than 8 bits resolve,
# so Softmax sees only ties and zeros.
ERASING_STEP = log(256)
# Rounding by half of this step changes a weight by a factor of e.
COARSE_STEP = 2.0
# What 2 bits give: the least at which anything is quantized.
FEW_STEPS = 4
# What 4 bits give: the least at which it is done as a rule.
ENOUGH_STEPS = 16

_KEEP_PROBABILITIES = traits.KEEP_VALUES | traits.SLICES | traits.GATHERS | {"ReduceMax", "TopK"}
_APPLY_MASKS = traits.SUMS | traits.CHOICES | {"Max"}
_MAKE_SCORES = traits.MATRIX_PRODUCTS | {"Einsum", "Conv"}
# Position biases and masks are applied by this many nodes at most, each with this many inputs.
_MAX_MASKS = 3
_MAX_MASK_INPUTS = 3


class _Stage(NamedTuple):
    """A quantization on the way to Softmax, in the units of Softmax's input."""

    site: Site
    step: float
    span: float


class _Path(NamedTuple):
    stages: list[_Stage]
    """From Softmax backwards."""
    product: Node | None = None
    """The node that makes the scores, if the path leads to one."""
    unmasked: tuple[_Stage, ...] = ()
    """The stages between that node and the first mask."""


def check(scope: Scope) -> Iterator[Finding]:
    if not scope.by_node:
        return
    followed: set[Node] = set()
    for node in scope.model.nodes:
        if not node.op.endswith(("Softmax", "Sigmoid")):  # quicker than `float_op`, and true of the QLinear ones too
            continue
        if float_op(node) in traits.SOFTMAXES:
            yield from _check_scores(scope, node)
        if float_op(node) in traits.PROBABILITIES:
            yield from _check_probabilities(scope, node, followed)


def _check_scores(scope: Scope, softmax: Node) -> Iterator[Finding]:
    path = _trace_scores(scope, softmax.input(0), gain=1.0, masks_left=_MAX_MASKS)
    coarsest = max(path.stages, key=lambda stage: stage.step, default=None)
    if coarsest is None or coarsest.step < COARSE_STEP:
        return
    subject = coarsest.site.data.name
    message = f"{subject} enters {softmax.label} on a step of {coarsest.step:.3g}; expected well below 1"
    is_erasing = coarsest.step >= ERASING_STEP
    if unmasked := [stage for stage in path.unmasked if stage is not coarsest]:
        scores = min(unmasked, key=lambda stage: stage.span)
        steps_needed = ENOUGH_STEPS if is_erasing else FEW_STEPS
        is_erasing = scores.span / coarsest.step < steps_needed
        message += f". The scores themselves span {scores.span:.3g}, going by {scores.site.data.name}"
    elif _is_classifier(scope, path.product):  # its logits are as large as their range says
        is_erasing = False
    yield ATTENTION_SCORES_ERASED.at(subject, message, severity=Severity.ERROR if is_erasing else Severity.WARNING)


def _is_classifier(scope: Scope, product: Node | None) -> bool:
    return product is not None and any(map(scope.constants.is_constant, float_inputs(product)[:2]))


def _trace_scores(scope: Scope, value: Value | None, gain: float, masks_left: int) -> _Path:
    """Follow Softmax's input back to the product that makes it. `gain` is what a value is multiplied by on the way."""
    stages: list[_Stage] = []
    for _ in range(MAX_HOPS):
        if value is None or value.producer is None:
            break
        node = value.producer
        op = float_op(node)
        stages += _stage_at(scope, node, gain)
        if op in _MAKE_SCORES:
            return _Path(stages, node, tuple(stages))
        if op in _APPLY_MASKS:
            return _trace_past_mask(scope, node, stages, gain, masks_left)
        if op in traits.SCALINGS:
            value, gain = _before_scaling(scope, node, gain)
        elif op in traits.KEEP_VALUES:
            value = node.input(0)
        else:
            break
    return _Path(stages)


def _stage_at(scope: Scope, node: Node, gain: float) -> list[_Stage]:
    """Return the quantization that a node applies, or that a graph input which it dequantizes came with."""
    site = scope.written(node)
    match node.input(0):
        case Value(is_input=True) if node.op in DEQUANTIZERS:
            site = scope.dequantizer(node.output)
    if site is None or (quantization := scope.per_tensor(site)) is None:
        return []
    low, high = quantization.range
    return [_Stage(site, quantization.step(1 / gain) * gain, (high - low) * gain)]


def _trace_past_mask(scope: Scope, node: Node, stages: list[_Stage], gain: float, masks_left: int) -> _Path:
    """The scores are the input that leads to a product."""
    if masks_left:
        for value in float_inputs(node)[:_MAX_MASK_INPUTS]:
            earlier = _trace_scores(scope, value, gain, masks_left - 1)
            if earlier.product:
                return earlier._replace(stages=stages + earlier.stages)
    return _Path(stages)


def _before_scaling(scope: Scope, node: Node, gain: float) -> tuple[Value | None, float]:
    """Return the value that a Mul or Div by a constant scales, and its gain; or None if the factor is not constant."""
    inputs = float_inputs(node)
    if len(inputs) != 2:
        return None, gain
    value, factor = inputs
    is_mul = float_op(node) == "Mul"
    if is_mul and scalar_operand(scope.constants, node, value):
        factor, value = inputs
    size = abs(scalar_operand(scope.constants, node, factor) or 0.0)
    if size > 0:
        scaled = gain * size if is_mul else gain / size
        if 0 < scaled < inf:
            return value, scaled
    return None, gain


def _check_probabilities(scope: Scope, maker: Node, followed: set[Node]) -> Iterator[Finding]:
    """Follow values between 0 and 1 forwards, and report each quantization that leaves them too few steps."""
    pending: list[tuple[Node, Node | None]] = [(maker, None)]
    while pending:
        node, concat = pending.pop()
        if float_op(node) == "Concat":
            concat = node
        if finding := _too_few_steps(scope, maker, node, concat):
            yield finding
            if finding.severity is Severity.ERROR:
                continue
        for reader in _probability_readers(scope, node):
            if reader not in followed:
                followed.add(reader)
                pending.append((reader, concat))


def _too_few_steps(scope: Scope, maker: Node, node: Node, concat: Node | None) -> Finding | None:
    site = scope.written(node)
    if site is None or (quantization := scope.per_tensor(site)) is None:
        return None
    step = quantization.step(0.5)
    if step <= 1 / ENOUGH_STEPS:
        return None
    results = f"the results of {maker.label}"
    if concat:
        results += f", which {concat.label} joins with larger values,"
    message = (
        f"{results} lie between 0 and 1, but {node.label} quantizes them as {site.data.name} "
        f"on a step of {step:.3g}; expected {1 / ENOUGH_STEPS} or less"
    )
    if step > 1 / FEW_STEPS:
        return PROBABILITIES_COLLAPSED.at(site.data.name, message)
    return PROBABILITIES_COLLAPSED.at(site.data.name, message, severity=Severity.WARNING)


def _probability_readers(scope: Scope, node: Node) -> Iterator[Node]:
    """Yield the readers of a node's probabilities whose outputs hold probabilities too."""
    outputs = node.outputs if node.op == "Split" else node.outputs[:1]
    for value in filter(None, outputs):
        for reader in value.consumers:
            if _passes_probability(scope, reader, value):
                yield reader


def _passes_probability(scope: Scope, reader: Node, value: Value) -> bool:
    op = float_op(reader)
    if op == "Mul":  # detectors multiply objectness by class scores
        return all(_is_probability(factor) or _is_nearly_one(scope, reader, factor) for factor in float_inputs(reader))
    if op in _KEEP_PROBABILITIES:
        return reader.input(0) is value
    return op == "Concat"


def _is_nearly_one(scope: Scope, mul: Node, value: Value | None) -> bool:
    """Quark's XINT8 multiplies a HardSigmoid by such a factor."""
    factor = scalar_operand(scope.constants, mul, value)
    return factor is not None and abs(factor - 1) < 1 / ENOUGH_STEPS


def _is_probability(value: Value | None) -> bool:
    return any(float_op(node) in traits.PROBABILITIES for node in upstream(value, _KEEP_PROBABILITIES))
