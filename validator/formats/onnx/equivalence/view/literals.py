"""The constants of both views. One that the two models share is one term."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from types import MethodType
from typing import Any

import numpy as np

from validator.formats.onnx.equivalence.pairing import Pair, Pairing, corner, relative_error
from validator.formats.onnx.equivalence.terms import BOOL, FLOAT, INTEGER, LITERAL, Literal, TensorType, Term
from validator.formats.onnx.equivalence.view.forms import Forms
from validator.formats.onnx.file.model import Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.tensors import dtypes
from validator.tensors.lazy import Array, InMemory, Lazy, Shape

# Constants of up to this many elements are told apart by their values, because optimizers merge equal ones.
_MERGED_SIZE = 2**13
# Up to this many elements, a float constant is a setting such as Resize's scales, and not something learned.
_SETTING_SIZE = 8
# onnxruntime's float16 converters raise tiny values to at most 1e-7, and lower huge ones to at least 1e4.
_HALF_FLOOR = 1.2e-7
_HALF_CEILING = 1e4
# The relative error of 4-bit code books and block formats, which have no single step to compute it from.
_UNEVEN_ROUNDING = 0.1


class Literals:
    def __init__(self, pairing: Pairing, forms: Forms, indices: Iterator[int]) -> None:
        self._pairing = pairing
        self._form = forms.get(LITERAL, "", 0, {})
        self._indices = indices
        self._terms: dict[Hashable, Term] = {}
        self._kept: list[Constant] = []
        self.substituted: set[Term] = set()
        """The source's constants that stand for others of the quantized model."""
        self.origins: dict[Term, Value] = {}
        """The stored tensor of the source behind each of its float constants."""

    def of_array(self, array: Array, name: str, *, in_source: bool) -> Term:
        """Return the term for a few values that an attribute holds, or that a fused operator implies."""
        values = array.astype(evaluated_as(array.dtype))
        key = _content(values)
        if key not in self._terms:
            literal = Literal(name, TensorType(values.shape, values.dtype), partial(InMemory, values))
            self._add(key, literal, in_source=in_source)
        return self._terms[key]

    def of_weight(self, weight: Constant, *, in_source: bool) -> Term:
        """Return the term for the source's weight of a matched layer."""
        term = self._source_term(self._identity(weight), weight, in_source=in_source)
        if not in_source:
            self.substituted.add(term)
        return term

    def of_source(self, constant: Constant, *, in_source: bool = True) -> Term:
        return self._source_term(self._key(constant), constant, in_source=in_source)

    def of_target(self, constant: Constant) -> Term:
        """Return the source's constant that one of the quantized model stands for, or else a term of its own."""
        key = None if constant.is_quantized else self._key(constant)
        if key in self._terms and self._terms[key].in_source:
            return self._terms[key]
        if constant.is_weight and (original := self._original(constant)) is not None:
            term = self.of_source(original.reshaped(constant.shape), in_source=False)
            self.substituted.add(term)
            return term
        key = key or self._key(constant)
        if key not in self._terms:
            rounding = partial(_rounding, constant) if constant.is_weight else None
            self._add(key, _literal(constant)._replace(rounding=rounding), in_source=False)
        return self._terms[key]

    def of_literal(self, literal: Literal, *, in_source: bool) -> Term:
        return self._add(object(), literal, in_source=in_source)

    def _source_term(self, key: Hashable, constant: Constant, *, in_source: bool) -> Term:
        term = self._terms.get(key)
        if term is None:
            term = self._add(key, _literal(constant), in_source=in_source)
            self.origins[term] = constant.stored
        return term

    def _add(self, key: Hashable, literal: Literal, *, in_source: bool) -> Term:
        term = self._terms[key] = Term(self._form, (), 0, None, next(self._indices), in_source, literal)
        return term

    def _key(self, constant: Constant) -> Hashable:
        if constant.size > _MERGED_SIZE:
            return self._identity(constant)
        tensor = constant.tensor
        if not constant.links and tensor.dtype is dtypes.FLOAT and isinstance(tensor.payload, bytes):
            return constant.shape, FLOAT.kind, tensor.payload  # its `_content`, without a copy
        values = read_small(constant)
        return self._identity(constant) if values is None else _content(values)

    def _identity(self, constant: Constant) -> Hashable:
        if constant.perm is not None and constant.site is None:
            return constant.stored, constant.perm
        self._kept.append(constant)  # so that no other object gets its id
        return id(constant)

    def _original(self, constant: Constant) -> Constant | None:
        pairs = [pair for pair in self._pairing.pairs_of(constant.stored) if _has_layout_of(constant, pair)]
        if len(pairs) > 1:
            return self._nearest(constant, pairs)
        if pairs and _is_vouched_for(pairs[0], constant):
            return pairs[0].source
        return None

    @staticmethod
    def _nearest(constant: Constant, pairs: list[Pair]) -> Constant | None:
        """Choose among the source's tensors that were merged into one, or packed side by side."""
        try:
            found = corner(constant.open().values().reshaped((constant.size,)))
            errors = []
            for pair in pairs[:_SETTING_SIZE]:
                errors.append(relative_error(found, corner(pair.source.open().values().reshaped((constant.size,)))))
                if errors[-1] == 0:
                    break
        except DECODE_ERRORS:
            return None
        nearest = pairs[int(np.argmin(errors))]
        if _is_vouched_for(nearest, constant):
            return nearest.source
        return None


def evaluated_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return {"f": FLOAT, "b": BOOL}.get(dtype.kind, INTEGER)


def _type_of(constant: Constant) -> TensorType:
    if constant.is_weight:
        return _float_type(constant.shape)
    return TensorType(constant.shape, BOOL if constant.tensor.dtype is dtypes.BOOL else INTEGER)


@lru_cache(maxsize=1024)
def _float_type(shape: Shape) -> TensorType:
    """A deep model has few shapes, and its constants share their types."""
    return TensorType(shape, FLOAT)


def _literal(constant: Constant) -> Literal:
    # A bound method is the smallest closure.
    return Literal(constant.stored.name, _type_of(constant), MethodType(_open, constant))


def _open(constant: Constant) -> Lazy:
    if constant.tensor.dtype is dtypes.BOOL:
        return constant.tensor
    return constant.open().values()


def read_small(constant: Constant) -> Array | None:
    """Return a constant's values in the type that they are evaluated in, or None if they cannot be read."""
    if not constant.tensor.readable:
        return None
    try:
        return constant.array().astype(_type_of(constant).dtype, copy=False).reshape(constant.shape)
    except DECODE_ERRORS:
        return None


def _content(values: Array) -> Hashable:
    return values.shape, values.dtype.kind, values.tobytes()


def _squeezed(shape: Shape) -> Shape:
    return tuple([size for size in shape if size != 1])


def _has_layout_of(constant: Constant, pair: Pair) -> bool:
    shape = _squeezed(constant.shape)
    if shape != _squeezed(pair.source.shape) or shape != _squeezed(pair.found.shape):
        return False
    return len(shape) < 2 or constant.perm == pair.found.perm


def _is_vouched_for(pair: Pair, constant: Constant) -> bool:
    """Tell whether the `weights` step answers for a constant's values. A setting must be the source's, but rounded."""
    if pair.is_learned or constant.size > _SETTING_SIZE:
        return True
    found = read_small(constant)
    expected = read_small(pair.source)
    if found is None or expected is None:
        return False
    if constant.is_quantized:
        encoded = constant.open()
        if encoded.scale is None or not encoded.grid.uniform:
            return True
        return bool((np.abs(found.ravel() - expected.ravel()) <= np.abs(encoded.scale.array()).ravel()).all())
    dtype = constant.tensor.dtype
    if dtype.bits > 16:
        return found.tobytes() == expected.tobytes()
    return _is_rounded_to_half(found.reshape(-1), expected.reshape(-1), dtype)


def _is_rounded_to_half(found: Array, expected: Array, dtype: dtypes.DType) -> bool:
    is_near = np.abs(found - expected) <= 2 * dtype.roundoff * np.abs(expected) + _HALF_FLOOR
    is_clamped = (np.minimum(np.abs(found), np.abs(expected)) >= _HALF_CEILING) & (found * expected > 0)
    return bool((is_near | is_clamped).all())


def _rounding(constant: Constant) -> float:
    """Measure a constant's rounding error, as a share of its values' size. Raises one of DECODE_ERRORS."""
    encoded = constant.open()
    if encoded.scale is None and constant.is_quantized:
        return _UNEVEN_ROUNDING
    if encoded.grid.levels:
        return _UNEVEN_ROUNDING
    if encoded.scale is None or not encoded.grid.uniform:
        return encoded.grid.dtype.roundoff
    values = corner(encoded.values())
    if not values.any():
        return 0.0
    # Rounding to the nearest step leaves a uniform error, whose spread is a step over the root of 12.
    return relative_error(values + corner(encoded.scale) / np.sqrt(12), values)
