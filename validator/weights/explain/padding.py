"""Publishers widen a feed-forward layer with zeros, so that its groups divide among GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from validator.tensors.lazy import InMemory, Joined, Lazy, Shape, Window, whole, with_span
from validator.weights.correspond import Correspondence, Counterpart

# The part of a name that says which matrix of a feed-forward layer this is. The rest names the layer.
_PART = re.compile(
    r"(?P<reader>(?<=\.)(?:down_proj|w2|fc2|dense_4h_to_h|ffn_down))(?=[._])"
    r"|(?<=\.)(?:(?:gate_up|gate|up)_proj|w[13]|fc1|dense_h_to_4h|ffn_(?:gate_up|gate(?!_inp)|up))(?=[._])"
)


class _Part(NamedTuple):
    counterpart: Counterpart
    axis: int
    """The one that runs along the layer's width, counted from the end."""


def explain(found: Correspondence) -> None:
    """Expect zeros beyond the source's width in the tensors of a feed-forward layer, if:

    1. the matrix that reads the layer's channels has more columns, as many as the model's settings declare;
    2. each tensor that makes those channels has as many more rows, in each half if it holds gate and up together;
    3. no other size differs.

    The judge then holds the added values to zero like any others, and so proves that they add nothing.
    """
    if not found.feed_forward_widths or all(each.pair.stored.shape == each.pair.expected.shape for each in found.pairs):
        return
    for parts in _layers(found.pairs):
        readers = [part.counterpart.pair for part in parts if part.counterpart.is_matrix and part.axis == -1]
        if len(readers) != 1 or len(parts) < 2 or not readers[0].stored.shape:
            continue
        width, new_width = readers[0].expected.shape[-1], readers[0].stored.shape[-1]
        if not 0 < width < new_width or new_width not in found.feed_forward_widths:
            continue
        padded = {part.counterpart: _padded(part, width, new_width) for part in parts}
        if all(values.shape == each.pair.stored.shape for each, values in padded.items()):
            for each, values in padded.items():
                each.hold_to(each.pair.expecting(values, "padded"))


def widths_of(shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Give the width of each feed-forward layer, by the name of the matrix that reads its channels."""
    parts = ((name, _PART.search(name)) for name, shape in shapes.items() if len(shape) > 1)
    return {name: shapes[name][-1] for name, part in parts if part and part["reader"]}


def _layers(pairs: Sequence[Counterpart]) -> Iterable[list[_Part]]:
    layers: dict[str, list[_Part]] = {}
    for each in pairs:
        module, _, kind = each.name.rpartition(".")
        named = _PART.search(each.name)
        if named is None or (named["reader"] and kind == "bias") or not each.pair.expected.shape:
            continue
        layer = module[: named.start()] + module[named.end() :]
        layers.setdefault(layer, []).append(_Part(each, -2 if each.is_matrix and not named["reader"] else -1))
    return layers.values()


def _padded(part: _Part, width: int, new_width: int) -> Lazy:
    values = part.counterpart.pair.expected
    axis = len(values.shape) + part.axis
    if values.shape[axis] not in (width, 2 * width):
        return InMemory(np.zeros(()))
    everything = whole(values.shape)
    zeros = InMemory(np.zeros((), np.float32), (*values.shape[:axis], new_width - width, *values.shape[axis + 1 :]))
    starts = range(0, values.shape[axis], width)
    halves = (Window(values, with_span(everything, axis, start, start + width)) for start in starts)
    return Joined([piece for half in halves for piece in (half, zeros)], axis)
