"""Kernels for onnxruntime's MultiHeadAttention and RotaryEmbedding, as its ContribOperators.md defines them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.equivalence.evaluation.call import Call, DoesNotFit, NotEvaluated
from validator.formats.onnx.equivalence.terms import Form
from validator.tensors.lazy import Array, Shape

_MASK_FILTER_VALUE = -10000.0
_BIAS, _PADDING_MASK, _SCORE_BIAS, _PAST_KEY, _PAST_VALUE = range(3, 8)


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    """With those of the past."""
    key_width: int
    value_width: int

    @property
    def outputs(self) -> tuple[Shape, Shape, Shape]:
        cache = (self.batch, self.heads, self.keys)
        result = (self.batch, self.queries, self.heads * self.value_width)
        return result, (*cache, self.key_width), (*cache, self.value_width)

    @property
    def scores(self) -> Shape:
        return self.batch, self.heads, self.queries, self.keys


def sizes(form: Form, shapes: Sequence[Shape | None]) -> Sizes:
    """Work out the sizes of a MultiHeadAttention from the shapes of its inputs."""
    query, key, value = (*shapes, None, None)[:3]
    heads = form.attributes.get("num_heads")
    if not (query and key and value and isinstance(heads, int)) or len(query) != 3 or len(shapes) > _PAST_VALUE + 1:
        raise NotEvaluated("a MultiHeadAttention with packed inputs or a shared cache cannot be evaluated")
    if heads <= 0 or query[2] % heads or (len(value) == 3 and value[2] % heads):
        raise DoesNotFit(f"{heads} heads do not divide the width of {query[2]}")
    past = shapes[_PAST_KEY] if len(shapes) > _PAST_KEY else None
    keys = key[-2] + (past[2] if past else 0)
    value_width = value[2] // heads if len(value) == 3 else value[3]
    return Sizes(query[0], heads, query[1], keys, query[2] // heads, value_width)


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    powers /= powers.sum(axis, keepdims=True)
    result: Array = powers
    return result


def multi_head(call: Call) -> Array:
    size = sizes(call.form, [None if array is None else array.shape for array in call.inputs])
    query, key, value = (_by_head(projection, size.heads) for projection in _biased(call, size))
    if call.optional(_PAST_KEY) is not None:
        key = np.concatenate([call[_PAST_KEY], key], 2)
        value = np.concatenate([call[_PAST_VALUE], value], 2)
    if call.slot:
        return (key, value)[call.slot - 1]
    scores = query @ key.swapaxes(2, 3) * np.float32(call.attribute("scale") or size.key_width**-0.5)
    if call.optional(_SCORE_BIAS) is not None:
        scores += call[_SCORE_BIAS]
    if call.optional(_PADDING_MASK) is not None:
        filter_value = np.float32(call.attribute("mask_filter_value", _MASK_FILTER_VALUE))
        scores += np.where(_visible(call[_PADDING_MASK], size), np.float32(0), filter_value)
    if call.attribute("unidirectional"):
        is_past = np.tri(size.queries, size.keys, size.keys - size.queries, dtype=bool)
        scores = np.where(is_past, scores, np.finfo(np.float32).min)
    return np.reshape((softmax(scores, -1) @ value).swapaxes(1, 2), call.shape)


def _biased(call: Call, size: Sizes) -> list[Array]:
    projections = [call[0], call[1], call[2]]
    if call.optional(_BIAS) is None:
        return projections
    width = size.heads * size.key_width
    biases = np.split(call[_BIAS], [width, 2 * width])
    return [x + bias if x.ndim == 3 else x for x, bias in zip(projections, biases, strict=True)]


def _by_head(x: Array, heads: int) -> Array:
    if x.ndim == 4:
        return x
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _visible(mask: Array, size: Sizes) -> Array:
    """Return which keys each query sees, in a shape that broadcasts to the scores."""
    positions = np.arange(size.keys)
    visible: Array
    if mask.shape == (size.batch,):  # the length of each sequence
        visible = positions < mask[:, None]
    elif mask.shape == (2 * size.batch,):  # the end of each, then the start of each
        visible = (positions < mask[: size.batch, None]) & (positions >= mask[size.batch :, None])
    elif mask.ndim in (2, 3):
        visible = mask > 0
    else:
        raise NotEvaluated(f"an attention mask of the shape {list(mask.shape)} cannot be evaluated")
    return visible.reshape(len(visible), 1, -1, visible.shape[-1])


def rotary_embedding(call: Call) -> Array:
    x = call[0]
    positions = call[1]
    rotated_width = 2 * call[2].shape[1]
    if call.attribute("rotary_embedding_dim") not in (None, 0, rotated_width):
        raise NotEvaluated("a RotaryEmbedding that turns another width than its tables have cannot be evaluated")
    if x.ndim == 3:
        heads = call.attribute("num_heads") or x.shape[2] // rotated_width
        x = _by_head(x, heads)
    if positions.size == 1:
        positions = positions.reshape(1, 1) + np.arange(x.shape[2])
    if positions.shape != (len(x), x.shape[2]) and positions.shape != (1, x.shape[2]):
        raise NotEvaluated("this RotaryEmbedding has not one position for each token")
    if rotated_width > x.shape[3]:
        raise DoesNotFit(f"its tables turn {rotated_width} dimensions, but a head has {x.shape[3]}")
    cos, sin = (call[index][positions][:, None] for index in (2, 3))
    if call.attribute("interleaved"):
        first, second = slice(0, rotated_width, 2), slice(1, rotated_width, 2)
    else:
        first, second = slice(0, rotated_width // 2), slice(rotated_width // 2, rotated_width)
    result = x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., second] * cos + x[..., first] * sin
    if call[0].ndim == 3:
        return result.swapaxes(1, 2).reshape(call.shape)
    return result
