"""The source with the quantized model's roundings put in, each behind a switch, so that one session tries any mix."""

from __future__ import annotations

from collections.abc import Collection, MutableSequence, Sequence

import numpy as np

from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.file.native import pb
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.graph.ranges import Range
from validator.formats.onnx.graph.walk import sorted_nodes
from validator.formats.onnx.runtime.advice.roundings import ActivationRounding, Rounding, WeightRounding
from validator.formats.onnx.runtime.bench import Bench, Run
from validator.formats.onnx.runtime.staging import Draft
from validator.formats.onnx.runtime.writer import Writer, sort_nodes
from validator.formats.onnx.schemes.site import MICROSOFT
from validator.runners.arrays import Arrays
from validator.runners.metrics import Differences
from validator.tensors import dtypes

Switch = frozenset[Node]
"""The roundings with these owners are on or off together."""

_SWITCHES = "quantvet:switches"


class Simulation:
    """Holds the runtime's session while it is in use. Raises RunFailure."""

    def __init__(self, bench: Bench, roundings: Sequence[Rounding], samples: Sequence[Arrays], expected: Run) -> None:
        source = bench.interface
        positions = {node: position for position, node in enumerate(source.derived(sorted_nodes))}
        owners = {rounding.owners for rounding in roundings}
        self.switches: list[Switch] = sorted(owners, key=lambda nodes: sorted(map(positions.__getitem__, nodes)))
        """In the order of the graph."""
        self._bench = bench
        self._samples = samples
        self._expected = expected
        draft = bench.draft(source)
        _Builder(draft, self.switches).add(roundings)
        bench.runtime.load(draft.write())

    def measure(self, on: Collection[Switch]) -> Differences:
        """Return the outputs' distance from the source's with only these roundings on."""
        runtime = self._bench.runtime
        runtime.restart_clock()
        settings = np.array([switch in on for switch in self.switches])
        outputs = []
        for sample in self._samples:
            feed = Arrays.write(runtime.new_path(), {**dict(sample.items()), _SWITCHES: settings})
            outputs.append(runtime.run(feed))
            feed.path.unlink()
        differences = self._bench.differences(self._expected, outputs)
        for output in outputs:
            output.path.unlink()
        return differences


class _Builder:
    def __init__(self, draft: Draft, switches: Sequence[Switch]) -> None:
        self._draft = draft
        draft.add_input(_SWITCHES, dtypes.BOOL)
        if MICROSOFT not in draft.model.opsets:
            draft.proto.opset_import.add(domain=MICROSOFT, version=1)
        main = Writer(draft, draft.proto.graph)
        self._conditions = {
            switch: main.op("Gather", _SWITCHES, main.constant(np.array(index), dtypes.INT64))
            for index, switch in enumerate(switches)
        }

    def add(self, roundings: Sequence[Rounding]) -> None:
        """Activations come first, since they rename the inputs and outputs of the nodes that weights then wrap."""
        for rounding in roundings:
            if isinstance(rounding, ActivationRounding):
                self._add_activation(rounding)
        for rounding in roundings:
            if isinstance(rounding, WeightRounding):
                self._add_weights(rounding)
        for graph in self._draft.graphs.values():
            sort_nodes(graph)

    def _add_activation(self, rounding: ActivationRounding) -> None:
        value = rounding.value
        if rounding.readers is None and value.producer is not None:
            before = self._draft.new_name()
            after = value.name
            _rename(self._draft.node_proto(value.producer).output, after, before)
        else:
            before = value.name
            after = self._draft.new_name()
            for reader in value.consumers if rounding.readers is None else rounding.readers:
                _rename(self._draft.node_proto(reader).input, before, after)
        switch = self._draft.graphs[value.graph].node.add()
        on, off = self._make_if(switch, rounding.owners, [after])
        on.graph.output.add(name=self._rounded(on, before, value, rounding.range))
        off.graph.output.add(name=off.op("Identity", before))

    def _rounded(self, writer: Writer, name: str, value: Value, fixed: Range | None) -> str:
        dtype = self._draft.model.derived(Inference).type_of(value).dtype or dtypes.FLOAT
        floats = writer.cast(name)
        if fixed is None:
            results = [self._draft.new_name() for _ in ("codes", "scale", "zero point")]
            writer.graph.node.add(op_type="DynamicQuantizeLinear", input=[floats], output=results)
            return writer.cast(writer.op("DequantizeLinear", *results), dtype)
        # onnxruntime's own pair takes 16 bits at any opset.
        scale = writer.constant(fixed.scale.reshape(()))
        zero_point = writer.constant(fixed.zero_point.reshape(()), fixed.grid.dtype)
        codes = writer.op("QuantizeLinear", floats, scale, zero_point, domain=MICROSOFT)
        return writer.cast(writer.op("DequantizeLinear", codes, scale, zero_point, domain=MICROSOFT), dtype)

    def _add_weights(self, rounding: WeightRounding) -> None:
        """Put the reader itself into both branches, so that no weight is copied as the model runs."""
        proto = self._draft.node_proto(rounding.reader)
        original = pb.NodeProto()
        original.CopyFrom(proto)
        proto.Clear()
        on, off = self._make_if(proto, rounding.owners, list(filter(None, original.output)))
        self._copy_into(off, original)
        copy = self._copy_into(on, original)
        for stored, values in rounding.weights.items():
            assert stored.tensor is not None
            _rename(copy.input, stored.name, on.constant(values, stored.tensor.dtype))
        sort_nodes(on.graph)

    def _copy_into(self, branch: _Branch, node: pb.NodeProto) -> pb.NodeProto:
        copy = branch.graph.node.add()
        copy.CopyFrom(node)
        for name in filter(None, node.output):
            inner_name = self._draft.new_name()
            _rename(copy.output, name, inner_name)
            branch.graph.output.add(name=inner_name)
        return copy

    def _make_if(self, node: pb.NodeProto, switch: Switch, outputs: Sequence[str]) -> tuple[_Branch, _Branch]:
        """Make an empty node an If on a switch, and return writers for its branches: on, and off."""
        node.op_type = "If"
        node.input.append(self._conditions[switch])
        node.output.extend(outputs)
        return self._branch(node, "then_branch"), self._branch(node, "else_branch")

    def _branch(self, node: pb.NodeProto, name: str) -> _Branch:
        graph = node.attribute.add(name=name, type=pb.AttributeProto.GRAPH).g
        graph.name = self._draft.new_name()
        return _Branch(self._draft, graph)


class _Branch(Writer):
    graph: pb.GraphProto


def _rename(names: MutableSequence[str], old: str, new: str) -> None:
    for index, name in enumerate(names):
        if name == old:
            names[index] = new
