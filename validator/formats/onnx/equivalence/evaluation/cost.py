"""What an evaluation may allocate and how long it may run. No kernel is called before its cost was accepted here.

A kernel may hold a few arrays of the size that `_demand` gives for it, and nothing larger.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from math import prod
from typing import NamedTuple

from validator.formats.onnx.equivalence.evaluation import attention, reference, windows
from validator.formats.onnx.equivalence.evaluation.call import Call, TooLargeToEvaluate
from validator.formats.onnx.graph import traits
from validator.tensors.lazy import Shape

# The largest array, in elements: 64 MiB of floats.
MAX_ELEMENTS = 2**24
# Work is counted in elements written, each about 2 ns, so that the same files give the same report on any machine.
WORK_PER_CALL = 25_000
"""What one trip from Python into numpy costs."""
_PRODUCTS_PER_WORK = 16
# A 3 by 3 convolution of 512 channels at 56 pixels takes just under this.
_MAX_WORK_PER_KERNEL = 2**29
# A comparison gets one such kernel, and a share for each term up to a total, so a small file cannot take long.
_WORK_PER_TERM_OF_GRAPH = 2**23
_MAX_WORK = 2**32
# Arithmetic on denormal or huge numbers can be a hundred times slower, which no count shows. The kernels are
# therefore stopped once they have taken four times the CPU time that the whole budget should.
_SECONDS_PER_WORK = 4 * 2e-9


class Budget:
    """What is left for all trials of one comparison, of two graphs with this many terms."""

    def __init__(self, terms: int = 0) -> None:
        self._work = min(_MAX_WORK_PER_KERNEL + terms * _WORK_PER_TERM_OF_GRAPH, _MAX_WORK)
        self._seconds = self._work * _SECONDS_PER_WORK

    @cached_property
    def reserve(self) -> Budget:
        """For evaluating at a smaller size, which is still possible once large tensors have used up the rest."""
        return Budget()

    def spend(self, work: int) -> None:
        if work > self._work or self._seconds < 0:
            raise TooLargeToEvaluate("the limit on evaluation was reached")
        self._work -= work

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        """Pay for a kernel, or raise NotEvaluated."""
        for shape in (call.shape, *(array.shape for array in call.arrays)):
            check_size(shape)
        demand = _demand(call)
        if demand.elements > MAX_ELEMENTS or demand.work > _MAX_WORK_PER_KERNEL:
            raise TooLargeToEvaluate(f"this {call.form.op} is too large to evaluate")
        self.spend(demand.work)
        start = time.thread_time()
        try:
            yield
        except MemoryError:
            raise TooLargeToEvaluate(f"this {call.form.op} is too large to evaluate") from None
        finally:
            self._seconds -= time.thread_time() - start


def check_size(shape: Shape) -> None:
    if _extent(shape) > MAX_ELEMENTS:
        raise TooLargeToEvaluate(f"a tensor of the shape {list(shape)} is too large to evaluate")


def _extent(shape: Shape) -> int:
    """Count elements, with an empty axis as one: a kernel may build masks or indices for the other axes."""
    return prod(filter(None, shape))


class _Demand(NamedTuple):
    elements: int
    """In the largest array that the kernel holds on the way."""
    work: int


def _demand(call: Call) -> _Demand:
    own = _DEMANDS.get(call.form.op, _axis_by_axis)(call)
    touched = _extent(call.shape) + sum(_extent(array.shape) for array in call.arrays)
    return own._replace(work=WORK_PER_CALL + own.work + touched * reference.WORK_PER_ELEMENT.get(call.form.op, 1))


def _axis_by_axis(call: Call) -> _Demand:
    """A kernel may have grown some axes before it shrinks the others."""
    given = call[0].shape
    if len(given) != len(call.shape):
        return _in_place(call)
    return _Demand(_extent(tuple(map(max, given, call.shape))), 0)


def _in_place(call: Call) -> _Demand:
    return _Demand(0, 0)


def _padding(call: Call) -> _Demand:
    """One end of an axis may be grown by as much as the other is cut."""
    return _Demand(_extent(windows.uncut_shape(call)), 0)


def _matrix_product(call: Call) -> _Demand:
    return _Demand(0, _extent(call.shape) * call[0].shape[-1] // _PRODUCTS_PER_WORK)


def _sliding_window(call: Call) -> _Demand:
    """Each offset within the window is one pass."""
    is_convolution = call.form.op in traits.CONVOLUTIONS
    offsets = prod(call[1].shape[2:] if is_convolution else call.attribute("kernel_shape"))
    products = call[1].shape[1] // _PRODUCTS_PER_WORK if is_convolution else 0
    larger = max(_extent(call.shape), _extent(call[0].shape))
    return _Demand(_extent(windows.canvas_shape(call)), offsets * (WORK_PER_CALL + larger * (1 + products)))


def _local_response(call: Call) -> _Demand:
    return _Demand(0, _extent(call.shape) * min(call.attribute("size"), call.shape[1]))


def _recurrence(call: Call) -> _Demand:
    steps, batch, _ = call[0].shape
    gates = _extent((steps, batch, *call[1].shape[:2]))
    products = gates * (call[1].shape[2] + call[2].shape[2])
    return _Demand(gates, steps * len(call[1]) * 2 * WORK_PER_CALL + 8 * gates + products // _PRODUCTS_PER_WORK)


def _scores(count: int, width: int) -> _Demand:
    return _Demand(count, count * (8 + width // _PRODUCTS_PER_WORK))


def _multi_head_attention(call: Call) -> _Demand:
    sizes = attention.sizes(call.form, [None if array is None else array.shape for array in call.inputs])
    return _scores(_extent(sizes.scores), sizes.key_width + sizes.value_width)


def _standard_attention(call: Call) -> _Demand:
    """Its keys and values are repeated for each head of the queries."""
    query = call[0]
    heads = call.attribute("q_num_heads", 1) if query.ndim == 3 else 1
    keys = sum(array.shape[-2] for array in (call[1], call.optional(4)) if array is not None)
    width = max(query.shape[-1], call[2].shape[-1])
    demand = _scores(_extent((*query.shape[:-1], heads, keys)), width)
    return demand._replace(elements=max(demand.elements, _extent((*query.shape[:-2], heads, keys, width))))


def _einsum(call: Call) -> _Demand:
    """At worst it loops over every combination of its indices."""
    operands = str(call.attribute("equation")).replace(" ", "").partition("->")[0].split(",")
    lengths: dict[str | int, int] = {}
    for letters, array in zip(operands, call.arrays, strict=True):
        before, _, after = letters.partition("...")
        unnamed = range(len(before) + len(after) - array.ndim, 0)
        for index, length in zip((*before, *unnamed, *after), array.shape, strict=True):
            lengths[index] = max(length, lengths.get(index, 1))
    return _Demand(0, prod(lengths.values()))


_DEMANDS: Mapping[str, Callable[[Call], _Demand]] = {
    **dict.fromkeys((*traits.REARRANGING, *traits.SHUFFLES, "MatrixTranspose"), _in_place),
    **dict.fromkeys((*traits.CONVOLUTIONS, "MaxPool", "AveragePool"), _sliding_window),
    **dict.fromkeys(traits.RECURRENCES, _recurrence),
    "Attention": _standard_attention,
    "Einsum": _einsum,
    "LRN": _local_response,
    "MatMul": _matrix_product,
    "MultiHeadAttention": _multi_head_attention,
    "Pad": _padding,
}
"""For the operators that do not go through their tensors axis by axis, a few times."""
