"""Reads many small arrays as one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from validator.tensors.dtypes import as_float32
from validator.tensors.lazy import Array, InMemory, Lazy, Spread, whole
from validator.tensors.tensor import Tensor


def stack(arrays: Sequence[Lazy]) -> Array:
    """Give arrays of one shape as float32 along a new first axis. Other axes may have the length 1, and broadcast.

    Stored tensors are joined as bytes, so that they are widened in one call.
    """
    first = arrays[0]
    shape = (len(arrays), *first.shape)
    if isinstance(first, Spread):
        inners = [each.inner for each in arrays if isinstance(each, Spread) and each.block == first.block]
        if len(inners) == len(arrays):
            return Spread(InMemory(stack(inners)), shape, (1, *first.block)).read(whole(shape))
    if isinstance(first, Tensor) and first.dtype.bits >= 8 and not first.dtype.is_block:
        tensors = [each for each in arrays if isinstance(each, Tensor) and each.dtype is first.dtype]
        if len(tensors) == len(arrays):
            size = first.nbytes
            parts = [each.payload if isinstance(each.payload, bytes) else each.octets(0, size).data for each in tensors]
            return as_float32(Tensor("", first.dtype, shape, b"".join(parts)).array())
    return np.array([each.array() for each in arrays], np.float32)
