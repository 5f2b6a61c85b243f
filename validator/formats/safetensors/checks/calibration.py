"""Static scales of activations that no calibration has set."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from validator.architectures.roles import leaf
from validator.formats.safetensors.modules import numbers_starred
from validator.report import Finding
from validator.rules.safetensors import SCALE_UNCALIBRATED
from validator.tensors.tensor import Tensor

# An observer that saw nothing gives float32's epsilon, and a scale that was never written holds what the memory did. A
# true scale this small, or as large as its reciprocal, would mean activations below 0.0001 or above a billion.
SMALLEST = 2.0**-23
# The inputs of a transformer's block: of attention, its output projection, and the two sides of the feed-forward.
INPUTS_OF_A_BLOCK = 4


def uncalibrated(static_scales: Sequence[Tensor]) -> Iterator[Finding]:
    """Quark raises the scales of the KV cache, which are those of outputs, to 1 on purpose."""
    scales = [each for each in static_scales if each.name.endswith("scale") and leaf(each.name) != "output_scale"]
    values = {each.name: _only_value(each) for each in scales if each.readable and each.dtype.is_float and each.size}
    set_to = {name: value for name, value in values.items() if value is not None and 0 < value < float("inf")}
    if ones := [name for name, value in set_to.items() if value == 1]:
        yield _finding(ones, "exactly 1, which is what a scale starts as")
    if absurd := [name for name, value in set_to.items() if not SMALLEST < value < 1 / SMALLEST]:
        yield _finding(absurd, f"as far from any activation's as {set_to[absurd[0]]:.3g}")
    inputs = [name for name in values if leaf(name) not in ("k_scale", "v_scale")]
    is_constant = len({values[name] for name in inputs}) == 1 and inputs[0] in set_to
    if is_constant and not (ones or absurd) and len(set(map(numbers_starred, inputs))) >= INPUTS_OF_A_BLOCK:
        yield _finding(inputs, f"all {set_to[inputs[0]]:.3g}, whatever their layers read")


def _only_value(scale: Tensor) -> float | None:
    first = scale.flat(0, 1)[0]
    is_uniform = scale.size == 1 or all((chunk == first).all() for chunk in scale.chunks())
    return float(first) if is_uniform else None


def _finding(names: list[str], what: str) -> Finding:
    message = f"{len(names):,} static scales are {what}, so they were not calibrated"
    return SCALE_UNCALIBRATED.at(min(names), message, related=sorted(names))
