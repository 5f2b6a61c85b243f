"""Are codes, scales, zero points and g_idx what the config declares, and are their values usable?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from validator.formats.safetensors.checks import calibration, faults
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.formats.safetensors.layout import Layout, layout_of
from validator.formats.safetensors.schemes.base import Fault, Layer
from validator.formats.safetensors.weight import Weight
from validator.job import Job
from validator.report import Finding, StepName, StepResult
from validator.report.facts.invariants import InvariantsFacts, Unchecked
from validator.rules import invariants as rules
from validator.rules.safetensors import SCHEME_UNKNOWN
from validator.steps.contents import Matrix, constant_weights, spread
from validator.tensors.dtypes import BFLOAT16, FLOAT16
from validator.tensors.lazy import CHUNK
from validator.tensors.tensor import Tensor

MAX_LISTED_UNCHECKED = 50
CALIBRATION_HINT = "Look for NaN or overflow in the source and in the calibration data, then quantize again."
ZERO_POINT_HINT = (
    "GPTQ v1 stores each zero point less one, and v2 as it is: check `checkpoint_format`. "
    "Otherwise the weights are asymmetric, and the config must say so."
)
# The bits that are all set in NaN and infinity.
_EXPONENT_BITS = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80}


def run(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    model = job.quantized
    layout = layout_of(model)
    findings = [*faults.findings_for(layout, faults.PARAMETERS, faults.CONFIG_HINT), *_unsupported(layout)]
    for weight, layer in layout.layers:
        findings += _weight_scales(layer)
        findings += _symmetric_zero_points(weight, layer)
    for tensor in layout.activation_parameters:
        findings += _activation_scale(tensor)
    findings += calibration.uncalibrated(layout.static_scales)
    findings += _values(layout, has_source=job.source is not None and not job.source.gap)

    undecoded = [weight for weight in layout.weights.values() if weight.obstacle]
    unchecked = [Unchecked(subject=each.name, reason=str(each.obstacle)) for each in undecoded[:MAX_LISTED_UNCHECKED]]
    facts = InvariantsFacts(unchecked=tuple(unchecked), unchecked_count=len(undecoded), tensor_count=len(model.tensors))
    undone = layout.no_decoder or model.gap
    if undecoded and undone is None:
        undone = f"{len(undecoded):,} weights were not checked: {undecoded[0].obstacle}"
    return StepResult(StepName.INVARIANTS, tuple(findings), facts, undone, incomplete=undone is not None)


def _unsupported(layout: Layout) -> Iterator[Finding]:
    if layout.no_decoder:
        yield SCHEME_UNKNOWN.at("quant_method", layout.no_decoder)
        return
    modules = defaultdict(list)
    for error in layout.errors:
        if error.fault is Fault.UNSUPPORTED:
            modules[error.message].append(error.subject)
    for message, subjects in modules.items():
        yield SCHEME_UNKNOWN.at(subjects[0], f"{message} ({len(subjects):,} layers)", related=subjects)


def _count_not_finite(tensor: Tensor) -> int:
    if exponent := _EXPONENT_BITS.get(tensor.dtype):  # several times faster than widening the values
        return sum(int(np.count_nonzero(chunk.view("<u2") & exponent == exponent)) for chunk in tensor.byte_chunks())
    return sum(int(np.count_nonzero(~np.isfinite(chunk))) for chunk in tensor.chunks())


def _scales_not_finite(scale: Tensor) -> Iterator[Finding]:
    if bad := _count_not_finite(scale):
        message = f"{bad:,} of {scale.size:,} scales are NaN or infinite"
        yield rules.SCALE_NOT_FINITE.at(scale.name, message, CALIBRATION_HINT)


def _weight_scales(layer: Layer) -> Iterator[Finding]:
    """A negative scale only mirrors the codes, and a zero one suits a group of zeros. A divisor must not be zero."""
    for scale in layer.scales:
        yield from _scales_not_finite(scale)
        if scale.name.endswith("global_scale") and not scale.array().all():
            yield rules.SCALE_ZERO.at(scale.name, "it is zero, and every weight is divided by it", CALIBRATION_HINT)


def _symmetric_zero_points(weight: Weight, layer: Layer) -> Iterator[Finding]:
    if layer.symmetric_zeros is None:
        return
    dtype = layer.encoded.grid.dtype
    middle = 2 ** (dtype.bits - 1) if dtype.kind == "uint" else 0
    for zeros in layer.symmetric_zeros.chunks():
        others = zeros[zeros != middle]
        if others.size:
            message = f"the config declares symmetric weights, whose zero point is {middle}, but it has {others[0]:g}"
            yield rules.ZERO_POINT_INVALID.at(weight.name, message, ZERO_POINT_HINT)
            return


def _activation_scale(tensor: Tensor) -> Iterator[Finding]:
    if tensor.problem or not tensor.dtype.is_float or not tensor.name.endswith("scale"):
        return
    yield from _scales_not_finite(tensor)
    lowest = min((chunk.min() for chunk in tensor.chunks()), default=1)
    if lowest == 0:
        hint = "The layer saw no calibration data. Calibrate with more samples, and with all experts."
        yield rules.SCALE_ZERO.at(tensor.name, "it is zero, so the activations that it scales are lost", hint)
    elif lowest < 0:
        yield rules.SCALE_NEGATIVE.at(tensor.name, f"it is {lowest:g}", CALIBRATION_HINT)


def _values(layout: Layout, *, has_source: bool) -> Iterator[Finding]:
    """Look for NaN in float tensors and float8 codes, and for matrices that hold one value throughout.

    With a source, the weights step finds each value that is not the source's, so a sample will do here.
    """
    readable = [weight for weight in layout.weights.values() if weight.obstacle is None]
    small = [weight for weight in readable if not has_source or weight.tensor.size <= CHUNK]
    for weight in filter(_should_be_finite, spread(small, has_source=has_source)):
        if bad := _count_not_finite(weight.tensor):
            message = f"{bad:,} of {weight.tensor.size:,} values are NaN or infinite"
            yield rules.VALUE_NOT_FINITE.at(weight.tensor.name, message, CALIBRATION_HINT)
    quantized = [weight for weight in readable if weight.layer]
    yield from constant_weights(
        map(_matrix, spread(quantized or readable, has_source=has_source)), has_source=has_source
    )


def _should_be_finite(weight: Weight) -> bool:
    """A buffer may be a mask of infinities, and packed codes may be stored under a float type."""
    return weight.name.endswith((".weight", ".bias")) and weight.encoded.dtype.is_float and weight.tensor.dtype.is_float


def _matrix(weight: Weight) -> Matrix:
    """Offer the codes, which show a lost weight whatever its scales are; or the values, if the scales are lost."""
    if weight.layer and weight.layer.scales[0].flat(0, 1)[0] == 0:
        return Matrix(weight.name, weight.shape, weight.values.flat)
    if weight.layer and weight.tensor.dtype.bits == 32:  # whole words are read without unpacking or transposing
        return Matrix(weight.name, weight.shape, weight.tensor.flat, weight.tensor.size)
    return Matrix(weight.name, weight.shape, weight.encoded.codes.flat)
