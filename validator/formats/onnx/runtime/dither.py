"""Estimates what the rounding of a model's weights costs, where no twin can be made to measure it.

Rounding leaves an error of variance step² / 12 in each weight. Moving one code in twelve by a single step adds noise
of the same variance, and so changes the outputs about as much as the rounding did. The lowest bit of a code is flipped
for that, which never overflows and holds for packed codes too.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.schemes import operator_of, sites
from validator.formats.onnx.schemes.site import Family, Site
from validator.tensors import dtypes
from validator.tensors.tensor import Tensor

ONE_IN = 12
_PACKED_BITS = 4


def quantized_weights(model: OnnxModel) -> dict[Tensor, int] | None:
    """Return each tensor of weight codes with the bits of a code; None if some weight is rounded as the model runs."""
    constants = model.derived(Constants)
    weights = {}
    for node_sites in model.derived(sites).values():
        for site in node_sites:
            stored = constants.get(site.data)
            if stored is None or stored.size == 1:
                continue
            if stored.tensor.dtype.is_wide_float:
                return None
            if stored.tensor.dtype.bits <= 8:  # the rounding of wider codes is negligible
                weights[stored.tensor] = _code_bits(site, stored.tensor)
    return weights


def dither(draft: Draft, weights: dict[Tensor, int]) -> None:
    rng = np.random.default_rng(0)
    for tensor, bits in weights.items():
        draft.overwrite(tensor, _flipped(tensor, bits, rng))


def _code_bits(site: Site, tensor: Tensor) -> int:
    operator = operator_of(site.node)
    is_packed = operator is not None and operator.family is Family.WEIGHT_ONLY and tensor.dtype is dtypes.UINT8
    if is_packed:
        return max(1, site.node.integer("bits", _PACKED_BITS))
    return tensor.dtype.bits


def _flipped(tensor: Tensor, bits: int, rng: np.random.Generator) -> Iterator[bytes]:
    for chunk in tensor.byte_chunks():
        flipped = np.array(chunk, np.uint8)
        for shift in range(0, 8, bits):
            chosen = rng.integers(ONE_IN, size=flipped.shape, dtype=np.uint8) == 0
            flipped ^= chosen.view(np.uint8) << shift
        yield flipped.tobytes()
