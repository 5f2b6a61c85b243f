"""GPTQ (Frantar et al., 2022) for the MatMulNBits nodes of a file that plain rounding made.

onnxruntime 1.28's own GPTQ compensates nothing: it reads the error's weights from the empty triangle of the Cholesky
factor, so its codes are those of plain rounding.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from trained_quantizers import BLOCK, Samples, four_bits

LARGEST_CODE = 15
DAMPING = 0.01  # of the Hessian's mean diagonal, as in the paper


def gptq(source: Path, target: Path, samples: Samples, *, act_order: bool = False) -> None:
    """Quantize to 4 bits. Each block keeps the grid that rounding chose ("static groups"), so no g_idx is needed."""
    four_bits(source, target, samples)
    model = onnx.load(target)
    hessians = _hessians(model, samples)
    for node, stored, weight, scales, zeros in _layers(source, model):
        codes = compensate(weight, hessians[node.input[0]], scales, zeros, act_order).T
        stored.raw_data = (codes[:, ::2] | codes[:, 1::2] << 4).tobytes()
    onnx.save(model, target)


def compensate(
    weight: np.ndarray, hessian: np.ndarray, scales: np.ndarray, zeros: np.ndarray, act_order: bool
) -> np.ndarray:
    """Round the rows of a [K, N] weight in turn, each after it has absorbed the errors of those before it."""
    size = len(weight)
    order = np.argsort(-np.diag(hessian), kind="stable") if act_order else np.arange(size)
    damped = hessian[np.ix_(order, order)] + DAMPING * np.diag(hessian).mean() * np.eye(size)
    lower = np.linalg.cholesky(np.linalg.inv(damped))
    shares = (lower / np.diag(lower)).astype(np.float32)
    codes, errors = np.empty(weight.shape, np.uint8), np.empty(weight.shape, np.float32)
    for start in range(0, size, BLOCK):
        pending = weight[order[start : start + BLOCK]] - shares[start : start + BLOCK, :start] @ errors[:start]
        for turn, values in enumerate(pending, start):
            row = order[turn]
            wanted = values - shares[turn, start:turn] @ errors[start:turn]
            codes[row] = _nearest(wanted, scales[row], zeros[row])
            errors[turn] = wanted - (codes[row] - zeros[row]) * scales[row]
    return codes


def moved_codes(source: Path, quantized: Path) -> float:
    """The share of 4-bit codes that are not the nearest to their source weight on the file's own grid."""
    moved = total = 0
    for _, stored, weight, scales, zeros in _layers(source, onnx.load(quantized)):
        moved += np.count_nonzero(_nearest(weight, scales, zeros) != _unpack(stored, weight.shape[1]))
        total += weight.size
    return moved / total


def _nearest(values: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values / np.where(scales == 0, 1, scales)) + zeros, 0, LARGEST_CODE)


def _unpack(tensor: onnx.TensorProto, columns: int) -> np.ndarray:
    packed = numpy_helper.to_array(tensor)
    return np.stack([packed & 15, packed >> 4], -1).reshape(columns, -1).T.astype(np.float32)


def _layers(
    source: Path, model: onnx.ModelProto
) -> Iterator[tuple[onnx.NodeProto, onnx.TensorProto, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each MatMulNBits node, its packed tensor, and its source weight, scales and zero points as [K, N]."""
    tensors = {tensor.name: tensor for tensor in (*onnx.load(source).graph.initializer, *model.graph.initializer)}
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            stored, scales, zeros = (tensors[name] for name in node.input[1:4])
            weight = numpy_helper.to_array(tensors[stored.name.rpartition("_Q4")[0]])
            rows, columns = weight.shape
            grid = (numpy_helper.to_array(scales).reshape(columns, -1).T, _unpack(zeros, columns))
            yield node, stored, weight, *(part.repeat(BLOCK, 0)[:rows] for part in grid)


def _hessians(model: onnx.ModelProto, samples: Samples) -> dict[str, np.ndarray]:
    """X^T X for each layer's input, taken after earlier layers are quantized, though by plain rounding."""
    names = sorted({node.input[0] for node in model.graph.node if node.op_type == "MatMulNBits"})
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = onnxruntime.InferenceSession(probe.SerializeToString())
    hessians = {}
    for name, batches in zip(names, zip(*(session.run(names, sample) for sample in samples), strict=True), strict=True):
        inputs = np.concatenate([batch.reshape(-1, batch.shape[-1]) for batch in batches])
        hessians[name] = (inputs.T @ inputs).astype(np.float64)
    return hessians
