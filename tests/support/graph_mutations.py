"""Changes one attribute, operator, constant or edge of an ONNX graph at a time. benchmarks/ uses it too."""

import re
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

# Outputs count as changed if the error is this share of their size: ten times what reordering float32 sums leaves.
CHANGED = 1e-4
_SMALL = 4096
# One Gelu for the other is left out: that is a documented approximation, and no fault.
_ALIKE = [
    group.split()
    for group in (
        "Add Sub Mul Div Max Min",
        "Relu Sigmoid Tanh Erf Abs Neg Softplus Sqrt Exp Log Identity",
        "Softmax LogSoftmax",
        "ReduceMean ReduceMax ReduceMin",
        "GlobalAveragePool GlobalMaxPool",
        "MaxPool AveragePool",
        "Less Greater LessOrEqual GreaterOrEqual Equal",
        "And Or Xor",
    )
]
_CHOICES = {
    "mode": ["nearest", "linear", "cubic", "constant", "reflect", "edge"],
    "coordinate_transformation_mode": ["half_pixel", "align_corners", "asymmetric"],
}
_UNSTATED = {"Attention": {"unidirectional": 0}, "AveragePool": {"count_include_pad": 0}, "Gemm": {"alpha": 1.0}}


class Mutant(NamedTuple):
    model: onnx.ModelProto
    kind: str
    node: str
    change: str

    def is_named_in(self, text):
        return re.search(rf"(?<![\w/.]){re.escape(self.node)}(_quant|_Q4)?(?![\w/])", text) is not None


def mutants(model, seed):
    """Yield mutants without end, the four kinds in turn. Not all of them run, or change the outputs."""
    rng = np.random.default_rng(seed)
    shapes = _shapes(model)
    places = [index for index, node in enumerate(model.graph.node) if node.op_type != "Constant" and node.name]
    while True:
        for kind, mutate in _KINDS.items():
            copy = onnx.ModelProto()
            copy.CopyFrom(model)
            for index in rng.permutation(places):
                node = copy.graph.node[index]
                if change := mutate(copy.graph, node, rng, shapes):
                    yield Mutant(copy, kind, node.name, f"{node.op_type}: {change}")
                    break


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _attribute(graph, node, rng, shapes):
    stated = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    values = {**_UNSTATED.get(node.op_type, {}), **stated}
    names = [name for name, value in values.items() if isinstance(value, int | float | list) or name in _CHOICES]
    # The `invariants` step checks those of quantized operators.
    if not names or node.op_type in ("Cast", "MatMulNBits"):
        return None
    name = _pick(rng, names)
    new = _other_setting(name, values[name], rng)
    if name in stated:
        del node.attribute[list(stated).index(name)]
    node.attribute.append(helper.make_attribute(name, new))
    return f"{name} {values[name]} to {new}"


def _other_setting(name, value, rng):
    if name in _CHOICES:
        return _pick(rng, _CHOICES[name])
    if name == "epsilon":
        return _pick(rng, [1e-2, 1e-1])
    if isinstance(value, float):
        return value * _pick(rng, [0.5, 0.9, 2.0])
    if isinstance(value, int):
        return _pick(rng, [value - 1, value + 1, value // 2, value * 2])
    if name == "perm":
        return rng.permutation(value).tolist()
    changed = list(value)
    index = rng.integers(len(value))
    changed[index] += _pick(rng, [-1, 1])
    if name == "pads":  # the opposite side keeps the shape
        changed[index - len(value) // 2] -= changed[index] - value[index]
    return changed


def _operator(graph, node, rng, shapes):
    old = node.op_type
    others = [op for group in _ALIKE if old in group for op in group if op != old]
    if not others:
        return None
    node.op_type = _pick(rng, others)
    return f"was {old}"


def _constant(graph, node, rng, shapes):
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {other.output[0]: other.attribute[0].t for other in graph.node if other.op_type == "Constant"}
    slots = [
        slot
        for slot, name in enumerate(node.input)
        if name in stored and 0 < np.prod(stored[name].dims) <= _SMALL and stored[name].data_type in (1, 7)
    ]
    if not slots or node.op_type == "MatMulNBits":
        return None
    slot = _pick(rng, slots)
    old = numpy_helper.to_array(stored[node.input[slot]])
    new = old.copy()
    if old.dtype.kind == "f":
        with np.errstate(over="ignore"):
            new *= _pick(rng, [0.5, 0.9, 2.0, -1.0])
    else:
        new.flat[rng.integers(old.size)] += _pick(rng, [-1, 1])
    graph.initializer.append(numpy_helper.from_array(new, "mutated"))
    node.input[slot] = "mutated"
    return f"input {slot}, {old.ravel()[:4]} to {new.ravel()[:4]}"


def _edge(graph, node, rng, shapes):
    """Exchange two inputs, or read an earlier value of the same type."""
    if len(node.input) == 2 and rng.random() < 0.2:
        node.input.reverse()
        return "inputs exchanged"
    earlier = [value.name for value in graph.input]
    for other in graph.node:
        if other.name == node.name:
            break
        if other.op_type != "Constant":
            earlier += other.output
    slot = rng.integers(len(node.input))
    old = node.input[slot]
    options = [name for name in earlier if name and name != old and shapes.get(name) == shapes.get(old, "unknown")]
    if old not in earlier or not options:
        return None
    node.input[slot] = _pick(rng, options[-8:])
    return f"reads {node.input[slot]} for {old}"


_KINDS = {"attribute": _attribute, "operator": _operator, "constant": _constant, "edge": _edge}


def _shapes(model):
    """The element type and rank of each value. Where onnx cannot infer them, values count as alike."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {name: "not inferred" for node in graph.node for name in node.output}
    for info in (*graph.input, *graph.value_info, *graph.output):
        tensor = info.type.tensor_type
        shapes[info.name] = (tensor.elem_type, [dim.dim_value for dim in tensor.shape.dim])
    return shapes


def outputs(model, feeds):
    """Run a model or a path as it is written. None if onnxruntime refuses it."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        return onnxruntime.InferenceSession(model, options).run(None, feeds)
    except Exception:  # its errors have no common base
        return None


def have_changed(found, expected):
    return found is not None and any(
        ours.shape != theirs.shape or not np.linalg.norm(ours - theirs) <= CHANGED * np.linalg.norm(theirs)
        for ours, theirs in zip(found, expected, strict=True)
    )
