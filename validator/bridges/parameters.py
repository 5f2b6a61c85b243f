"""Which tensors of a checkpoint a converted model must account for."""

from __future__ import annotations

from validator.architectures.roles import is_buffer
from validator.formats.safetensors.file.checkpoint import Checkpoint
from validator.tensors.tensor import Tensor


def parameters(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Give the float tensors that training set, without buffers."""
    return {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if tensor.dtype.is_float and tensor.size and not is_buffer(name)
    }


def obstacle_to_conversion(checkpoint: Checkpoint) -> str | None:
    """Say why no converted model can be compared with this checkpoint, if none can."""
    if checkpoint.gap:
        return f"the source checkpoint is incomplete: {checkpoint.gap}"
    for tensor in checkpoint.tensors.values():
        if tensor.problem:
            return f"the source's {tensor.name} cannot be read: {tensor.problem.message}"
    return None
