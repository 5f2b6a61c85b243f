"""Small models of fixed shape in many schemes, to ask a profile and its real provider the same question."""

from functools import partial
from itertools import product

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support import models

U8, U16 = {"activation_type": "QUInt8"}, {"activation_type": "QUInt16"}


def fixed(model, length=1):
    """The model with every dynamic axis of its inputs and outputs set to one length."""
    for info in (*model.graph.input, *model.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_value = dim.dim_value or length
    return model


def matmuls(opset=21, width=128, rows=(1, 4)):
    b = models.Builder()
    x = b.node("MatMul", ["x", b.random("fc1.weight", (width, width), 0.1)], "fc1")
    b.node("MatMul", [x, b.random("fc2.weight", (width, width), 0.1)], "fc2")
    return b.model({"x": (TensorProto.FLOAT, [*rows, width])}, "y", [*rows, width], opset)


def convs(opset=21):
    b = models.Builder()
    b.conv(b.conv("x", "conv1", 8, 16), "conv2", 16, 16)
    return b.model({"x": (TensorProto.FLOAT, [1, 8, 8, 8])}, "y", [1, 16, 8, 8], opset)


def embedding():
    b = models.Builder()
    b.node("Gather", [b.random("embed.weight", (48, 128)), "ids"], "embed")
    return b.model({"ids": (TensorProto.INT32, [1, 4])}, "y", [1, 4, 128], 21)


def blocked(model, block, axis=0, weight="fc1.weight"):
    """Give a weight, in a QDQ model, the same scale and zero point in blocks."""
    node = next(node for node in model.graph.node if node.input[0].startswith(weight))
    shape = list(models.initializer(model, node.input[0]).dims)
    shape[axis] = -(-shape[axis] // block)
    for name in node.input[1:]:
        old = models.values(model, name)
        models.replace(model, name, np.full(shape, old.item(), old.dtype))
    del node.attribute[:]
    node.attribute.extend([helper.make_attribute("axis", axis), helper.make_attribute("block_size", block)])
    return model


def weights_only(dtype, block=0, source=matmuls, name="fc1.weight"):
    """One weight behind a DequantizeLinear, and float activations."""
    model = source()
    shape = models.values(model, name).shape
    scale_shape = (shape[0] // block, *shape[1:]) if block else ()
    model.graph.initializer.remove(models.initializer(model, name))
    model.graph.initializer.append(helper.make_tensor("codes", dtype, shape, np.arange(np.prod(shape)) % 2))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(scale_shape, 0.1, np.float32), "scale"))
    attributes = {"axis": 0, "block_size": block} if block else {}
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["codes", "scale"], [name], "dq", **attributes))
    return model


def nbits(bits, block_size=32, source=matmuls, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    config = DefaultWeightOnlyQuantConfig(block_size=block_size, bits=bits, **options)
    quantizer = MatMulNBitsQuantizer(source(), algo_config=config)
    quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


def with_group_index(model):
    node = next(node for node in model.graph.node if node.op_type == "MatMulNBits")
    node.input.extend([""] * (4 - len(node.input)) + ["g_idx"])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(128, dtype=np.int32) // 32, "g_idx"))
    return model


def between_qdq(model, dtype=np.uint16):
    """Put a Q/DQ pair on the input and after each node."""
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.05), "step"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(dtype(np.iinfo(dtype).max // 2), "zero"))

    def pair(floats, rounded):
        quantize = helper.make_node("QuantizeLinear", [floats, "step", "zero"], [f"{floats}_q"])
        return [quantize, helper.make_node("DequantizeLinear", [f"{floats}_q", "step", "zero"], [rounded])]

    nodes = pair("x", "x_rounded")
    model.graph.node[0].input[0] = "x_rounded"
    for node in onnx.load_from_string(model.SerializeToString()).graph.node:
        output = node.output[0]
        node.output[0] = f"{output}_float"
        nodes += [node, *pair(node.output[0], output)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def branching(op):
    """x through an If or a Loop."""
    b = models.Builder()

    def value(name, dtype=TensorProto.FLOAT, shape=(1, 8)):
        return helper.make_tensor_value_info(name, dtype, shape)

    if op == "If":
        bodies = {
            f"{name}_branch": helper.make_graph([helper.make_node(inner, ["x"], [name])], name, [], [value(name)])
            for name, inner in (("then", "Neg"), ("else", "Abs"))
        }
        b.node("If", ["flag"], "branch", **bodies)
    else:
        steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Neg", ["a"], ["b"])]
        inputs = [value("i", TensorProto.INT64, ()), value("go", TensorProto.BOOL, ()), value("a")]
        body = helper.make_graph(steps, "body", inputs, [value("on", TensorProto.BOOL, ()), value("b")])
        b.node("Loop", [b.constant("count", np.int64(3)), "flag", "x"], "branch", body=body)
    return b.model({"x": (TensorProto.FLOAT, [1, 8]), "flag": (TensorProto.BOOL, [])}, "y", [1, 8], 21)


def gather_at(index):
    b = models.Builder()
    b.node("Gather", ["x", b.constant("index", np.array([index]))], "pick", axis=1)
    return b.model({"x": (TensorProto.FLOAT, [1, 8])}, "y", [1, 1], 21)


def recurrent():
    b = models.Builder()
    b.node("LSTM", ["x", b.random("w", (1, 64, 16)), b.random("r", (1, 64, 16))], "lstm", hidden_size=16)
    return b.model({"x": (TensorProto.FLOAT, [4, 1, 16])}, "y", [4, 1, 1, 16], 17)


def static(source=matmuls, **options):
    return models.static(source(), **options)


QOPERATOR = {"quant_format": "QOperator", **U8}
GATHER = {"source": embedding, "op_types_to_quantize": ("Gather",)}
CASES = {
    "float32": matmuls,
    "float16": lambda: models.float16(matmuls()),
    "dynamic axis": lambda: models.static(models.mlp(), **U8),
    "qdq s8s8": static,
    "qdq u8s8": lambda: static(**U8),
    "qdq u8u8": lambda: static(weight_type="QUInt8", **U8),
    "qdq u8s8 per channel": lambda: static(per_channel=True, **U8),
    "qdq s16s8": lambda: static(activation_type="QInt16"),
    "qdq u16u8": lambda: static(weight_type="QUInt8", **U16),
    "qdq u16s16": lambda: static(weight_type="QInt16", **U16),
    "qdq u16s4 per channel": lambda: static(weight_type="QInt4", per_channel=True, **U16),
    "qdq u8s4": lambda: static(weight_type="QInt4", **U8),
    "qdq s4s4": lambda: static(weight_type="QInt4", activation_type="QInt4"),
    "qdq float8": lambda: static(
        weight_type="QFLOAT8E4M3FN", activation_type="QFLOAT8E4M3FN", calibrate_method="Distribution"
    ),
    "qdq conv s8s8": lambda: static(convs),
    "qdq conv u8s8 per channel": lambda: static(convs, per_channel=True, **U8),
    "qdq conv u16s4 per channel": lambda: static(convs, weight_type="QInt4", per_channel=True, **U16),
    "qdq conv float bias": lambda: static(convs, extra_options={"QuantizeBias": False}, **U8),
    "qdq cnn": lambda: models.static(fixed(models.cnn()), **U8),
    "qdq transformer": lambda: models.static(fixed(models.transformer(), 4), **U16),
    "blocks u8s8": lambda: blocked(static(**U8), 32),
    "blocks u16s8": lambda: blocked(static(**U16), 32),
    "blocks s16s8": lambda: blocked(static(activation_type="QInt16"), 32),
    "blocks u16s8 of 2": lambda: blocked(static(**U16), 2),
    "blocks u16s4": lambda: blocked(static(weight_type="QInt4", **U16), 32),
    "blocks u16s4 of 4": lambda: blocked(static(weight_type="QInt4", **U16), 4),
    "weights int8": lambda: weights_only(TensorProto.INT8),
    "weights uint8": lambda: weights_only(TensorProto.UINT8),
    "weights int4": lambda: weights_only(TensorProto.INT4),
    "weights int16": lambda: weights_only(TensorProto.INT16),
    "weights float8": lambda: weights_only(TensorProto.FLOAT8E4M3FN),
    "weights int8 blocks": lambda: weights_only(TensorProto.INT8, 32),
    "weights int4 blocks": lambda: weights_only(TensorProto.INT4, 32),
    "weights conv int8": lambda: weights_only(TensorProto.INT8, source=convs, name="conv1.weight"),
    "weights conv int4": lambda: weights_only(TensorProto.INT4, source=convs, name="conv1.weight"),
    "weights conv int16": lambda: weights_only(TensorProto.INT16, source=convs, name="conv1.weight"),
    "qoperator": lambda: static(**QOPERATOR),
    "qoperator per channel": lambda: static(per_channel=True, **QOPERATOR),
    "qoperator conv": lambda: static(convs, **QOPERATOR),
    "qoperator conv per channel": lambda: static(convs, per_channel=True, **QOPERATOR),
    "qoperator add": lambda: models.static(fixed(models.mlp()), **QOPERATOR),
    "qoperator cnn": lambda: models.static(fixed(models.cnn()), **QOPERATOR),
    "dynamic": lambda: models.dynamic(matmuls()),
    "dynamic per channel": lambda: models.dynamic(matmuls(), per_channel=True),
    "dynamic conv": lambda: models.dynamic(convs(), weight_type="QUInt8"),
    "dynamic lstm": lambda: models.dynamic(recurrent()),
    "dynamic transformer": lambda: models.dynamic(fixed(models.transformer(), 4)),
    "dynamic activations": lambda: models.dynamic(
        fixed(models.transformer(), 4), extra_options={"MatMulConstBOnly": False}
    ),
    "nbits 2": lambda: nbits(2, is_symmetric=True),
    "nbits 2 zero points": lambda: nbits(2),
    "nbits 4": lambda: nbits(4),
    "nbits 4 symmetric": lambda: nbits(4, is_symmetric=True),
    "nbits 8": lambda: nbits(8),
    "nbits 4 float16": lambda: models.float16(nbits(4, is_symmetric=True)),
    "nbits 4 g_idx": lambda: with_group_index(nbits(4)),
    "nbits 4 u16": lambda: between_qdq(nbits(4, is_symmetric=True)),
    "nbits 4 u8": lambda: between_qdq(nbits(4, is_symmetric=True), np.uint8),
    "nbits 4 rank 2": lambda: nbits(4, source=lambda: matmuls(rows=(4,))),
    "nbits 4 rank 4": lambda: nbits(4, source=lambda: matmuls(rows=(1, 2, 4))),
    "nbits 4 batch 2": lambda: nbits(4, source=lambda: matmuls(rows=(2, 4))),
    "nbits 4 of 16": lambda: nbits(4, 16),
    "nbits 4 of 128": lambda: nbits(4, 128),
    "nbits 4 padded": lambda: nbits(4, source=lambda: matmuls(width=80)),
    "nbits 4 width 32": lambda: nbits(4, source=lambda: matmuls(width=32)),
    "qoperator gemm": lambda: models.static(fixed(models.cnn()), op_types_to_quantize=["Gemm"], **QOPERATOR),
    "qoperator s8s8": lambda: static(quant_format="QOperator"),
    "qoperator conv u8u8 per channel": lambda: static(convs, weight_type="QUInt8", per_channel=True, **QOPERATOR),
    "dynamic conv int8": lambda: models.dynamic(convs(), weight_type="QInt8"),
    "blocks conv u16": lambda: blocked(static(convs, **U16), 4, 1, "conv1.weight"),
    "blocks u16s8 axis 1": lambda: blocked(static(**U16), 32, 1),
    "gather 4": lambda: nbits(4, **GATHER),
    "bnb4": lambda: models.bnb4(matmuls()),
    "bnb4 float16": lambda: models.float16(models.bnb4(matmuls())),
    "if": lambda: branching("If"),
    "loop": lambda: branching("Loop"),
    "negative index": lambda: gather_at(-1),
}


def one_node(op, x, *constants, gives, **attributes):
    """An operator on an input like `x` and on constants, of which None is left out."""
    names = ["" if array is None else f"c{index}" for index, array in enumerate(constants)]
    stored = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in zip(names, constants) if name]  # noqa: B905
    ends = [
        [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)]
        for name, dtype, shape in (("x", x.dtype, x.shape), ("y", gives, [None] * x.ndim))
    ]
    graph = helper.make_graph([helper.make_node(op, ["x", *names], ["y"], **attributes)], "g", *ends, stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def integer_layer(op, data, weight, zero_points):
    """`zero_points` are the weight's: `one`, or for each of four channels `equal` or `varying` ones."""
    x = np.ones((1, 2, 4, 4) if "Conv" in op else (4, 8), data)
    codes = np.ones((4, 2, 3, 3) if "Conv" in op else (8, 4), weight)
    zero = np.array({"one": 3, "equal": [3] * 4, "varying": [0, 1, 2, 3]}[zero_points], weight)
    step, own_zero = np.float32(0.1), np.array(3, data)
    if op.endswith("Integer"):
        return one_node(op, x, codes, own_zero, zero, gives="int32")
    return one_node(op, x, step, own_zero, codes, np.full(zero.shape, step), zero, step, own_zero, gives=data)


def packed_layer(bits, floats, extra, block=32):
    codes, scales = np.ones((8, 1024 // block, block * bits // 8), np.uint8), np.ones((8, 1024 // block), floats)
    more = {"plain": [], "float zero points": [scales], "g_idx": [None, np.arange(1024, dtype=np.int32) % 2]}[extra]
    sizes = {"K": 1024, "N": 8, "bits": bits, "block_size": block}
    x = np.ones((1, 1024), floats)
    return one_node("MatMulNBits", x, codes, scales, *more, gives=floats, domain="com.microsoft", **sizes)


BYTES = ("uint8", "int8")
KERNEL_CASES = {
    " ".join(map(str, (build.__name__, *case))): partial(build, *case)
    for build, cases in {
        integer_layer: product(
            ("QLinearConv", "ConvInteger", "QLinearMatMul", "MatMulInteger"), BYTES, BYTES, ("one", "equal", "varying")
        ),
        packed_layer: [
            *product((2, 4, 8), ("float32", "float16"), ("plain", "float zero points", "g_idx")),
            *((4, "float32", "plain", block) for block in (16, 256, 512)),
        ],
    }.items()
    for case in cases
}
"""Every combination of types and parameters that the kernels of integer layers tell apart."""
