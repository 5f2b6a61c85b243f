"""Each decoder against onnxruntime or onnx's reference evaluator, on random codes."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.support import models
from validator.formats.onnx.match.layers import Layers
from validator.tensors import dtypes, lazy

MS = "com.microsoft"
RNG = np.random.default_rng(0)


def random(dtype, shape):
    low, high = dtype.range if dtype.is_integer else (-dtype.largest, dtype.largest)
    values = RNG.integers(low, high, shape, endpoint=True) if dtype.is_integer else RNG.uniform(low, high, shape)
    return np.asarray(values).astype(helper.tensor_dtype_to_np_dtype(dtype.code))


def scales(shape, signed=False):
    return np.asarray(RNG.uniform(-1 if signed else 0.1, 1, shape), np.float32)


def check(tmp_path, nodes, constants, x, reference=False):
    """`x` is chosen so that the output `y` is the decoded weight."""
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 25 if reference else 21), helper.make_opsetid(MS, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    runner = (
        ReferenceEvaluator(model) if reference else onnxruntime.InferenceSession(model.SerializeToString(), options)
    )
    [expected] = runner.run(None, {"x": x})
    layer = models.opened(models.save(model, tmp_path / "m.onnx")).derived(Layers).all[0]
    values = next(iter(layer.operands.values())).open().values()
    assert values.shape == expected.shape
    for box in lazy.boxes(values.shape, 100):
        np.testing.assert_allclose(values.full(box), expected[lazy.slices(box)], rtol=1e-5, atol=1e-5)


def through_matmul(*nodes):
    return [*nodes, helper.make_node("MatMul", ["x", "w"], ["y"])]


CODES = ["INT8", "UINT8", "INT16", "UINT16", "INT4", "UINT4", "INT2", "UINT2", "FLOAT4E2M1"]
CODES += ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]
LAYOUTS = [((), {}), ((9,), {"axis": -1}), ((37,), {"axis": 0}), ((3, 9), {"axis": 0, "block_size": 16})]


@pytest.mark.parametrize(("shape", "attributes"), LAYOUTS)
@pytest.mark.parametrize("name", CODES)
def test_dequantize_linear(tmp_path, name, shape, attributes):
    dtype = getattr(dtypes, name)
    constants = {"q": random(dtype, (37, 9)), "s": scales(shape, signed=True)}
    constants |= {"z": random(dtype, shape)} if dtype.is_integer else {}
    node = helper.make_node("DequantizeLinear", list(constants), ["w"], **attributes)
    check(tmp_path, through_matmul(node), constants, np.eye(37, dtype=np.float32), reference=True)


@pytest.mark.parametrize("name", ["INT8", "UINT8", "UINT4", "FLOAT8E4M3FN"])
def test_floats_that_the_graph_quantizes(tmp_path, name):
    dtype = getattr(dtypes, name)
    zero = random(dtype, (9,)) if dtype.is_integer else np.zeros(9, helper.tensor_dtype_to_np_dtype(dtype.code))
    constants = {"f": 60 * scales((37, 9), signed=True), "s": scales((9,)), "z": zero}
    nodes = [
        helper.make_node(op, [x, "s", "z"], [y])
        for op, x, y in (("QuantizeLinear", "f", "q"), ("DequantizeLinear", "q", "w"))
    ]
    check(tmp_path, through_matmul(*nodes), constants, np.eye(37, dtype=np.float32), reference=True)


def test_views_between_the_codes_and_their_reader(tmp_path):
    constants = {
        "q": random(dtypes.INT8, (12, 2, 16)),
        "s": scales((12,)),
        "shape": [-1, 32],
        "a": [2],
        "b": [11],
        "c": [1],
    }
    nodes = [
        helper.make_node("DequantizeLinear", ["q", "s"], ["d"], axis=0),
        helper.make_node("Reshape", ["d", "shape"], ["r"]),
        helper.make_node("Transpose", ["r"], ["t"]),
        helper.make_node("Slice", ["t", "a", "b", "c"], ["w"]),
    ]
    check(tmp_path, through_matmul(*nodes), constants, np.eye(32, dtype=np.float32))


@pytest.mark.parametrize("k", [96, 75, 20])
@pytest.mark.parametrize(
    ("bits", "zero"), [*((bits, zero) for bits in (2, 4, 8) for zero in (None, "packed")), (4, "float"), (4, "g_idx")]
)
def test_matmul_nbits(tmp_path, bits, zero, k):
    n, blocks = 10, -(-k // 32)
    constants = {"q": random(dtypes.UINT8, (n, blocks, 4 * bits)), "s": scales((n, blocks), signed=True)}
    if zero in ("packed", "float"):  # onnxruntime 1.32 ignores zero points beside a g_idx
        packed = random(dtypes.UINT8, (n, -(-blocks * bits // 8)))
        constants["z"] = 15 * scales((n, blocks)) if zero == "float" else packed
    if zero == "g_idx":
        k = 32 * blocks
        constants["g"] = RNG.permutation(k).astype(np.int32) // 32
    inputs = ["x", *(name if name in constants else "" for name in "qszg")]
    node = helper.make_node("MatMulNBits", inputs, ["y"], domain=MS, K=k, N=n, bits=bits, block_size=32)
    check(tmp_path, [node], constants, np.eye(k, dtype=np.float32))


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("k", "n"), [(64, 6), (27, 5)])
def test_matmul_bnb4(tmp_path, quant_type, k, n):
    constants = {"q": random(dtypes.UINT8, ((k * n + 1) // 2,)), "s": scales((-(-k * n // 16),))}
    node = helper.make_node(
        "MatMulBnb4", ["x", "q", "s"], ["y"], domain=MS, K=k, N=n, block_size=16, quant_type=quant_type
    )
    check(tmp_path, [node], constants, np.eye(k, dtype=np.float32))


@pytest.mark.parametrize("with_zero", [False, True])
@pytest.mark.parametrize(("name", "bits"), [("INT4", 4), ("UINT4", 4), ("UINT8", 4), ("UINT8", 8)])
def test_gather_block_quantized(tmp_path, name, bits, with_zero):
    dtype = getattr(dtypes, name)
    packing = dtype.bits // bits
    constants = {"q": random(dtype, (7, 64 // packing)), "s": scales((7, 4), signed=True)}
    constants |= {"z": random(dtype, (7, 4 // packing))} if with_zero else {}
    inputs = ["q", "x", *list(constants)[1:]]
    node = helper.make_node("GatherBlockQuantized", inputs, ["y"], domain=MS, block_size=16, bits=bits)
    check(tmp_path, [node], constants, np.arange(7))


@pytest.mark.parametrize("shape", [(), (9,)])
def test_integer_operators_that_give_floats(tmp_path, shape):
    constants = {"q": random(dtypes.UINT8, (12, 9)), "s": scales(shape), "z": random(dtypes.UINT8, shape)}
    eye = np.eye(12, dtype=np.float32)
    spelt_out = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["xq", "xs", "xz"]),
        helper.make_node("Mul", ["s", "xs"], ["both"]),
        helper.make_node("MatMulInteger", ["xq", "q", "xz", "z"], ["sums"]),
        helper.make_node("Cast", ["sums"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["both", "floats"], ["y"]),
    ]
    check(tmp_path, spelt_out, constants, eye)
    check(tmp_path, [helper.make_node("DynamicQuantizeMatMul", ["x", "q", "s", "z"], ["y"], domain=MS)], constants, eye)
    constants |= {"one": np.float32(1), "nil": np.uint8(0)}
    to_float = helper.make_node("MatMulIntegerToFloat", ["x", "q", "one", "s", "nil", "z"], ["y"], domain=MS)
    check(tmp_path, [to_float], constants, eye.astype(np.uint8))
    constants["q"] = constants["q"].T.copy()
    gemm = helper.make_node("QGemm", ["x", "one", "nil", "q", "s", "z"], ["y"], domain=MS, transB=1)
    check(tmp_path, [gemm], constants, eye.astype(np.uint8))
