"""Kernels for convolution, pooling, padding and resizing. Each works on a whole tensor for one offset of the window."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from validator.formats.onnx.equivalence.evaluation.call import Call, DoesNotFit, NotEvaluated
from validator.tensors.lazy import Array, Shape


class _Axis(NamedTuple):
    """How a window moves along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    steps: int
    """How many places the window takes."""
    before: int
    after: int
    """The padding as the node states or implies it."""

    @property
    def reach(self) -> int:
        """How many positions, padding included, lie between the first that a window touches and the last."""
        return (self.steps - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def positions(self, offset: int) -> slice:
        start = offset * self.dilation
        return slice(start, start + (self.steps - 1) * self.stride + 1, self.stride)


def _sides(call: Call) -> tuple[Shape, Shape]:
    """Return the shape of the tensor that the window moves over, and of the one with an element for each place."""
    if call.form.op == "ConvTranspose":
        return call.shape, call[0].shape
    return call[0].shape, call.shape


def _axes(call: Call) -> list[_Axis]:
    kernel = call.attribute("kernel_shape") or call[1].shape[2:]
    lengths, steps = (shape[2:] for shape in _sides(call))
    rank = len(kernel)
    strides = call.attribute("strides", [1] * rank)
    dilations = call.attribute("dilations", [1] * rank)
    pads = call.attribute("pads", [0] * 2 * rank)
    automatic = call.attribute("auto_pad", "NOTSET")
    axes = []
    for index in range(rank):
        axis = _Axis(kernel[index], strides[index], dilations[index], steps[index], pads[index], pads[rank + index])
        if automatic.startswith("SAME") or "output_shape" in call.form.attributes:
            extra = call.attribute("output_padding", [0] * rank)[index]
            total = max(0, axis.reach + extra - lengths[index])
            before = total // 2 if automatic == "SAME_UPPER" else total - total // 2
            axis = axis._replace(before=before, after=total - before)
        axes.append(axis)
    return axes


def canvas_shape(call: Call) -> Shape:
    """Return the shape of the tensor that the window moves over, with its padding."""
    shape, _ = _sides(call)
    pairs = zip(_axes(call), shape[2:], strict=True)
    return (*shape[:2], *(max(axis.reach, axis.before + length) for axis, length in pairs))


def _canvas(call: Call, fill: float) -> tuple[Array, tuple[slice, ...]]:
    """Return an array that holds that tensor with its padding, and where in it the tensor lies."""
    shape, _ = _sides(call)
    spans = (slice(axis.before, axis.before + length) for axis, length in zip(_axes(call), shape[2:], strict=True))
    return np.full(canvas_shape(call), fill, np.float32), (slice(None), slice(None), *spans)


def _offsets(axes: Sequence[_Axis]) -> Iterator[tuple[Any, tuple[slice, ...]]]:
    """For each offset within the window, yield its index into a weight and the padded positions that it touches."""
    for offset in product(*(range(axis.kernel) for axis in axes)):
        yield (..., *offset), (slice(None), slice(None), *map(_Axis.positions, axes, offset))


def _padded(call: Call, fill: float) -> Array:
    canvas, inside = _canvas(call, fill)
    canvas[inside] = call[0]
    return canvas


def convolution(call: Call) -> Array:
    x = call[0]
    weight = call[1]
    groups = call.attribute("group")
    if x.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise DoesNotFit(f"its input has {x.shape[1]} channels, but it takes {groups} groups of {weight.shape[1]}")
    axes = _axes(call)
    padded = _padded(call, 0)
    total = np.zeros((len(x), groups, len(weight) // groups, prod(call.shape[2:])), np.float32)
    for offset, positions in _offsets(axes):
        taps = np.ascontiguousarray(weight[offset]).reshape(groups, -1, weight.shape[1])
        window = padded[positions].reshape(len(x), groups, weight.shape[1], -1)
        total += taps * window if weight.shape[1] == 1 else taps @ window
    return _with_bias(call, total.reshape(call.shape))


def transposed_convolution(call: Call) -> Array:
    x = call[0]
    weight = call[1]
    groups = call.attribute("group")
    if x.shape[1] != len(weight):
        raise DoesNotFit(f"its input has {x.shape[1]} channels, but it takes {len(weight)}")
    axes = _axes(call)
    canvas, inside = _canvas(call, 0)
    grouped = x.reshape(len(x), groups, len(weight) // groups, -1)
    for offset, positions in _offsets(axes):
        taps = np.ascontiguousarray(weight[offset].reshape(groups, -1, weight.shape[1]).swapaxes(1, 2))
        canvas[positions] += (taps @ grouped).reshape(len(x), -1, *x.shape[2:])
    return _with_bias(call, canvas[inside])


def _with_bias(call: Call, result: Array) -> Array:
    if call.optional(2) is not None:
        result = result + call[2].reshape(-1, *[1] * (result.ndim - 2))
    return result


def _pooled(padded: Array, axes: Sequence[_Axis], combine: Callable[[Array, Array], Array]) -> Array:
    return reduce(combine, (padded[positions] for _, positions in _offsets(axes)))


def max_pool(call: Call) -> Array:
    axes = _axes(call)
    return _pooled(_padded(call, -np.inf), axes, np.maximum)


def average_pool(call: Call) -> Array:
    x = call[0]
    axes = _axes(call)
    counted, inside = _canvas(call, 0)
    if call.attribute("count_include_pad"):  # but not what `ceil_mode` adds beyond it
        ends = [axis.before + length + axis.after for axis, length in zip(axes, x.shape[2:], strict=True)]
        inside = (slice(None), slice(None), *map(slice, ends))
    counted[inside] = 1
    mean: Array = _pooled(_padded(call, 0), axes, np.add) / _pooled(counted[:1, :1], axes, np.add)
    return mean


def _pad_widths(call: Call) -> Array:
    rank = call[0].ndim
    widths = np.zeros((rank, 2), np.int64)
    widths[list(call.setting("axes", 3) or range(rank))] = np.reshape(
        call.setting("pads", 1) or [0] * 2 * rank, (2, -1)
    ).T
    return widths


def uncut_shape(call: Call) -> Shape:
    """Return the shape that a Pad would give without its negative widths."""
    added = np.maximum(_pad_widths(call), 0).tolist()
    return tuple(size + sum(widths) for size, widths in zip(call[0].shape, added, strict=True))


def pad(call: Call) -> Array:
    widths = _pad_widths(call)
    cuts = zip(call[0].shape, np.maximum(-widths, 0), strict=True)
    kept = call[0][tuple(slice(before, size - after) for size, (before, after) in cuts)]
    mode = call.attribute("mode")
    options: dict[str, Any] = {}
    if mode == "constant":
        options["constant_values"] = np.reshape(call.setting("value", 2) or 0, ())
    padded: Array = np.pad(kept, np.maximum(widths, 0), mode, **options)
    return padded


_ROUNDINGS: Mapping[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resize(call: Call) -> Array:
    """Resize one axis after another."""
    result = call[0]
    for axis, scale in enumerate(_scales(call)):
        if scale != 1:
            positions = _source_positions(call, result.shape[axis], call.shape[axis], scale)
            result = _interpolated(call, result, axis, positions)
    return result


def _is_legacy(call: Call) -> bool:
    return call.form.op == "Upsample" or call.form.opset < 11


def _scales(call: Call) -> list[float]:
    scales = [new / old for new, old in zip(call.shape, call[0].shape, strict=True)]
    stated = call.setting("scales", 1 if _is_legacy(call) else 2) or []
    for axis, scale in zip(call.attribute("axes", range(len(scales))), stated, strict=False):
        scales[axis] = scale
    return scales


def _source_positions(call: Call, old: int, new: int, scale: float) -> Array:
    index = np.arange(new, dtype=np.float64)
    centred = (index + 0.5) / scale - 0.5
    by_mode = {
        "asymmetric": index / scale,
        "align_corners": index * (old - 1) / max(1, new - 1),
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centred if new > 1 else index,
        "tf_half_pixel_for_nn": centred + 0.5,
    }
    mode = call.attribute("coordinate_transformation_mode", "asymmetric")
    if mode not in by_mode:
        raise NotEvaluated(f"a Resize in the mode {mode} cannot be evaluated")
    positions: Array = by_mode[mode]
    return positions


def _interpolated(call: Call, x: Array, axis: int, positions: Array) -> Array:
    last = x.shape[axis] - 1
    mode = call.attribute("mode")
    if mode == "nearest":
        nearest = _ROUNDINGS[call.attribute("nearest_mode", "floor")](positions)
        return np.asarray(x.take(np.clip(nearest, 0, last).astype(np.intp), axis))
    radius = 2 if mode == "cubic" else 1
    taps = np.floor(positions) + np.arange(1 - radius, radius + 1)[:, None]
    distance = np.abs(taps - positions)
    weights = _cubic(distance, call.attribute("cubic_coeff_a")) if mode == "cubic" else 1 - distance
    if call.attribute("exclude_outside"):
        weights = np.where((taps < 0) | (taps > last), 0, weights)
        weights /= weights.sum(0)
    along_axis = weights.astype(np.float32).reshape(len(taps), -1, *[1] * (x.ndim - axis - 1))
    indices = np.clip(taps, 0, last).astype(np.intp)
    total: Array = reduce(
        np.add, (x.take(index, axis) * weight for index, weight in zip(indices, along_axis, strict=True))
    )
    return total


def _cubic(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    weights: Array = np.where(distance <= 1, near, far)
    return weights
