"""numpy kernels for the operators that optimizers commonly rewrite. Each gets the shape of its result.

onnx's reference evaluator has the rest. It takes a second to import, and loops in Python over pooling windows.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from math import prod

import numpy as np

from validator.formats.onnx.equivalence import terms
from validator.formats.onnx.equivalence.evaluation import attention, recurrences, windows
from validator.formats.onnx.equivalence.evaluation.call import Call, DoesNotFit, Kernel, NotEvaluated
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.operators import BINARY, REDUCTIONS, UNARY, erf
from validator.tensors import dtypes
from validator.tensors.lazy import Array


def _unary(call: Call) -> Array:
    return UNARY[call.form.op](call[0])


def _binary(call: Call) -> Array:
    return reduce(BINARY[call.form.op], call.arrays)


def _reduction(call: Call) -> Array:
    axes = call.setting("axes", 1)
    if not axes and call.attribute("noop_with_empty_axes"):
        return call[0]
    return np.reshape(REDUCTIONS[call.form.op](call[0], tuple(axes or range(call[0].ndim))), call.shape)


def _gelu(call: Call) -> Array:
    x = call[0]
    if call.attribute("approximate") == "tanh":
        curve = np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))
    else:
        curve = erf(x * 0.5**0.5)
    result: Array = 0.5 * x * (1 + curve)
    return result


def _clip(call: Call) -> Array:
    result = call[0]
    for index, bound in ((1, np.maximum), (2, np.minimum)):
        if call.optional(index) is not None:
            result = bound(result, call[index].reshape(()))
    return result


def _cast(call: Call) -> Array:
    to = dtypes.by_code(call.attribute("to"))
    return call[0].astype(bool if to is dtypes.BOOL else to.numpy)


def _softmax(call: Call) -> Array:
    x = call[0]
    axis = call.attribute("axis")
    if call.form.opset < 13:  # it took all axes from this one on as one
        x = x.reshape(prod(x.shape[:axis]), -1)
        axis = 1
    if call.form.op == "Softmax":
        return attention.softmax(x, axis).reshape(call.shape)
    shifted = x - x.max(axis, keepdims=True)
    return np.reshape(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)), call.shape)


def _layer_normalization(call: Call) -> Array:
    x = call[0]
    axes = tuple(range(x.ndim)[call.attribute("axis") :])
    if call.form.op == "LayerNormalization":
        x = x - x.mean(axes, keepdims=True)
    result: Array = x / np.sqrt(np.square(x).mean(axes, keepdims=True) + call.attribute("epsilon")) * call[1]
    if call.optional(2) is not None:
        result = result + call[2]
    return result


def _channel_normalization(call: Call) -> Array:
    x = call[0]
    gain, shift, *statistics = (array.reshape(-1, *[1] * (x.ndim - 2)) for array in call.arrays[1:])
    spatial = tuple(range(2, x.ndim))
    mean, variance = statistics or (x.mean(spatial, keepdims=True), x.var(spatial, keepdims=True))
    result: Array = (x - mean) * (gain / np.sqrt(variance + call.attribute("epsilon"))) + shift
    return result


def _reshape(call: Call) -> Array:
    return call[0].reshape(call.shape)


def _slice(call: Call) -> Array:
    starts = call.setting("starts", 1)
    axes = call.setting("axes", 3) or range(len(starts))
    steps = call.setting("steps", 4) or [1] * len(starts)
    index = [slice(None)] * call[0].ndim
    for axis, start, end, step in zip(axes, starts, call.setting("ends", 2), steps, strict=True):
        index[axis] = slice(max(start, -call[0].shape[axis]), end, step)
    return call[0][tuple(index)]


def _split(call: Call) -> Array:
    axis = call.attribute("axis")
    count = call.form.output_count
    sizes = call.setting("split", 1) or [-(-call[0].shape[axis] // count)] * count
    start = sum(sizes[: call.slot])
    return call[0].take(np.arange(start, start + call.shape[axis]), axis)


def checked_indices(indices: Array, length: int) -> Array:
    """Return indices counted from the start, or raise DoesNotFit."""
    if indices.size and not -length <= indices.min() <= indices.max() < length:
        raise DoesNotFit(f"the indices span {indices.min()} to {indices.max()}, but the axis has {length} entries")
    return np.where(indices < 0, indices + length, indices)


def _gather(call: Call) -> Array:
    axis = call.attribute("axis")
    return np.asarray(call[0].take(checked_indices(call[1], call[0].shape[axis]), axis))


def _trilu(call: Call) -> Array:
    (diagonal,) = call.setting("k", 1) or [0]
    return (np.triu if call.attribute("upper") else np.tril)(call[0], diagonal)


def _global_pool(call: Call) -> Array:
    reduction = np.max if call.form.op == "GlobalMaxPool" else np.mean
    return np.reshape(reduction(call[0], tuple(range(2, call[0].ndim))), call.shape)


def _modulo(call: Call) -> Array:
    remainder: Array = (np.fmod if call.attribute("fmod") else np.mod)(call[0], call[1])
    return remainder


def _dynamic_scale(call: Call) -> Array:
    """The scale that DynamicQuantizeLinear chooses."""
    return np.asarray((call[0].max(initial=0) - call[0].min(initial=0)) / 255)


def _first_output(kernel: Kernel) -> Kernel:
    def checked(call: Call) -> Array:
        if call.slot:
            raise NotEvaluated(f"output {call.slot} of {call.form.op} cannot be evaluated")
        return kernel(call)

    return checked


BROADCASTING = frozenset({*BINARY, "Where", "Mod"})
"""The result has the shape that the inputs broadcast to."""

_STANDARD: Mapping[str, Kernel] = {
    **dict.fromkeys(UNARY, _unary),
    **dict.fromkeys(BINARY, _binary),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(traits.RESHAPES, _reshape),
    **dict.fromkeys(traits.SOFTMAXES, _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _first_output(_layer_normalization)),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _first_output(_channel_normalization)),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(traits.RESIZES, windows.resize),
    **dict.fromkeys(traits.RECURRENCES, recurrences.recurrence),
    "AveragePool": windows.average_pool,
    "Cast": _cast,
    "CastLike": lambda call: call[0].astype(call[1].dtype),
    "Clip": _clip,
    "Concat": lambda call: np.concatenate(call.arrays, call.attribute("axis")),
    "Conv": windows.convolution,
    "ConvTranspose": windows.transposed_convolution,
    "Expand": lambda call: np.broadcast_to(call[0], call.shape),
    "Gather": _gather,
    "Gelu": _gelu,
    "HardSigmoid": lambda call: np.clip(call.attribute("alpha") * call[0] + call.attribute("beta"), 0, 1),
    "LeakyRelu": lambda call: np.where(call[0] < 0, call.attribute("alpha") * call[0], call[0]),
    "MatMul": lambda call: np.matmul(call[0], call[1]),
    "MaxPool": _first_output(windows.max_pool),
    "Mod": _modulo,
    "Pad": windows.pad,
    "Range": lambda call: call[0].reshape(()) + call[2].reshape(()) * np.arange(call.shape[0]),
    "Slice": _slice,
    "Split": _split,
    "Tile": lambda call: np.tile(call[0], call[1].tolist()),
    "Transpose": lambda call: call[0].transpose(call.attribute("perm")),
    "Trilu": _trilu,
    "Where": lambda call: np.where(call[0], call[1], call[2]),
    terms.DYNAMIC_SCALE: _dynamic_scale,
}
KERNELS: Mapping[tuple[str, str], Kernel] = {
    **{("", op): kernel for op, kernel in _STANDARD.items()},
    ("com.microsoft", "MatrixTranspose"): lambda call: np.swapaxes(call[0], -1, -2),
    ("com.microsoft", "MultiHeadAttention"): attention.multi_head,
    ("com.microsoft", "RotaryEmbedding"): attention.rotary_embedding,
}
"""By domain and name."""
