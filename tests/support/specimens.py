"""ONNX models that several test modules use: each shows one structure or one quantization scheme."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support import models

# In onnx's text syntax, with gaps to fill.
BRANCHES = """g (float[2] x, bool c) => (float[2] y) { %s
    y = If(c) <then_branch = a () => (float[2] p) %s, else_branch = b () => (float[2] q) { q = Neg(x) }> %s }"""


FUNCTION = """g (float[2] x) => (float[2] y) <%s[2] w = {1, 2}> { y = local.F(x, w) }
    <domain: "local", opset_import: ["": 21, "local": 1]> F (a, b) => (c) { c = %s(a, b) }"""


LOOP = """g (float[2] x) => (float[2] y) <int64 n = {2}, bool go = {1}> {
    y = Loop(n, go, x) <body = b (int64 i, bool c, %s[2] v) => (bool d, float[2] u) {
        d = Identity(c) u = Cast<to = 1>(v) }> }"""


SCHEMES = {
    "qdq": lambda: models.static(models.cnn()),
    "channels": lambda: models.static(models.cnn(), per_channel=True),
    "qoperator": lambda: models.static(
        models.cnn(), quant_format="QOperator", per_channel=True, activation_type="QUInt8"
    ),
    "dynamic": lambda: models.dynamic(models.mlp(), per_channel=True),
    "embedding": lambda: models.dynamic(models.transformer()),
    "nbits": lambda: models.nbits(models.mlp()),
    "symmetric": lambda: models.nbits(models.mlp(), is_symmetric=True),
    "blocked": lambda: models.nbits(models.mlp(), quant_format="QDQ"),
    "bnb4": lambda: models.bnb4(models.mlp()),
    "half": lambda: models.float16(models.nbits(models.mlp())),
}


FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantizers"


def fixture(name):
    return onnx.load(FIXTURES / f"{name}.onnx")


def anonymous(model):
    """No node has a name, and every tensor but the inputs and outputs has a number."""
    names = {info.name: info.name for info in (*model.graph.input, *model.graph.output)} | {"": ""}
    for node in reversed(model.graph.node):
        node.name = ""
        for field in (node.input, node.output):
            field[:] = [names.setdefault(name, str(len(names))) for name in field]
    for item in (*model.graph.initializer, *model.graph.value_info):
        item.name = names.setdefault(item.name, str(len(names)))
    return model


def lstm():
    b = models.Builder()
    inputs = ["x", b.random("W", (2, 64, 8), 0.3), b.random("R", (2, 64, 16), 0.3), b.random("B", (2, 128), 0.1)]
    b.node("LSTM", inputs, "rnn", hidden_size=16, direction="bidirectional")
    return b.model({"x": (TensorProto.FLOAT, [4, 1, 8])}, "y", [4, 2, 1, 16])


def branching():
    def branch(name):
        b = models.Builder(len(name))
        b.node("MatMul", ["/stem/Add_out", b.random(f"{name}.weight", (64, 64), 0.1)], name)
        output = helper.make_tensor_value_info(f"/{name}/MatMul_out", TensorProto.FLOAT, [2, 64])
        return helper.make_graph(b.nodes, name, [], [output], b.initializers)

    b = models.Builder()
    b.linear("x", "stem", 64, 64)
    b.node("If", ["flag"], "choice", then_branch=branch("cached"), else_branch=branch("fresh"))
    return b.model({"x": (TensorProto.FLOAT, [2, 64]), "flag": (TensorProto.BOOL, [])}, "y", [2, 64])


def attention(mask):
    b = models.Builder()
    keys = b.node("Transpose", [b.linear("x", "key", 16, 16)], "key", perm=[1, 0])
    scores = b.node("MatMul", [b.linear("x", "query", 16, 16), keys], "scores")
    scores = b.node("Mul", [scores, b.constant("factor", np.float32(0.25))], "scores")
    scores = b.node("Add", [scores, b.constant("mask", np.triu(np.full((8, 8), mask, np.float32), 1))], "mask")
    b.node("MatMul", [b.node("Softmax", [scores], "scores", axis=-1), "x"], "mix")
    return b.model({"x": (TensorProto.FLOAT, [8, 16])}, "y", [8, 16])


def detector(pixels):
    b = models.Builder()
    boxes = b.node(
        "Mul", [b.node("Sigmoid", [b.linear("x", "box", 16, 4)], "box"), b.constant("size", np.float32(pixels))], "box"
    )
    scores = b.node("Sigmoid", [b.linear("x", "score", 16, 6)], "score")
    b.node(
        "Concat", [boxes, b.node("Reshape", [scores, b.constant("shape", np.int64([4, 6]))], "score")], "head", axis=1
    )
    return b.model({"x": (TensorProto.FLOAT, [4, 16])}, "detections", [4, 10])
