"""The models of `quantvet self-test`: one dense layer, in float and with its weight in int8."""

from __future__ import annotations

import json
from enum import StrEnum
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from validator.tensors.lazy import Array

WIDTH = 32


class Fault(StrEnum):
    TRUNCATED = "truncated"
    NOT_QUANTIZED = "not quantized"
    SIDE_FILE_CHANGED = "side file changed"
    OUTPUT_RENAMED = "output renamed"
    BIAS_CHANGED = "excluded bias changed"
    SCALE_NAN = "scale is NaN"
    WEIGHT_TRANSPOSED = "weight transposed"
    BIAS_SUBTRACTED = "bias subtracted"
    ASYMMETRIC = "zero point is not 0"


def write_source(folder: Path) -> Path:
    return write_quantized(folder, Fault.NOT_QUANTIZED)


def write_quantized(folder: Path, fault: Fault | None = None) -> Path:
    """Write model.onnx and config.json into a new folder, and return the model's path."""
    data = _serialized(fault)
    config = {"hidden_size": WIDTH}
    if fault is Fault.TRUNCATED:
        data = data[: len(data) // 2]
    if fault is Fault.SIDE_FILE_CHANGED:
        config["hidden_size"] *= 2
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.onnx").write_bytes(data)
    return folder / "model.onnx"


def _serialized(fault: Fault | None) -> bytes:
    random = np.random.default_rng(0)
    weight = random.normal(0, 0.2, (WIDTH, WIDTH)).astype(np.float32)
    bias = random.normal(0, 4, WIDTH).astype(np.float32)
    if fault is Fault.BIAS_CHANGED:
        bias += 1

    nodes = _dense_layer(fault)
    tensors = {"dense.weight": weight}
    if fault is not Fault.NOT_QUANTIZED:
        tensors = _quantized(weight, fault)
        nodes.insert(0, helper.make_node("DequantizeLinear", list(tensors), ["dense.weight"], "DequantizeLinear_0"))
    tensors["dense.bias"] = bias

    graph = helper.make_graph(
        nodes,
        "dense",
        inputs=[helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", WIDTH])],
        outputs=[helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["batch", WIDTH])],
        initializer=[numpy_helper.from_array(values, name) for name, values in tensors.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def _dense_layer(fault: Fault | None) -> list[NodeProto]:
    product = helper.make_node("MatMul", ["x", "dense.weight"], ["product"], "MatMul_0")
    biased = helper.make_node("Add", ["product", "dense.bias"], ["y"], "Add_0")
    if fault is Fault.BIAS_SUBTRACTED:
        biased.op_type = "Sub"
    if fault is Fault.OUTPUT_RENAMED:
        biased.output[0] = "z"
    return [product, biased]


def _quantized(weight: Array, fault: Fault | None) -> dict[str, Array]:
    """Give the three inputs of DequantizeLinear."""
    if fault is Fault.WEIGHT_TRANSPOSED:
        weight = weight.T
    zero_point = 1 if fault is Fault.ASYMMETRIC else 0
    scale = np.abs(weight).max() / np.float32(127 - zero_point)
    codes = np.rint(weight / scale) + zero_point
    if fault is Fault.SCALE_NAN:
        scale = np.nan
    return {
        "dense.weight_quantized": codes.astype(np.int8),
        "dense.weight_scale": np.array(scale, np.float32),
        "dense.weight_zero_point": np.array(zero_point, np.int8),
    }
