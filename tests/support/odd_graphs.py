"""Operators with odd settings and sizes, which the `graph` step must evaluate or refuse. The fuzzer shares these."""

import itertools
import tracemalloc

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from tests.support.graph_pairs import graph, step
from tests.support.kernel_cases import ARRAYS, CASES

NUMBERS = (0, 1, -1, 2, 3, -2, 7, 64, 1000, -1000, 4096, 2**16, 10**6, 2**24, 2**31 - 1, -(2**31), 2**40, 2**63 - 1)
LENGTHS = (0, 1, 2, 3, 8, 64, 1000, 4096, 2**16, 10**6)
# The values that are kept, and some arrays of the largest size in float64.
MAX_BYTES = 2**30


def check_odd_graph(folder, data):
    """Let the bytes choose an operator and some changes to it, and compare the result with the operator as it was."""
    choices = itertools.chain(data, itertools.repeat(0))

    def pick(options):
        return options[next(choices) % len(options)]

    inputs, opset, body = CASES[(next(choices) * 256 + next(choices)) % len(CASES)]
    source = graph(body, inputs, opset=opset, **ARRAYS)
    model = graph(f"{body.replace('y =', 'z =').replace('y,', 'z,')} y = Neg(z)", inputs, opset=opset, **ARRAYS)
    for _ in range(pick((1, 2, 3, 5))):
        pick((_change_attribute, _change_constant, _change_input))(model, source, pick)
    tracemalloc.start()
    try:
        result = step(folder, model, source)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MAX_BYTES, (body, peak)
    return result


def _change_attribute(model, source, pick):
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    attribute = pick(attributes or [AttributeProto()])
    if attribute.ints:
        attribute.ints[pick(range(len(attribute.ints)))] = pick(NUMBERS)
    elif attribute.type == AttributeProto.INT:
        attribute.i = pick(NUMBERS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = pick((*NUMBERS, np.nan, np.inf, 1e-44))
    else:
        name = pick(("axis", "pads", "strides", "dilations", "kernel_shape", "size", "num_heads", "group"))
        pick(model.graph.node).attribute.append(helper.make_attribute(name, pick((pick(NUMBERS), [pick(NUMBERS)] * 2))))


def _change_constant(model, source, pick):
    if not model.graph.initializer:
        return
    tensor = pick(model.graph.initializer)
    values = numpy_helper.to_array(tensor).copy()
    if pick(range(4)) and values.size:
        values.flat[pick(range(values.size))] = np.array(pick(NUMBERS)).astype(values.dtype)
    else:
        shape = [pick((size, 0, 1, 64)) for size in values.shape[pick((0, 0, 1)) :]]
        values = np.resize(values, shape)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _change_input(model, source, pick):
    axis, length = pick(range(3)), pick(LENGTHS)
    for each in (model, source):
        each.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = length
