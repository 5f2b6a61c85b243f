"""Which tensors and nodes of an ONNX source a quant config keeps out of quantization."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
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
    """Apply a config's rules to a source, once for all the steps and variants that ask."""
    return source.derived(_by_config)(config)


def _by_config(source: OnnxModel) -> Callable[[QuantConfig], Exclusions]:
    return cache(partial(_apply_rules, source))


def _apply_rules(source: OnnxModel, config: QuantConfig) -> Exclusions:
    initializers = list(filter(_counts_as_initializer, source.constants))
    named, unused_globs = _match_tensors(initializers, config.exclude)
    nodes, unused_patterns = _match_nodes(source.nodes, config.nodes_to_exclude)
    constants = source.derived(Constants)
    other_types = []
    if config.op_types_to_quantize:
        to_quantize = (node for node in source.nodes if node.op in config.op_types_to_quantize)
        fed = {value for node in to_quantize for value in _initializers_of(node, constants)}
        other_types = [value for value in initializers if value not in fed]
    read = {node: _initializers_of(node, constants) for node in nodes}
    return Exclusions(named, read, other_types, unused_globs + unused_patterns)


def _counts_as_initializer(value: Value) -> bool:
    """Exporters put shapes and scalars into Constant nodes, which optimizers fold away. Weights can be there too."""
    assert value.tensor is not None
    return value.producer is None or (value.tensor.dtype.is_float and value.tensor.size > 1)


def _initializers_of(node: Node, constants: Constants) -> list[Value]:
    stored = (constant.stored for constant in map(constants.get, node.inputs) if constant)
    return list(filter(_counts_as_initializer, stored))


def _match_tensors(initializers: list[Value], globs: tuple[str, ...]) -> tuple[list[Value], list[str]]:
    """Return the initializers that some glob matches, and the globs that match none."""
    if not globs:
        return [], []
    matches_any = tensor_matcher(globs)
    named = [value for value in initializers if matches_any(value.name)]
    names = [value.name for value in named]
    return named, [glob for glob in globs if not any(map(tensor_matcher([glob]), names))]


def _match_nodes(nodes: Iterable[Node], patterns: Collection[str]) -> tuple[list[Node], list[str]]:
    """Return the nodes that some pattern matches, and the patterns that match none. A node's name matches only it."""
    if not patterns:
        return [], []
    by_name: dict[str, list[Node]] = {}
    for node in nodes:
        by_name.setdefault(node.name, []).append(node)
    matched = []
    unused = []
    for pattern in patterns:
        names = [pattern]
        if pattern not in by_name:
            names = list(filter(node_matcher(pattern), filter(None, by_name)))
        matched += [node for name in names for node in by_name[name]]
        if not names:
            unused.append(pattern)
    return matched, unused
