"""The sizes and the seeded values of a trial."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from validator.formats.onnx.equivalence.evaluation.shapes import evaluated_type
from validator.formats.onnx.equivalence.terms import BOOL, FLOAT, INPUT, TensorType, Term
from validator.formats.onnx.equivalence.view.builder import Views
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.value_types import Dim, ValueType, from_proto
from validator.formats.onnx.graph.walk import MAX_HOPS
from validator.tensors import dtypes
from validator.tensors.lazy import Array, Shape

# One value in this many is this many times larger, so that bounds such as that of ReLU6 are reached.
_OUTLIER_PERIOD = 16
_OUTLIER_FACTOR = 6
# Larger tensors repeat their values with this period. It is prime, so no axis of a real tensor lines up with it.
_DISTINCT_VALUES = 65521
# An input with more elements than this in each sample gets a batch of one.
_LARGE_SAMPLE = 2**15
_COLOUR_CHANNELS = 3
# Each distinct id costs a read from its table.
_MAX_TOKEN_ID = 64


@dataclass(frozen=True)
class Trial:
    batch: int
    length: int
    """For any other dynamic axis."""
    image: int
    """For the dynamic height and width of an image."""
    spread: float
    """The standard deviation of float values."""
    flag: bool
    """For boolean inputs of one element, which choose a branch."""


SHORT = Trial(batch=2, length=7, image=32, spread=1.0, flag=False)
# Longer than the 128 positions over which relative attention buckets and most local windows change.
# Its values are smaller, because large ones hide what an epsilon or another small term does.
LONG = Trial(batch=1, length=136, image=64, spread=0.3, flag=True)
# For sources that take neither: one step of a decoder or ImageNet's size, then Whisper's 3,000 frames.
_USUAL_SIZES = (
    Trial(batch=1, length=1, image=224, spread=1.0, flag=True),
    Trial(batch=1, length=3000, image=256, spread=1.0, flag=False),
)
_MAX_GUESSES = 2


def fallbacks(wanted_sizes: Iterable[int]) -> list[Trial]:
    """Return more trials for a source that takes only some sizes, as when an exporter traced them into constants."""
    tried = (SHORT.batch, SHORT.length, LONG.length)
    lengths = [size for size in dict.fromkeys(wanted_sizes) if size > 1 and size not in tried]
    guesses = [Trial(batch=1, length=size, image=size, spread=1.0, flag=False) for size in lengths[:_MAX_GUESSES]]
    return [*guesses, *_USUAL_SIZES]


def declared_inputs(views: Views) -> dict[Term, ValueType]:
    """Return each input's type. An axis that either model fixes is fixed, along with all axes of its name."""
    declared: dict[Term, ValueType] = {}
    fixed: dict[Dim, Dim] = {}
    for view in (views.source, views.target):
        infos = dict(zip(view.model.graph.inputs, view.model.proto.graph.input, strict=True))
        for value, term in view.inputs.items():
            own = from_proto(infos[value].type)
            first = declared.setdefault(term, own)
            if first.shape is None:
                declared[term] = first._replace(shape=own.shape)
            elif own.shape is not None and len(own.shape) == len(first.shape):
                declared[term] = first._replace(shape=tuple(_merged(first.shape, own.shape, fixed)))
    return {
        term: found._replace(shape=found.shape and tuple(fixed.get(size, size) for size in found.shape))
        for term, found in declared.items()
    }


def _merged(source: tuple[Dim, ...], target: tuple[Dim, ...], fixed: dict[Dim, Dim]) -> Iterator[Dim]:
    for ours, theirs in zip(source, target, strict=True):
        is_newly_fixed = isinstance(theirs, int) and not isinstance(ours, int)
        if is_newly_fixed and ours is not None:
            fixed[ours] = theirs
        yield theirs if is_newly_fixed else ours


def _input_types(declared: Mapping[Term, ValueType], trial: Trial) -> dict[Term, TensorType]:
    """Give each dynamic axis a size. Inputs that are no numeric tensors of known rank are left out."""
    fixed_sizes = (prod(size for size in found.shape or () if isinstance(size, int)) for found in declared.values())
    batch = 1 if max(fixed_sizes, default=0) > _LARGE_SAMPLE else trial.batch
    named: dict[Dim, int] = {}
    types = {}
    for term, found in declared.items():
        if found.shape is not None and found.dtype is not None and found.dtype is not dtypes.STRING:
            shape = tuple(_sizes(found.shape, trial, batch, named))
            types[term] = TensorType(shape, evaluated_type(found.dtype))
    return types


def _sizes(shape: tuple[Dim, ...], trial: Trial, batch: int, named: dict[Dim, int]) -> Iterator[int]:
    is_image = len(shape) >= 4 and sum(not isinstance(size, int) for size in shape[1:]) >= 2
    for axis, size in enumerate(shape):
        if isinstance(size, int):
            yield size
            continue
        if axis == 0 or "batch" in str(size).lower():
            chosen = batch
        elif is_image:
            chosen = _COLOUR_CHANNELS if "channel" in str(size).lower() else trial.image
        else:
            chosen = trial.length * _length_count(size)
        yield chosen if size is None else named.setdefault(size, chosen)


def _length_count(name: str | None) -> int:
    """A decoder's mask covers the past and the new tokens. Exporters name that axis `total...` or write a sum."""
    if name is not None and ("+" in name or name.startswith("total")):
        return 2
    return 1


def floats(shape: Shape, seed: int, spread: float) -> Array:
    size = prod(shape)
    generator = np.random.default_rng(seed)
    values = generator.standard_normal(min(size, _DISTINCT_VALUES), np.float32) * np.float32(spread)
    values[generator.integers(_OUTLIER_PERIOD, size=len(values)) == 0] *= _OUTLIER_FACTOR
    return np.resize(values, shape)


def table_sizes(views: Views) -> dict[Term, int]:
    """Return the inputs that the source uses as token ids or the like, each with the rows of its smallest table."""
    sizes: dict[Term, int] = {}
    for term in views.source.terms:
        table = term.input(0) if term.op == "Gather" else None
        if table is None or table.literal is None or not table.literal.type.shape or term.form.attributes.get("axis"):
            continue
        ids = term.input(1)
        for _ in range(MAX_HOPS):
            if ids is not None and ids.op in traits.KEEP_VALUES:
                ids = ids.input(0)
        if ids is not None and ids.op == INPUT:
            sizes[ids] = min(table.literal.type.shape[0], sizes.get(ids, _MAX_TOKEN_ID))
    return sizes


class Inputs:
    """The model's inputs in one trial."""

    def __init__(self, trial: Trial, declared: Mapping[Term, ValueType], table_sizes: Mapping[Term, int]) -> None:
        self.trial = trial
        self.types = _input_types(declared, trial)
        self._table_sizes = table_sizes
        self._positions = {term: position for position, term in enumerate(self.types)}

    @property
    def setting(self) -> object:
        """Equal for two trials that have the same sizes and spread, and take the same branches."""
        has_flag = any(found.dtype == BOOL for found in self.types.values())
        return self.types, self.trial.spread, self.trial.flag and has_flag

    def value_of(self, term: Term) -> Array:
        shape, dtype = self.types[term]
        position = self._positions[term]
        if dtype == FLOAT:
            return floats(shape, term.index, self.trial.spread)
        if self._table_sizes.get(term):
            return np.asarray(np.random.default_rng(term.index).integers(self._table_sizes[term], size=shape))
        if prod(shape) == 1:
            return np.full(shape, self.trial.flag if dtype == BOOL else 1, dtype)
        return _padding_mask(shape, position).astype(dtype)


def _padding_mask(shape: Shape, position: int) -> Array:
    """Ones followed by zeros, differently for each input and row. Those are also valid as nearly any other integers."""
    *leading, length = shape
    rows = np.arange(prod(leading)).reshape(*leading, 1)
    ones = length - (position + 2 * rows + 1) % max(1, length)
    mask: Array = np.arange(length) < ones
    return mask
