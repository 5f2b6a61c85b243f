"""Finds constants that lost their purpose in float16: an epsilon that is zero, or a finite fill that is infinite."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.walk import MAX_HOPS, final_readers
from validator.formats.onnx.match.counterparts import counterparts
from validator.tensors import dtypes
from validator.tensors.lazy import Array
from validator.tensors.tensor import Tensor

# A causal mask for 2,048 positions. The `weights` step reports larger tensors that overflow.
_MAX_ELEMENTS = 2**22
_PASS_FILL = traits.PICK_VALUES | traits.CASTS | traits.CHOICES | traits.CONCATS | traits.SCATTERS | {"Mul", "Trilu"}
_READ_WEIGHTS = traits.WEIGHTED | traits.GATHERS | traits.ATTENTIONS | traits.NORMALIZATIONS
_GUARDS = frozenset({"Add", "Max", "Clip"})
_PASS_GUARDED = traits.KEEP_VALUES | traits.REPEATS | {"Sqrt"}


class Loss(Enum):
    FLUSHED = auto()
    OVERFLOWED = auto()


class LostConstant(NamedTuple):
    loss: Loss
    name: str
    original: float
    reader: Node
    """The node that is guarded by the epsilon, or that first reads the fill."""
    cast: Node | None
    """The node that turns it into float16, unless it is stored so."""


class _Stored(NamedTuple):
    """An initializer, or the value of a Constant or ConstantOfShape node."""

    value: Value
    tensor: Tensor


def lost_constants(source: OnnxModel, quantized: OnnxModel) -> Iterator[LostConstant]:
    casts_to_half = any(_is_half_cast(node) for node in quantized.nodes)
    if not (casts_to_half or any(tensor.dtype is dtypes.FLOAT16 for tensor in quantized.tensors)):
        return
    originals = _Originals(source, quantized)
    for stored in _float_constants(quantized):
        if stored.tensor.dtype is dtypes.FLOAT16:
            yield from _stored_loss(stored, originals)
        elif casts_to_half and stored.tensor.dtype.bits > 16:
            yield from _cast_loss(stored, originals)


def _float_constants(model: OnnxModel) -> Iterator[_Stored]:
    held = [(value, value.tensor) for value in model.constants]
    held += [
        (node.output, node.attributes.get("value"))
        for node in model.nodes
        if node.op == "ConstantOfShape" and node.output
    ]
    for value, tensor in held:
        is_float = isinstance(tensor, Tensor) and tensor.dtype.is_wide_float
        if tensor and is_float and value.consumers and tensor.readable and 0 < tensor.size <= _MAX_ELEMENTS:
            is_weight = tensor.size > 1 and any(
                node.op in _READ_WEIGHTS for node, _ in final_readers(value, traits.KEEP_VALUES)
            )
            if not is_weight:
                yield _Stored(value, tensor)


def _is_half_cast(node: Node) -> bool:
    return node.op == "Cast" and node.integer("to", 0) == dtypes.FLOAT16.code


def _lost_in_half(values: Array, loss: Loss) -> float | None:
    """Return the first value that float16 cannot hold."""
    half = values.astype(np.float16)
    is_lost = (half == 0) & (values > 0) if loss is Loss.FLUSHED else np.isinf(half) & np.isfinite(values)
    if is_lost.any():
        return float(values[is_lost][0])
    return None


class _Originals:
    """Finds what the source has for a constant of the quantized model."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel) -> None:
        self._source = source
        self._quantized = quantized

    @cached_property
    def _constants(self) -> list[_Stored]:
        return list(_float_constants(self._source))

    @cached_property
    def _by_name(self) -> dict[str, _Stored]:
        return {stored.value.name: stored for stored in self._constants}

    @cached_property
    def _matched(self) -> dict[Value, Value]:
        operands = counterparts(self._source, self._quantized).operands
        return {operand.found.stored: operand.source.stored for operand in operands if operand.found}

    def counterpart(self, stored: _Stored) -> _Stored | None:
        return self._by_name.get(self._matched.get(stored.value, stored.value).name)

    def lost_value(self, stored: _Stored, loss: Loss) -> float | None:
        """Return the source's value that a zero or an infinity stands for, or None if the source has the same."""
        counterpart = self.counterpart(stored)
        if counterpart is not None:
            return _lost_in_half(counterpart.tensor.array(), loss)
        return self._lost_anywhere[loss]

    @cached_property
    def _lost_anywhere(self) -> dict[Loss, float | None]:
        """For a constant that an optimizer made: any such value of a source that has no such zero or infinity."""
        scalars = [stored for stored in self._constants if stored.tensor.size == 1]
        epsilons = np.array([stored.tensor.array().item() for stored in scalars if _guarded_node(stored.value)])
        fills = np.array([stored.tensor.array().min() for stored in self._constants])
        return {
            Loss.FLUSHED: _lost_in_half(epsilons, Loss.FLUSHED) if epsilons.all() else None,
            Loss.OVERFLOWED: _lost_in_half(fills, Loss.OVERFLOWED) if np.isfinite(fills).all() else None,
        }


def _stored_loss(stored: _Stored, originals: _Originals) -> Iterator[LostConstant]:
    value, tensor = stored
    values = tensor.array()
    if tensor.size == 1 and not values.any():
        loss = Loss.FLUSHED
    elif np.isinf(values).any():
        loss = Loss.OVERFLOWED
    else:
        return
    reader = _harmed_node(value, loss)
    if reader is not None and (original := originals.lost_value(stored, loss)) is not None:
        yield LostConstant(loss, value.name, original, reader, None)


def _cast_loss(stored: _Stored, originals: _Originals) -> Iterator[LostConstant]:
    value, tensor = stored
    for loss in Loss:
        passed = traits.KEEP_VALUES if loss is Loss.FLUSHED else _PASS_FILL
        cast = _half_cast_after(value, passed)
        if cast is None or cast.output is None or (original := _lost_in_half(tensor.array(), loss)) is None:
            continue
        counterpart = originals.counterpart(stored)
        if counterpart is not None and _half_cast_after(counterpart.value, passed):
            continue
        reader = _harmed_node(cast.output, loss)
        if reader is not None and (loss is Loss.OVERFLOWED or tensor.size == 1):
            yield LostConstant(loss, value.name, original, reader, cast)


def _half_cast_after(value: Value, passed: frozenset[str]) -> Node | None:
    """Return the Cast to float16 that a constant reaches through these operators, by any of their inputs."""
    pending = [value]
    for current in pending:
        for node in current.consumers[:MAX_HOPS]:
            if _is_half_cast(node):
                return node
            if node.op in passed and node.output is not None and len(pending) < MAX_HOPS:
                pending.append(node.output)
    return None


def _harmed_node(value: Value, loss: Loss) -> Node | None:
    if loss is Loss.FLUSHED:
        return _guarded_node(value)
    return _fill_reader(value)


def _fill_reader(value: Value) -> Node | None:
    """Return a node that computes or fills with a constant. As a mere bound, infinity does what a huge number does."""
    readers = (node for node, _ in final_readers(value, traits.KEEP_VALUES))
    return next((node for node in readers if node.op not in traits.BOUNDING | traits.SHAPE_ONLY), None)


def _guarded_node(epsilon: Value) -> Node | None:
    """Return the node that would divide by zero, or take its logarithm, without this constant."""
    for guard, _ in final_readers(epsilon, traits.KEEP_VALUES):
        if guard.op in _GUARDS and guard.output is not None:
            for node, read in final_readers(guard.output, _PASS_GUARDED):
                if node.op in ("Reciprocal", "Log", "Pow") or (node.op == "Div" and node.input(1) is read):
                    return node
    return None
