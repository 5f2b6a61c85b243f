"""The rotary tables and frequencies inside an export, against those that config.json gives."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from validator.architectures.config import ModelConfig, Setting
from validator.bridges.onnx.attention import attentions, rotary_nodes
from validator.bridges.rope import Rotation, Use, rotations
from validator.bridges.samples import squeezed
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits, walk
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.graph.inference import Inference
from validator.formats.onnx.match.layers import Layers
from validator.report import Finding, Severity
from validator.rules.conversion import ROTARY_TABLE_WRONG
from validator.tensors.dtypes import BFLOAT16
from validator.tensors.lazy import boxes

# Relative. Builders work in float32, where base^x has the rounding of x times ln(base), at most 20, and a few more.
ANGLE_ERROR = 32 * 2.0**-24
# The inputs that hold the cosines and the sines, by domain and operator.
_TABLE_INPUTS: dict[tuple[str, str], dict[int, np.ufunc]] = {
    ("com.microsoft", "GroupQueryAttention"): {7: np.cos, 8: np.sin},
    ("com.microsoft", "RotaryEmbedding"): {2: np.cos, 3: np.sin},
    ("", "RotaryEmbedding"): {1: np.cos, 2: np.sin},
}
# genai's names, which also cover the tables that an If chooses between.
_TABLE_NAME = re.compile(r"(cos|sin)_cache")
_BEFORE_COSINE = traits.KEEP_VALUES | traits.CONCATS | traits.REPEATS | traits.MATRIX_PRODUCTS | {"Mul"}


class _Table(NamedTuple):
    """A table of cosines or sines, or a vector of frequencies."""

    constant: Constant
    differences: dict[Use, str | None]
    """From each rotation of the model."""
    reach: float
    """How many positions it serves."""

    @property
    def name(self) -> str:
        return self.constant.stored.name

    def failure(self, duties: Iterable[frozenset[Use]]) -> str | None:
        """Say how it differs, if it fits no rotation, or for some reader none of those that the reader may take."""
        for allowed in (frozenset(Use), *duties):
            differences = [difference for use, difference in self.differences.items() if use in allowed]
            if differences and all(differences):
                return differences[0]
        return None


def check_rotary(layers: Layers, config: ModelConfig) -> Iterator[Finding]:
    expected = rotations(config)
    if not expected:
        return
    # A vision tower has frequencies of its own.
    severity = Severity.WARNING if "vision_config" in config.values else Severity.ERROR
    try:
        tables = list(_held(layers, expected))
    except DECODE_ERRORS:
        return  # `integrity` reports what cannot be read
    for name, difference in _differences(tables, layers, config):
        message = f"{difference}, going by config.json's {_settings(config)}"
        yield ROTARY_TABLE_WRONG.at(name, message, severity=severity)


def _held(layers: Layers, expected: list[Rotation]) -> Iterator[_Table]:
    for table, function in _tables(layers):
        yield _Table(
            table, {rotation.use: _table_difference(table, function, rotation) for rotation in expected}, table.shape[0]
        )
    for vector in _frequency_vectors(layers, len(expected[0].frequencies)):
        yield _Table(vector, {rotation.use: _frequency_difference(vector, rotation) for rotation in expected}, math.inf)


def _differences(tables: list[_Table], layers: Layers, config: ModelConfig) -> Iterator[tuple[str, str]]:
    by_table: dict[Value, list[frozenset[Use]]] = {}
    for stored, uses in (*_duties_by_layer(layers, config), *_duties_by_length(layers)):
        by_table.setdefault(stored, []).append(uses)
    wrong = {table.name: said for table in tables if (said := table.failure(by_table.get(table.constant.stored, ())))}
    yield from wrong.items()
    if tables and Use.LONG in tables[0].differences and not wrong:
        yield from _longrope_differences(tables, layers, config)


def _duties_by_layer(layers: Layers, config: ModelConfig) -> Iterator[tuple[Value, frozenset[Use]]]:
    """Gemma 3 turns by other frequencies in the layers that have a window."""
    local = frozenset({Use.LOCAL})
    for attention, expected in attentions(layers, config):
        for node in rotary_nodes(attention, layers) if expected.window is not None else ():
            for index in _TABLE_INPUTS.get((node.domain, node.op), ()):
                if table := layers.constants.get(node.input(index)):
                    yield table.stored, local if expected.window else frozenset(Use) - local


def _switches(layers: Layers) -> Iterator[tuple[Node, list[int]]]:
    """Find each If that takes other tables once a length is greater than a number, as genai's builder writes it."""
    for node in layers.nodes:
        condition = node.input(0) if node.op == "If" else None
        test = condition.producer if condition else None
        gives_tables = any(value and _TABLE_NAME.search(value.name) for value in node.outputs)
        if gives_tables and test and test.op == "Greater" and (limit := layers.constants.integers(test.input(1))):
            yield node, limit


def _duties_by_length(layers: Layers) -> Iterator[tuple[Value, frozenset[Use]]]:
    for switch, _ in _switches(layers):
        for branch in switch.subgraphs:
            use = Use.LONG if branch.name == "then_branch" else Use.SHORT
            yield from (
                (table.stored, frozenset({use})) for table in map(layers.constants.get, branch.outputs) if table
            )


def _longrope_differences(tables: list[_Table], layers: Layers, config: ModelConfig) -> Iterator[tuple[str, str]]:
    """LongRoPE changes its frequencies past the length of its first training. Tracing keeps those of one text."""
    trained = config.rope["original_max_position_embeddings"]
    reach = min(
        max(table.reach for table in tables), config.count(Setting.CONTEXT_LENGTH) or math.inf, _longest_input(layers)
    )
    held = {use for table in tables for use, difference in table.differences.items() if not difference}
    if Use.LONG not in held and reach > trained:
        yield tables[0].name, f"the model holds only short_factor, so it is wrong past {trained:,} tokens"
    if Use.SHORT not in held:
        yield tables[0].name, f"the model holds only long_factor, so it is wrong up to {trained:,} tokens"
    for switch, limit in _switches(layers):
        if limit != [trained]:
            yield switch.label, f"it changes to long_factor past {limit[0]:,} tokens, where {trained:,} is expected"


def _longest_input(layers: Layers) -> float:
    """Bound the tokens that an export takes, if it fixes every axis of its inputs."""
    types = layers.model.derived(Inference)
    shapes = [types.type_of(value).shape or (None,) for value in layers.model.graph.inputs if value.tensor is None]
    sizes = [size if isinstance(size, int) else math.inf for shape in shapes for size in shape[1:] or shape]
    return max(sizes, default=math.inf)


def _settings(config: ModelConfig) -> str:
    base = f"rope_theta of {config.rope.get('rope_theta')!s:.20}"
    kind = config.rope["rope_type"]
    return base if kind == "default" else f"{base} and {kind} rope_scaling"


def _tables(layers: Layers) -> Iterator[tuple[Constant, np.ufunc]]:
    functions: dict[Value, np.ufunc] = {
        value: np.cos if named[1] == "cos" else np.sin
        for value in layers.model.constants
        if (named := _TABLE_NAME.search(value.name))
    }
    for node in layers.nodes:
        for index, function in _TABLE_INPUTS.get((node.domain, node.op), {}).items():
            if value := node.input(index):
                functions[value] = function
    for value, function in functions.items():
        constant = layers.constants.get(value)
        if constant and constant.is_weight and not constant.is_quantized and len(squeezed(constant.shape)) == 2:
            yield constant.reshaped(squeezed(constant.shape)), function


def _table_difference(table: Constant, function: np.ufunc, rotation: Rotation) -> str | None:
    """Compare a table of [positions, pairs], or of [positions, pairs twice over] as transformers keeps it."""
    pairs = len(rotation.frequencies)
    if table.shape[1] not in (pairs, 2 * pairs):
        return f"it has {table.shape[1]} columns for {pairs} rotated pairs"
    frequencies = np.tile(rotation.frequencies, 2)
    values = table.open().values()
    for box in boxes(table.shape):
        angles = np.outer(np.arange(*box[0]), frequencies[slice(*box[1])])
        expected = rotation.gain * function(angles)
        found = values.full(box)
        allowed = rotation.gain * (ANGLE_ERROR * (1 + angles) + 2 * table.tensor.dtype.roundoff)
        wrong = np.argwhere(~(np.abs(found - expected) <= allowed))
        if len(wrong):
            row, column = wrong[0]
            place = f"position {box[0][0] + row}, pair {box[1][0] + column}"
            return f"at {place} it holds {found[row, column]:.6g}, where {expected[row, column]:.6g} is expected"
    return None


def _frequency_vectors(layers: Layers, pairs: int) -> Iterator[Constant]:
    """Find the inverse frequencies of a graph that computes its cosines as it runs."""
    found = {}
    for node in layers.nodes:
        if node.op == "Cos":
            for constant in _constants_before(node, layers):
                if math.prod(constant.shape) == pairs > 1 and constant.is_weight and not constant.is_quantized:
                    found[constant.stored] = constant
    yield from found.values()


def _constants_before(cosine: Node, layers: Layers) -> Iterator[Constant]:
    for node in walk.upstream(cosine.input(0), _BEFORE_COSINE):
        yield from filter(None, map(layers.constants.get, node.inputs))


def _frequency_difference(vector: Constant, rotation: Rotation) -> str | None:
    """A model that was cast to half precision before its export has had this buffer rounded too."""
    found = vector.array().reshape(-1)
    expected = rotation.frequencies
    allowed = expected * (ANGLE_ERROR + BFLOAT16.roundoff) + vector.tensor.dtype.underflow
    wrong = np.flatnonzero(~(np.abs(found - expected) <= allowed))
    if not len(wrong):
        return None
    first = wrong[0]
    return f"inverse frequency {first} is {found[first]:.6g}, where {expected[first]:.6g} is expected"
