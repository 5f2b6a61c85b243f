"""Seeded damage to real quantized graphs: each must end in a report, never in an exception, a hang or a crash."""

import random

import pytest
from onnx import AttributeProto, helper

from tests.support import graphs, models
from tests.support.specimens import BRANCHES, FUNCTION, LOOP, SCHEMES, attention, detector
from validator.formats.onnx.graph.node_shapes import INFERS_SHAPE
from validator.formats.onnx.schemes import OPERATORS

STEPS = ["integrity", "fuzzy", "metadata", "invariants"]
NUMBERS = [0, 1, -1, 2, 3, -7, 16, 2**20, 2**31, 2**63 - 1, -(2**63)]
ATTRIBUTES = [
    "axis",
    "block_size",
    "group",
    "strides",
    "pads",
    "perm",
    "K",
    "N",
    "bits",
    "to",
    "transB",
    "output_dtype",
]
OPS = [
    *OPERATORS,
    *(("", op) for op in (*sorted(INFERS_SHAPE), "Softmax", "Sigmoid", "Relu", "Clip", "If", "Constant")),
]
BASES = {
    **SCHEMES,
    "attention": lambda: models.static(attention(-10000)),
    "detector": lambda: models.static(detector(640), quant_format="QOperator", activation_type="QUInt8"),
    "branches": lambda: graphs.parse(BRANCHES % ("t = Relu(x)", "{ p = Abs(t) }", "")),
    "loop": lambda: graphs.parse(LOOP % "float"),
    "function": lambda: graphs.parse(FUNCTION % ("float", "Add"), domains=["local"]),
}


def damage_node(rng, node, names):
    kind = rng.randrange(8)
    wires = rng.choice([node.input, node.input, node.output])
    if kind < 3 and wires:
        wires[rng.randrange(len(wires))] = rng.choice([rng.choice(names), rng.choice(names), "", "nothing"])
    elif kind == 3:
        del wires[rng.randrange(len(wires) + 1) :]
    elif kind == 4:
        node.domain, node.op_type = rng.choice(OPS)
    elif kind == 5 and node.attribute:
        attribute = rng.choice(node.attribute)
        if attribute.type == AttributeProto.INT:
            attribute.i = rng.choice(NUMBERS)
        elif attribute.type == AttributeProto.INTS:
            attribute.ints[:] = rng.choices(NUMBERS, k=rng.randrange(5))
        else:
            attribute.Clear()
    else:
        value = rng.choice([rng.choice(NUMBERS), rng.choices(NUMBERS, k=2), "text", float("nan")])
        node.attribute.append(helper.make_attribute(rng.choice(ATTRIBUTES), value))


def damage_tensor(rng, tensor):
    kind = rng.randrange(5)
    if kind == 0:
        tensor.data_type = rng.choice([*range(30), -1, 99])
    elif kind == 1:
        tensor.dims[:] = rng.choice([tensor.dims[::-1], [1, *tensor.dims], [0], [], rng.choices(NUMBERS, k=2)])
    elif kind == 2:
        tensor.CopyFrom(helper.make_tensor(tensor.name, rng.choice([1, 3, 6, 7, 10]), rng.choice([[0], [0, 4]]), []))
    elif kind == 3 and tensor.raw_data:
        tensor.raw_data = rng.choice([rng.randbytes, bytes, lambda size: b"\xff" * size])(len(tensor.raw_data))
    else:
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value="absent.data")


def mutated(base, seed):
    rng, model = random.Random(seed), type(base).FromString(base.SerializeToString())
    graph = model.graph
    nodes = [*graph.node, *(node for function in model.functions for node in function.node)]
    nodes += [inner for node in graph.node for attribute in node.attribute for inner in attribute.g.node]
    names = sorted({name for node in nodes for name in (*node.input, *node.output)})
    for _ in range(rng.choice([1, 1, 2, 4, 12])):
        kind = rng.random()
        if kind < 0.6:
            damage_node(rng, rng.choice(nodes), names)
        elif kind < 0.92 and graph.initializer:
            damage_tensor(rng, rng.choice(graph.initializer))
        elif kind < 0.96:
            rng.choice(model.opset_import).version = rng.choice([*NUMBERS, 9, 12, 19])
        else:
            rng.choice([*graph.input, *graph.output]).type.tensor_type.shape.dim.add(dim_value=rng.choice(NUMBERS))
    return model


@pytest.mark.parametrize("name", BASES)
def test_damage_gives_findings_and_never_an_exception(tmp_path, name):
    base = BASES[name]()
    source = models.cnn() if base.graph.input[0].name == "image" else base
    reports = [models.check(tmp_path, mutated(base, seed), source, only=STEPS) for seed in range(30)]
    reports += [models.check(tmp_path, base, mutated(source, seed), only=STEPS) for seed in range(6)]
    assert all([step.step for step in report.steps] == STEPS for report in reports)
    assert sum(report.steps[0].ok is False or report.steps[3].ok is False for report in reports) >= 20
    assert graphs.run(base) is not None
