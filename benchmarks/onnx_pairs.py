"""Write a large float ONNX model and a sound quantization of it, a band of each weight at a time.

A model is an embedding table, which stays as it is, and a chain of MatMul and Add. Its values are seeded noise.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from onnx import TensorProto, helper

from benchmarks.onnx_writer import Graph, writing

SOURCE, QUANTIZED = "source", "quantized"
TILE = 256
BLOCK = 32
WIDEST = 4096
NODES_PER_QDQ_LAYER = 5
# In steps. About three codes in ten are then not the nearest, and a few are more than a step off, as after GPTQ.
COMPENSATION = 0.4


@dataclass(frozen=True)
class Design:
    vocabulary: int
    hidden: int
    layers: int
    scheme: Literal["int8", "qdq", "nbits4", "compensated"] = "int8"
    """`qdq` is `int8` with quantized activations; `compensated` is `nbits4` with codes moved off the nearest."""
    external: bool = False
    dtype: str = "float32"
    outputs: int = 0
    """The width of the last layer, if it is not `hidden`."""


def sized(size_mb: float, scheme: str = "int8", external: bool = True, dtype: str = "float32") -> Design:
    """A source of this size: a quarter is the embedding, the rest square layers, the widest of which eight fit."""
    values = size_mb * 1e6 / np.dtype(dtype).itemsize
    hidden = WIDEST
    while hidden > 2 * BLOCK and 8 * hidden**2 > 0.75 * values:
        hidden //= 2
    layers = round(0.75 * values / hidden**2)
    return Design(round(values / hidden) - layers * hidden, hidden, layers, scheme, external, dtype)


def single(size_mb: float, scheme: str) -> Design:
    """A source that is one weight, shaped like a language model's output head."""
    hidden = 2 * WIDEST
    return Design(16, hidden, 1, scheme, external=True, outputs=round(size_mb * 1e6 / 4 / hidden))


def deep(nodes: int) -> Design:
    """Tiny layers, so many that the quantized graph has this number of nodes after its Gather."""
    return Design(64, 16, nodes // NODES_PER_QDQ_LAYER, "qdq")


@dataclass(frozen=True)
class Matrix:
    """Each tile has a seed of its own, so the same values can be had by rows or by columns."""

    seed: int
    shape: tuple[int, int]
    deviation: float
    dtype: str

    def row_bands(self) -> Iterator[np.ndarray]:
        tops, lefts = (range(0, size, TILE) for size in self.shape)
        return (np.hstack([_tile(self, top, left) for left in lefts]) for top in tops)

    def column_bands(self) -> Iterator[np.ndarray]:
        tops, lefts = (range(0, size, TILE) for size in self.shape)
        return (np.vstack([_tile(self, top, left) for top in tops]) for left in lefts)


@lru_cache(maxsize=(WIDEST // TILE) ** 2)  # a square layer is drawn only once
def _tile(matrix: Matrix, top: int, left: int) -> np.ndarray:
    shape = (min(TILE, matrix.shape[0] - top), min(TILE, matrix.shape[1] - left))
    values = np.random.default_rng([matrix.seed, top, left]).standard_normal(shape, np.float32)
    return (values * matrix.deviation).astype(matrix.dtype, copy=False)


def write_pair(folder: Path, design: Design) -> None:
    """Write source/model.onnx and quantized/model.onnx below `folder`."""
    with writing(folder / SOURCE, design.external) as source, writing(folder / QUANTIZED, design.external) as twin:
        table = Matrix(0, (design.vocabulary, design.hidden), 1.0, design.dtype)
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(design.dtype))
        last_width = design.outputs or design.hidden
        for graph in (source, twin):
            graph.signature.input.append(helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["tokens"]))
            graph.signature.output.append(helper.make_tensor_value_info("hidden_states", kind, ["tokens", last_width]))
            stored = graph.stream("model.embed_tokens.weight", table.dtype, table.shape, table.row_bands())
            x = graph.node("model.embed_tokens.Gather", "Gather", stored, "input_ids")
        biases = np.random.default_rng(0)
        for index in range(design.layers):
            layer, last = f"model.layers.{index}.mlp", index == design.layers - 1
            width = last_width if last else design.hidden
            weight = Matrix(index + 1, (design.hidden, width), design.hidden**-0.5, design.dtype)
            bias = biases.normal(0, 0.001, width).astype(design.dtype)
            stored = source.stream(f"{layer}.weight", weight.dtype, weight.shape, weight.row_bands())
            plain = source.node(f"{layer}.MatMul", "MatMul", x, stored)
            quantized = _quantized_product(twin, layer, x, weight, design.scheme)
            for graph, product in ((source, plain), (twin, quantized)):
                stored = graph.array(f"{layer}.bias", bias)
                x = graph.node(f"{layer}.Add", "Add", product, stored, output="hidden_states" if last else "")


def _quantized_product(graph: Graph, layer: str, x: str, weight: Matrix, scheme: str) -> str:
    if scheme in ("nbits4", "compensated"):
        return _four_bits(graph, layer, x, weight, moved=scheme == "compensated")
    if scheme == "qdq":
        scale = graph.array(f"{layer}.input_scale", np.array(0.04, weight.dtype))
        zero = graph.array(f"{layer}.input_zero_point", np.array(0, np.int8))
        for op_type in ("QuantizeLinear", "DequantizeLinear"):
            x = graph.node(f"{layer}.input_{op_type}", op_type, x, scale, zero)
    return graph.node(f"{layer}.MatMul", "MatMul", x, _eight_bits(graph, f"{layer}.weight", weight))


def _eight_bits(graph: Graph, name: str, weight: Matrix) -> str:
    """Symmetric, with a scale for each column."""
    peaks = np.concatenate([np.abs(band, dtype=np.float32).max(0) for band in weight.column_bands()])
    scale = (peaks / 127).astype(weight.dtype)
    codes = (np.rint(np.divide(band, scale, dtype=np.float32)).astype(np.int8) for band in weight.row_bands())
    inputs = (
        graph.stream(f"{name}_quantized", np.int8, weight.shape, codes),
        graph.array(f"{name}_scale", scale),
        graph.array(f"{name}_zero_point", np.zeros(scale.size, np.int8)),
    )
    return graph.node(f"{name}_DequantizeLinear", "DequantizeLinear", *inputs, axis=1)


def _four_bits(graph: Graph, layer: str, x: str, weight: Matrix, moved: bool) -> str:
    """Asymmetric MatMulNBits, which stores the weight transposed."""
    rows, columns = weight.shape
    blocks = rows // BLOCK
    scales, zeros = [], []
    rng = np.random.default_rng([weight.seed, 1, 1])

    def packed_bands() -> Iterator[np.ndarray]:
        for band in weight.column_bands():
            values = band.reshape(blocks, BLOCK, -1)
            low, high = values.min(1, keepdims=True, initial=0), values.max(1, keepdims=True, initial=0)
            scale = (high - low) / 15
            zero, steps = np.rint(-low / scale), np.divide(values, scale, dtype=np.float32)
            if moved:
                # The first input channel has no earlier errors to absorb, so GPTQ rounds it plainly.
                later = steps.reshape(rows, -1)[1:]
                later += COMPENSATION * rng.standard_normal(later.shape, np.float32)
            scales.append(scale[:, 0].T)
            zeros.append(_pack_columns(zero[:, 0]))
            yield _pack_columns((np.rint(steps) + zero).clip(0, 15).reshape(rows, -1))

    inputs = (
        graph.stream(f"{layer}.weight_Q4", np.uint8, (columns, blocks, BLOCK // 2), packed_bands()),
        graph.stream(f"{layer}.weight_scales", weight.dtype, (columns, blocks), scales),
        graph.stream(f"{layer}.weight_zero_points", np.uint8, (columns, blocks // 2), zeros),
    )
    attributes = {"domain": "com.microsoft", "K": rows, "N": columns, "bits": 4, "block_size": BLOCK}
    return graph.node(f"{layer}.MatMul_Q4", "MatMulNBits", x, *inputs, **attributes)


def _pack_columns(codes: np.ndarray) -> np.ndarray:
    """A row of bytes for each column of 4-bit codes, low nibble first."""
    codes = codes.astype(np.uint8)
    return (codes[0::2] + 16 * codes[1::2]).T
