"""The rotary tables and frequencies inside an export, against those that config.json gives."""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import prod

import numpy as np

from validator.architectures.config import ModelConfig
from validator.bridges.rope import Rotation, rotations
from validator.bridges.samples import squeezed
from validator.formats.onnx.file.model import Node, Value
from validator.formats.onnx.graph import traits, walk
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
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


def check_rotary(layers: Layers, config: ModelConfig) -> Iterator[Finding]:
    expected = rotations(config)
    if not expected:
        return
    # A vision tower has frequencies of its own.
    severity = Severity.WARNING if "vision_config" in config.values else Severity.ERROR
    for constant, difference in _differences(layers, expected):
        message = f"{difference}, going by config.json's {_settings(config)}"
        yield ROTARY_TABLE_WRONG.at(constant.stored.name, message, severity=severity)


def _differences(layers: Layers, expected: list[Rotation]) -> Iterator[tuple[Constant, str]]:
    try:
        for table, function in _tables(layers):
            differences = [_table_difference(table, function, rotation) for rotation in expected]
            if all(differences):
                yield table, str(differences[0])
        for vector in _frequency_vectors(layers, len(expected[0].frequencies)):
            differences = [_frequency_difference(vector, rotation) for rotation in expected]
            if all(differences):
                yield vector, str(differences[0])
    except DECODE_ERRORS:
        return  # `integrity` reports what cannot be read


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
    frequencies = np.tile(rotation.frequencies, table.shape[1] // pairs)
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
                if prod(constant.shape) == pairs > 1 and constant.is_weight and not constant.is_quantized:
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
