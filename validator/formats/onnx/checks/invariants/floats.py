"""NaN and infinity in float tensors, other than those that the source has too and those of masks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.checks.invariants.scope import Scope
from validator.formats.onnx.checks.invariants.screen import Tally, is_not_finite, suspects, tally
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph import traits
from validator.formats.onnx.graph.walk import final_readers
from validator.formats.onnx.schemes import float_op
from validator.report import Finding, Severity
from validator.rules.invariants import VALUE_NOT_FINITE
from validator.tensors.tensor import Tensor

# Values. With a source, the `weights` step reads every larger tensor beside its own, and a NaN fails that comparison.
SMALL = 2**16
# A mask holds zero and perhaps one other finite value.
_MOST_MASK_VALUES = 2
_BUILD_MASKS = traits.KEEP_VALUES | traits.REPEATS | traits.SLICES | {"Trilu", "Neg"}
_MULTIPLY = traits.SCALINGS | traits.WEIGHTED


class _Census(NamedTuple):
    nans: int = 0
    infinities: int = 0


def _census(tensor: Tensor) -> _Census:
    return _Census(tally(tensor, np.isnan).hits, tally(tensor, np.isinf).hits)


def check(scope: Scope) -> Iterator[Finding]:
    values = _floats_to_read(scope)
    flagged = suspects(values)
    if not flagged:
        return
    for tensor, value in values.items():
        if tensor not in flagged:
            continue
        original = _namesake(scope.source, tensor)
        if _is_new(scope.source, value, tensor, original):
            yield from _report(value, tensor, original)


def _floats_to_read(scope: Scope) -> dict[Tensor, Value]:
    """Return the float constants in use, less the scales, which have rules of their own."""
    scales = {site.scale for site in scope.sites}
    largest = SMALL if scope.source else np.inf
    values = {}
    for value in scope.model.constants:
        tensor = value.tensor
        assert tensor is not None
        if value in scales or tensor.dtype.kind != "float" or tensor.size > largest:
            continue
        if tensor.readable and (value.consumers or value.is_output):
            values[tensor] = value
    return values


def _namesake(source: OnnxModel | None, tensor: Tensor) -> Tensor | None:
    if source is None:
        return None
    original = source.derived(_readable_floats).get(tensor.name)
    if original is None or original.size != tensor.size:
        return None
    return original


def _readable_floats(model: OnnxModel) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in model.tensors if tensor.readable and tensor.dtype.is_float}


def _is_new(source: OnnxModel | None, value: Value, tensor: Tensor, original: Tensor | None) -> bool:
    """Tell whether the source fails to explain a tensor's NaNs and infinities."""
    found = _census(tensor)
    if original is not None:
        before = _census(original)
        return found.nans > before.nans or found.infinities > before.infinities
    if source is None:
        return True
    # Optimizers rename and fold constants, so without a namesake any such value in the source explains it.
    anywhere = source.derived(_census_of_small_tensors)
    is_unheard_of = any(count > 0 == in_source for count, in_source in zip(found, anywhere, strict=True))
    return is_unheard_of or _is_learned(value, tensor)


def _census_of_small_tensors(model: OnnxModel) -> _Census:
    small = (tensor for tensor in model.tensors if tensor.size <= SMALL and tensor.readable)
    censuses = [_census(tensor) for tensor in suspects(small)]
    return _Census(sum(census.nans for census in censuses), sum(census.infinities for census in censuses))


def _uses(value: Value) -> set[str]:
    """Return the operators that work on a constant once it has been cast and shaped."""
    return {float_op(node) for node, _ in final_readers(value, _BUILD_MASKS)}


def _is_learned(value: Value, tensor: Tensor) -> bool:
    """Learned values all differ. So do those of a mask only if a position bias is added to it, over two axes."""
    if not _has_many_values(tensor):
        return False
    uses = _uses(value)
    if uses <= traits.SELECTING:
        return False
    return len(tensor.shape) == 1 or not _may_be_mask(tensor, uses)


def _has_many_values(tensor: Tensor) -> bool:
    finite: set[float] = set()
    for chunk in tensor.chunks():
        finite.update(np.unique(chunk[np.isfinite(chunk)])[: _MOST_MASK_VALUES + 1].tolist())
        if len(finite) > _MOST_MASK_VALUES:
            return True
    return False


def _may_be_mask(tensor: Tensor, uses: set[str]) -> bool:
    """Minus infinity, added to scores, takes them out of Softmax."""
    return uses <= traits.SELECTING | {"Add"} and not tally(tensor, np.isposinf).hits


def _severity(value: Value, tensor: Tensor, bad: Tally, *, was_finite: bool) -> Severity | None:
    """Return how serious the values are, or None for an ordinary mask. `was_finite`: the source shows the change."""
    uses = _uses(value)
    only_selects = bool(uses) and uses <= traits.SELECTING
    if _census(tensor).nans:
        is_fill = only_selects and tensor.size == 1
        is_broken = was_finite or not is_fill
    elif _is_learned(value, tensor):
        is_broken = True
    elif only_selects or (uses and _may_be_mask(tensor, uses)):
        return Severity.WARNING if was_finite else None
    else:
        is_broken = was_finite or _spoils_products(tensor, bad, uses)
    return Severity.ERROR if is_broken else Severity.WARNING


def _spoils_products(tensor: Tensor, bad: Tally, uses: set[str]) -> bool:
    """A mask may be built as ones times a single minus infinity."""
    builds_mask = tensor.size == 1 and bad.first < 0
    return not (uses.isdisjoint(_MULTIPLY) or builds_mask)


def _report(value: Value, tensor: Tensor, original: Tensor | None) -> Iterator[Finding]:
    bad = tally(tensor, is_not_finite)
    severity = _severity(value, tensor, bad, was_finite=original is not None)
    if severity is None:
        return
    subject = tensor.name
    if value.consumers:
        subject += f", which {value.consumers[0].label} reads,"
    expected = "expected a number"
    if original is not None:
        expected = f"the source has {original.flat(bad.position, bad.position + 1)[0]:.6g}"
    message = (
        f"{bad.hits:,} of the {tensor.size:,} {tensor.dtype.name} values of {subject} are not finite: "
        f"at index {bad.position} it has {bad.first}; {expected}"
    )
    yield VALUE_NOT_FINITE.at(tensor.name, message, severity=severity)
