"""Which tensors and nodes of an ONNX source a quant config keeps out of quantization."""

from __future__ import annotations

from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import Constants
from validator.settings import QuantConfig
from validator.system.patterns import node_matcher, tensor_matcher


class Exclusions(NamedTuple):
    named: list[Value]
    """Matched by `exclude`."""
    nodes: dict[Node, list[Value]]
    """Matched by `nodes_to_exclude`, each with the initializers that it reads."""
    other_types: list[Value]
    """The initializers that feed no operator of `op_types_to_quantize`."""
    unused_rules: list[str]

    @property
    def values(self) -> set[Value]:
        return {*self.named, *self.other_types, *(value for values in self.nodes.values() for value in values)}


def exclusions(source: OnnxModel, config: QuantConfig) -> Exclusions:
    constants = source.derived(Constants)
    # Exporters put shapes and scalars into Constant nodes, which optimizers fold away. Weights can be there too.
    stored = {
        value: None
        for value in source.constants
        if value.producer is None or (value.tensor and value.tensor.dtype.is_float and value.tensor.size > 1)
    }

    def reads(node: Node) -> list[Value]:
        found = (constants.get(value) for value in node.inputs)
        return [constant.stored for constant in found if constant and constant.stored in stored]

    fits = tensor_matcher(config.exclude)
    named = [value for value in stored if fits(value.name)] if config.exclude else []
    unused = [glob for glob in config.exclude if not any(map(tensor_matcher([glob]), (value.name for value in named)))]
    nodes: dict[Node, list[Value]] = {}
    by_name: dict[str, list[Node]] = {}
    for node in source.nodes if config.nodes_to_exclude else ():
        by_name.setdefault(node.name, []).append(node)
    for pattern in config.nodes_to_exclude:
        names = [pattern] if pattern in by_name else [*filter(node_matcher(pattern), filter(None, by_name))]
        nodes.update((node, reads(node)) for name in names for node in by_name[name])
        unused += [] if names else [pattern]
    other_types: list[Value] = []
    if config.op_types_to_quantize:
        fed = {value for node in source.nodes if node.op in config.op_types_to_quantize for value in reads(node)}
        other_types = [value for value in stored if value not in fed]
    return Exclusions(named, nodes, other_types, unused)
