"""Ranges so wide that a signal whose size we know falls between two codes."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, log
from typing import NamedTuple

from validator.formats.onnx.checks.invariants.scope import MAX_HOPS, REARRANGING, Scope, factor, operands, role
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.schemes.linear import DEQUANTIZERS
from validator.formats.onnx.schemes.site import Site
from validator.report import Finding, Severity
from validator.rules.invariants import ATTENTION_SCORES_ERASED, PROBABILITIES_COLLAPSED

# A score that is d below another gets exp(-d) of its weight. From this step on that is less than 8 bits resolve,
# so Softmax sees only ties and zeros.
ERASING_STEP = log(256)
# Rounding by half of this step changes a weight by a factor of e.
COARSE_STEP = 2.0
# What 2 and 4 bits give: the least at which anything is quantized, and the least at which it is done as a rule.
FEW_STEPS, ENOUGH_STEPS = 4, 16

_PASSES = REARRANGING | {"Cast", "Dropout"}
_CARRIES = _PASSES | {"Concat", "Split", "Slice", "Gather", "GatherND", "GatherElements", "ReduceMax", "TopK"}
_MASKS = frozenset({"Add", "Sub", "Where", "Max"})
_PRODUCTS = frozenset({"MatMul", "FusedMatMul", "Einsum", "Gemm", "Conv"})
# Position biases and masks are applied by this many nodes at most.
_MAX_MASKS = 3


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
    seen: set[Node] = set()
    for node in scope.model.nodes:
        if node.op.endswith(("Softmax", "Sigmoid")):
            op = role(node)
            if op in ("Softmax", "LogSoftmax"):
                yield from _scores(scope, node)
            if op in ("Softmax", "Sigmoid", "HardSigmoid"):
                yield from _probabilities(scope, node, seen)


def _trace(scope: Scope, value: Value | None, gain: float, masks: int) -> _Path:
    """`gain` is what the value is multiplied by on its way to Softmax."""
    stages: list[_Stage] = []
    for _ in range(MAX_HOPS):
        node = value.producer if value else None
        if node is None:
            break
        op, inputs, site = role(node), operands(node), scope.written(node)
        if node.op in DEQUANTIZERS and (codes := node.input(0)) and codes.is_input:
            site = scope.dequantizer(value)
        if site and (affine := scope.affine(site)):
            low, high = affine.range
            stages.append(_Stage(site, affine.step(1 / gain) * gain, (high - low) * gain))
        if op in _PRODUCTS:
            return _Path(stages, node, tuple(stages))
        if op in _MASKS and masks:
            for operand in inputs[:3]:
                rest = _trace(scope, operand, gain, masks - 1)
                if rest.product:
                    return rest._replace(stages=stages + rest.stages)
        if op in ("Mul", "Div") and len(inputs) == 2:
            slot = 0 if op == "Mul" and factor(scope.constants, node, inputs[0]) else 1
            by = abs(factor(scope.constants, node, inputs[slot]) or 0.0)
            gain = (gain * by if op == "Mul" else gain / by) if by else 0.0
            value = inputs[1 - slot] if 0 < gain < inf else None
        else:
            value = inputs[0] if op in _PASSES and inputs else None
    return _Path(stages)


def _scores(scope: Scope, softmax: Node) -> Iterator[Finding]:
    path = _trace(scope, softmax.input(0), 1.0, _MAX_MASKS)
    worst = max(path.stages, key=lambda stage: stage.step, default=None)
    if worst is None or worst.step < COARSE_STEP:
        return
    message = f"{worst.site.data.name} enters {softmax.label} on a step of {worst.step:.3g}; expected well below 1"
    erased = worst.step >= ERASING_STEP
    own = min((stage for stage in path.unmasked if stage is not worst), key=lambda stage: stage.span, default=None)
    if own:
        erased = own.span / worst.step < (ENOUGH_STEPS if erased else FEW_STEPS)
        message += f". The scores themselves span {own.span:.3g}, going by {own.site.data.name}"
    elif path.product and any(map(scope.constants.get, operands(path.product)[:2])):
        erased = False  # a classifier's logits are as large as their range says
    yield ATTENTION_SCORES_ERASED.at(worst.site.data.name, message, severity=None if erased else Severity.WARNING)


def _probabilities(scope: Scope, maker: Node, seen: set[Node]) -> Iterator[Finding]:
    stack: list[tuple[Node, Node | None]] = [(maker, None)]
    while stack:
        node, concat = stack.pop()
        concat = node if role(node) == "Concat" else concat
        site = scope.written(node)
        affine = site and scope.affine(site)
        if site and affine and (step := affine.step(0.5)) > 1 / ENOUGH_STEPS:
            shared = f", which {concat.label} joins with larger values," if concat else ""
            message = (
                f"the results of {maker.label}{shared} lie between 0 and 1, but {node.label} quantizes them as "
                f"{site.data.name} on a step of {step:.3g}; expected {1 / ENOUGH_STEPS} or less"
            )
            if step > 1 / FEW_STEPS:
                yield PROBABILITIES_COLLAPSED.at(site.data.name, message)
                continue
            yield PROBABILITIES_COLLAPSED.at(site.data.name, message, severity=Severity.WARNING)
        for value in filter(None, node.outputs if role(node) == "Split" else node.outputs[:1]):
            for reader in value.consumers:
                op = role(reader)
                carries = op == "Concat" or (op in _CARRIES and reader.input(0) is value)
                if reader not in seen and (carries or (op == "Mul" and _keeps_probability(scope, reader))):
                    seen.add(reader)
                    stack.append((reader, concat))


def _keeps_probability(scope: Scope, mul: Node) -> bool:
    """Detectors multiply objectness by class scores, and Quark's XINT8 a HardSigmoid by all but 1."""
    return all(
        _is_probability(value) or abs((factor(scope.constants, mul, value) or 0) - 1) < 1 / ENOUGH_STEPS
        for value in operands(mul)
    )


def _is_probability(value: Value | None) -> bool:
    for _ in range(MAX_HOPS):
        node = value.producer if value else None
        if node is None or role(node) not in _CARRIES - {"Concat"}:
            return node is not None and role(node) in ("Softmax", "Sigmoid", "HardSigmoid")
        value = node.input(0)
    return False
