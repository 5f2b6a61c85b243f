"""The IR version and the opset that each element type and each opset came with (onnx's docs/Versioning.md)."""

from __future__ import annotations

from typing import NamedTuple

from validator.formats.onnx.file.model import OnnxModel
from validator.tensors import dtypes
from validator.tensors.dtypes import DType


class Since(NamedTuple):
    ir_version: int
    opset: int
    """From which quantized operators take the type; for bfloat16, from which Conv does."""


_FLOAT8 = (dtypes.FLOAT8E4M3FN, dtypes.FLOAT8E4M3FNUZ, dtypes.FLOAT8E5M2, dtypes.FLOAT8E5M2FNUZ)
TYPE_SINCE = {
    dtypes.BFLOAT16: Since(4, 22),
    **dict.fromkeys((dtypes.INT16, dtypes.UINT16), Since(1, 21)),
    **dict.fromkeys(_FLOAT8, Since(9, 19)),
    **dict.fromkeys((dtypes.INT4, dtypes.UINT4), Since(10, 21)),
    dtypes.FLOAT4E2M1: Since(11, 23),
    dtypes.FLOAT8E8M0: Since(12, 24),
    **dict.fromkeys((dtypes.INT2, dtypes.UINT2), Since(13, 25)),
    **dict.fromkeys((dtypes.FLOAT6E2M3, dtypes.FLOAT6E3M2), Since(14, 28)),
}
INITIALIZERS_APART_SINCE = 4
"""The IR version from which an initializer need not be listed as an input."""
PER_AXIS_SINCE = 13
"""The opset from which QuantizeLinear and DequantizeLinear take a scale for each channel."""
_IR_FROM_OPSET = {1: 3, 9: 4, 10: 5, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}


def ir_version_of(opset: int) -> int:
    """Return the IR version that came with an opset."""
    return max((version for first, version in _IR_FROM_OPSET.items() if first <= opset), default=3)


def stored_types(model: OnnxModel) -> dict[DType, str]:
    """Return each type that a tensor is stored in, with the name of the first. Use through `model.derived`."""
    first = {tensor.dtype.code: tensor for tensor in reversed(model.tensors)}
    return {tensor.dtype: tensor.name for _, tensor in sorted(first.items())}
