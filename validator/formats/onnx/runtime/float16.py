"""What a runtime that really computes in float16 would do. onnxruntime's CPU provider widens most such nodes."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Graph, Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.runtime.bench import Bench
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.runtime.writer import Writer, sort_nodes
from validator.runners.arrays import Arrays
from validator.tensors import dtypes

# The least value that rounds to infinity: float16's largest, 65,504, and half a step.
OVERFLOW = 65_520.0


class Overflow(NamedTuple):
    value: Value
    node: Node
    peak: float
    """The value of the largest magnitude, which is infinite if the CPU provider rounded it too."""
    sample: int


def half_values(model: OnnxModel) -> dict[Graph, list[Value]]:
    """List the computed float16 values in order: those of the main graph, and of the branches of its If nodes."""
    inference = model.derived(Inference)
    constants = model.derived(Constants)
    branches = [graph for node in model.graph.nodes if node.op == "If" for graph in node.subgraphs]
    found: dict[Graph, list[Value]] = {graph: [] for graph in (model.graph, *branches)}
    for node in model.derived(sorted_nodes):
        if node.graph in found and not node.subgraphs:
            halves = (each for each in node.outputs if each and inference.type_of(each).dtype is dtypes.FLOAT16)
            found[node.graph] += [value for value in halves if not constants.get(value)]
    return found


def find_overflows(bench: Bench) -> list[Overflow]:
    """Run the model, and watch the extremes of every float16 value. Raises RunFailure."""
    watched = half_values(bench.quantized)
    if not any(watched.values()):
        return []
    graphs = list(watched)
    draft = bench.draft(bench.quantized)
    reports = [
        _extremes(Writer(draft, draft.graphs[graph]), index, watched[graph]) for index, graph in enumerate(graphs)
    ]
    handed_out: dict[Node, str] = {}
    for graph, report in zip(graphs[1:], reports[1:], strict=True):
        assert graph.owner is not None
        outputs: Any = draft.graphs[graph].output
        outputs.add(name=report).type.tensor_type.elem_type = dtypes.FLOAT.code
        if graph.owner not in handed_out:
            handed_out[graph.owner] = draft.new_name()
            draft.node_proto(graph.owner).output.append(handed_out[graph.owner])
    names = [reports[0], *handed_out.values()]
    bench.load_plain(draft.write(names))

    found: dict[Value, Overflow] = {}
    for index, sample in enumerate(bench.samples):
        result = bench.runtime.run(sample)
        for number, *extremes in (values.tolist() for name, values in result.items() if name in names):
            for value, low, high in zip(watched[graphs[int(number)]], extremes[::2], extremes[1::2], strict=True):
                if max(high, -low) >= OVERFLOW and value.producer:
                    found.setdefault(value, Overflow(value, value.producer, high if high >= OVERFLOW else low, index))
        result.path.unlink()
    return list(found.values())


def _extremes(writer: Writer, graph_number: int, values: list[Value]) -> str:
    """Make one vector of the graph's number, and the least and the greatest of each value."""
    zero = writer.constant(np.zeros(1))
    flat = writer.constant(np.array([-1]), dtypes.INT64)
    parts = [writer.constant(np.array([graph_number]))]
    for value in values:
        never_empty = writer.op("Concat", writer.op("Reshape", writer.cast(value.name), flat), zero, axis=0)
        parts += [writer.op("ReduceMin", never_empty), writer.op("ReduceMax", never_empty)]
    return writer.op("Concat", *parts, axis=0)


def run_overflowing(bench: Bench, values: Collection[Value], sample: Arrays) -> Arrays:
    """Run the model with these values made infinite where they overflow. Raises RunFailure."""
    draft = bench.draft(bench.quantized)
    for value in values:
        _overflow(draft, value)
    for graph in {value.graph for value in values}:
        sort_nodes(draft.graphs[graph])
    bench.load_plain(draft.write())
    return bench.runtime.run(sample)


def _overflow(draft: Draft, value: Value) -> None:
    assert value.producer is not None
    writer = Writer(draft, draft.graphs[value.graph])
    computed = draft.new_name()
    draft.node_proto(value.producer).output[value.producer.outputs.index(value)] = computed
    wide = writer.cast(computed)
    fits = writer.op("Less", writer.op("Abs", wide), writer.constant(OVERFLOW))
    factor = writer.op("Where", fits, writer.constant(1.0), writer.constant(math.inf))
    writer.cast(writer.op("Mul", wide, factor), dtypes.FLOAT16, output=value.name)
