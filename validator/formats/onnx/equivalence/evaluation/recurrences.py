"""Kernels for LSTM, GRU and RNN. onnx's reference passes over their activations, their clip and the lengths."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.equivalence.evaluation.call import Call, NotEvaluated
from validator.formats.onnx.graph.operators import UNARY
from validator.tensors.lazy import Array

_BIAS, _LENGTHS, _FIRST_STATE, _PEEPHOLES = 3, 4, 5, 7
# The others take parameters.
_ACTIVATIONS = ("Relu", "Sigmoid", "Softplus", "Tanh")


class _Direction(NamedTuple):
    call: Call
    number: int
    activations: list[str]

    def parameter(self, index: int, *shape: int) -> Array:
        """Return this direction's part of an input, which is zeros if left out."""
        given = self.call.optional(index)
        return np.zeros(shape, np.float32) if given is None else given[self.number].reshape(shape)

    def activated(self, which: int, x: Array) -> Array:
        limit = self.call.attribute("clip", np.inf)
        return UNARY[self.activations[which]](np.clip(x, -limit, limit))

    def recurrent(self, hidden: Array) -> Array:
        weight = self.call[2][self.number]
        product: Array = hidden @ weight.T + self.parameter(_BIAS, 2, len(weight))[1]
        return product


def _rnn(direction: _Direction, given: Array, states: list[Array]) -> list[Array]:
    return [direction.activated(0, given + direction.recurrent(states[0]))]


def _gru(direction: _Direction, given: Array, states: list[Array]) -> list[Array]:
    (hidden,) = states
    width = 2 * hidden.shape[1]
    recurrent = direction.recurrent(hidden)
    update, reset = np.split(direction.activated(0, (given + recurrent)[:, :width]), 2, 1)
    if direction.call.attribute("linear_before_reset"):
        kept = reset * recurrent[:, width:]
    else:
        kept = direction.recurrent(reset * hidden)[:, width:]
    return [(1 - update) * direction.activated(1, given[:, width:] + kept) + update * hidden]


def _lstm(direction: _Direction, given: Array, states: list[Array]) -> list[Array]:
    hidden, cell = states
    to_input, to_output, to_forget, to_cell = np.split(given + direction.recurrent(hidden), 4, 1)
    peepholes = direction.parameter(_PEEPHOLES, 3, cell.shape[1])
    let_in = direction.activated(0, to_input + peepholes[0] * cell)
    kept = direction.activated(0, to_forget + peepholes[2] * cell)
    if direction.call.attribute("input_forget"):
        kept = 1 - let_in
    cell = kept * cell + let_in * direction.activated(1, to_cell)
    let_out = direction.activated(0, to_output + peepholes[1] * cell)
    return [let_out * UNARY[direction.activations[2]](cell), cell]


class _Cell(NamedTuple):
    step: Callable[[_Direction, Array, list[Array]], list[Array]]
    """Gives the next states from the input's share of the gates."""
    states: int
    activations: list[str]


_CELLS: Mapping[str, _Cell] = {
    "RNN": _Cell(_rnn, 1, ["Tanh"]),
    "GRU": _Cell(_gru, 1, ["Sigmoid", "Tanh"]),
    "LSTM": _Cell(_lstm, 2, ["Sigmoid", "Tanh", "Tanh"]),
}


def recurrence(call: Call) -> Array:
    cell = _CELLS[call.form.op]
    count = len(cell.activations)
    activations = [name.capitalize() for name in call.attribute("activations", cell.activations * 2)]
    if odd := [name for name in activations if name not in _ACTIVATIONS]:
        raise NotEvaluated(f"a {call.form.op} with the activation {odd[0]} cannot be evaluated")
    directions = [_Direction(call, number, activations[number * count :]) for number in range(len(call[1]))]
    results = [_outputs(cell, direction)[call.slot] for direction in directions]
    return np.stack(results, 0 if call.slot else 1)


def _outputs(cell: _Cell, direction: _Direction) -> list[Array]:
    """Return the hidden state of every step, which is zero past a sequence's end, and then the last states."""
    call = direction.call
    steps, batch, _ = call[0].shape
    weight = call[1][direction.number]
    width = call[2].shape[2]
    given = call[0] @ weight.T + direction.parameter(_BIAS, 2, len(weight))[0]
    lengths = np.full(batch, steps) if call.optional(_LENGTHS) is None else call[_LENGTHS]
    states = [direction.parameter(_FIRST_STATE + index, batch, width) for index in range(cell.states)]
    history = np.zeros((steps, batch, width), np.float32)
    is_reversed = direction.number > 0 or call.attribute("direction") == "reverse"
    for step in range(steps)[:: -1 if is_reversed else 1]:
        is_running = (step < lengths)[:, None]
        following = cell.step(direction, given[step], states)
        states = [np.where(is_running, new, old) for new, old in zip(following, states, strict=True)]
        history[step] = np.where(is_running, states[0], 0)
    return [history, *states]
