"""NaN and infinity in float tensors, other than those that the source has too and those of masks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.invariants.scales import tally
from validator.formats.onnx.checks.invariants.scope import MAX_HOPS, REARRANGING, Scope, role
from validator.formats.onnx.checks.invariants.screen import suspects
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.report import Finding, Severity
from validator.rules.invariants import VALUE_NOT_FINITE
from validator.tensors.tensor import Tensor

# With a source, the `weights` step reads every larger tensor beside its own, and a NaN fails that comparison.
SMALL = 2**16
_PASSES_ON = REARRANGING | {"Cast", "CastLike", "Expand", "Tile", "Slice", "Trilu", "Neg"}
_ARITHMETIC = frozenset({"Mul", "Div", "MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN"})
_SELECTING = frozenset(
    {"Where", "Clip", "Min", "Max", "Pad", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
    | {"NonMaxSuppression", "ScatterND", "ScatterElements", "Shape"}
)


class _Census(NamedTuple):
    nans: int
    infinities: int


def _census(tensor: Tensor) -> _Census:
    return _Census(tally(tensor, np.isnan).hits, tally(tensor, np.isinf).hits)


def check(scope: Scope) -> Iterator[Finding]:
    source, scales = scope.source, {site.scale for site in scope.sites}
    read = {
        tensor: value
        for value in scope.model.constants
        if (tensor := value.tensor) and tensor.dtype.kind == "float" and (tensor.size <= SMALL or source is None)
        if value not in scales and (value.consumers or value.is_output) and tensor.readable
    }
    flagged = suspects(read)
    originals = cache(lambda: {tensor.name: tensor for tensor in source.tensors} if source else {})
    anywhere = cache(lambda: _anywhere(source) if source else _Census(0, 0))
    for tensor in filter(flagged.__contains__, read if flagged else ()):
        ours, twin = _census(tensor), originals().get(tensor.name)
        if twin and twin.size == tensor.size and twin.readable and twin.dtype.is_float:
            theirs = _census(twin)
            if ours.nans > theirs.nans or ours.infinities > theirs.infinities:
                yield from _judge(read[tensor], tensor, ours, twin)
        # Optimizers rename and fold constants, so without a namesake any such value in the source explains it.
        elif any(n and not m for n, m in zip(ours, anywhere(), strict=True)) or _is_weight(read[tensor], tensor):
            yield from _judge(read[tensor], tensor, ours, None)


def _anywhere(source: OnnxModel) -> _Census:
    found = [_census(t) for t in suspects(t for t in source.tensors if t.size <= SMALL and t.readable)]
    return _Census(sum(census.nans for census in found), sum(census.infinities for census in found))


def _uses(value: Value) -> set[str]:
    """The operators that work on a constant once it has been cast and shaped."""
    uses: set[str] = set()
    values = [value]
    for _ in range(MAX_HOPS):
        if not values:
            break
        for reader in values.pop().consumers:
            if role(reader) in _PASSES_ON and reader.output and reader.output.consumers:
                values.append(reader.output)
            else:
                uses.add(role(reader))
    return uses


def _is_weight(value: Value, tensor: Tensor) -> bool:
    """Learned values all differ. So do those of a mask only if a position bias is added to it, over two axes."""
    finite: set[float] = set()
    for chunk in tensor.chunks():
        finite.update(np.unique(chunk[np.isfinite(chunk)])[:3].tolist())
        if len(finite) > 2:
            uses = _uses(value)
            return not uses <= _SELECTING and (len(tensor.shape) == 1 or not _may_mask(tensor, uses))
    return False


def _may_mask(tensor: Tensor, uses: set[str]) -> bool:
    """Minus infinity, added to scores, takes them out of Softmax."""
    return uses <= _SELECTING | {"Add"} and not tally(tensor, np.isposinf).hits


def _judge(value: Value, tensor: Tensor, census: _Census, twin: Tensor | None) -> Iterator[Finding]:
    uses, first = _uses(value), tally(tensor, lambda chunk: ~np.isfinite(chunk))
    selects = bool(uses) and uses <= _SELECTING
    if census.nans:  # on purpose only as a fill
        broken = twin is not None or not selects or tensor.size > 1
    elif _is_weight(value, tensor):
        broken = True
    elif selects or (uses and _may_mask(tensor, uses)):
        if twin is None:
            return
        broken = False
    else:  # a mask may be built as ones times minus infinity
        broken = twin is not None or (bool(uses & _ARITHMETIC) and (tensor.size > 1 or first.first > 0))
    reader = f", which {value.consumers[0].label} reads," if value.consumers else ""
    expected = f"the source has {twin.flat(first.position, first.position + 1)[0]:.6g}" if twin else "expected a number"
    message = (
        f"{first.hits:,} of the {tensor.size:,} {tensor.dtype.name} values of {tensor.name}{reader} are not finite: "
        f"at index {first.position} it has {first.first}; {expected}"
    )
    yield VALUE_NOT_FINITE.at(tensor.name, message, severity=None if broken else Severity.WARNING)
