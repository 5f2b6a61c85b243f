"""An attention mask whose range cannot hold its fill, as after a calibration on samples without padding."""

from __future__ import annotations

from collections.abc import Iterator

from validator.formats.onnx.checks.invariants.ranges import ERASING_STEP
from validator.formats.onnx.checks.invariants.scope import Scope, scalar_operand
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.walk import MAX_HOPS
from validator.formats.onnx.schemes import float_inputs, float_op
from validator.report import Finding
from validator.rules.invariants import MASK_RANGE_LOST


def check(scope: Scope) -> Iterator[Finding]:
    if not scope.by_node:
        return
    for node in scope.model.nodes:
        if node.op in ("Where", "Mul", "QLinearWhere", "QLinearMul") and (fill := _fill(scope, node)) is not None:
            yield from _check_mask(scope, node, fill)


def _fill(scope: Scope, node: Node) -> float | None:
    """Give the constant with which a node hides positions: one so low that Softmax leaves them no weight."""
    constants = (scalar_operand(scope.constants, node, value) for value in float_inputs(node))
    return next((each for each in constants if each is not None and each < -ERASING_STEP), None)


def _check_mask(scope: Scope, maker: Node, fill: float) -> Iterator[Finding]:
    """Follow the mask to where it is added to the scores, and report the first range that cuts the fill off."""
    chain = [maker]
    while len(chain) < MAX_HOPS and (reader := _next(chain[-1], traits.KEEP_VALUES | traits.REPEATS)):
        chain.append(reader)
    end = _next(chain[-1], traits.SUMS)
    for _ in range(MAX_HOPS):
        if end is None or float_op(end) in traits.SOFTMAXES:
            break
        end = _next(end, traits.KEEP_VALUES | traits.SUMS | traits.SOFTMAXES)
    if end is None or float_op(end) not in traits.SOFTMAXES:
        return
    for node in chain:
        site = scope.written(node)
        quantization = site and scope.per_tensor(site)
        if site and quantization and quantization.range[0] > -ERASING_STEP:
            message = (
                f"{maker.label} hides padding with {fill:.3g}, but {node.label} cuts that off at "
                f"{quantization.range[0]:.3g}, so {end.label} attends to padding"
            )
            yield MASK_RANGE_LOST.at(site.data.name, message)
            return


def _next(node: Node, ops: frozenset[str]) -> Node | None:
    readers = node.output.consumers if node.output else []
    return next((reader for reader in readers if float_op(reader) in ops), None)
