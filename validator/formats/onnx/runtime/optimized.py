"""The quantized model as onnxruntime runs it by default: with its graph optimized, on this CPU's integer kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.file.native import pb
from validator.formats.onnx.file.reader import read_onnx
from validator.formats.onnx.runtime.bench import Bench, Run
from validator.formats.onnx.runtime.process import Runtime
from validator.formats.onnx.runtime.staging import Staged
from validator.formats.onnx.schemes import operator_of
from validator.formats.onnx.schemes.site import Family
from validator.runners.arrays import Arrays
from validator.runners.failures import Cause, RunFailure
from validator.system.errors import ReadError
from validator.system.files import DataFile
from validator.tensors import dtypes

# The optimizer adds these for the kernels' sake. They fuse nothing.
_ADAPTERS = ("Transpose", "Reshape", "Cast", "ReorderInput", "ReorderOutput", "QuantizeLinear", "DequantizeLinear")
_PROBE_SIDE = 16


class Optimized(NamedTuple):
    outputs: Run
    graph: OnnxModel | None
    """None if onnxruntime could not save it."""
    fusions: dict[str, int]
    """How many more nodes of each kind it has."""


@contextmanager
def run_optimized(bench: Bench, model: Staged) -> Iterator[Optimized]:
    """Run the quantized model with all graph optimizations, or raise RunFailure. The graph is open in the block."""
    saved = bench.runtime.new_path().with_suffix(".onnx")
    outputs = _run_saving(bench, model, saved)
    with ExitStack() as stack:
        graph = _read(saved, stack)
        yield Optimized(outputs, graph, _fusions(bench.quantized, graph or bench.quantized))


def kind_of(node: Node) -> str:
    """Name a node's operator. onnxruntime's blocked-layout kernels reuse the standard names, so they get a prefix."""
    if node.domain.endswith("nchwc") and node.op not in _ADAPTERS:
        return f"Nchwc{node.op}"
    return node.op


def _fusions(plain: OnnxModel, optimized: OnnxModel) -> dict[str, int]:
    added = Counter(map(kind_of, optimized.nodes)) - Counter(map(kind_of, plain.nodes))
    return {kind: count for kind, count in sorted(added.items()) if kind not in _ADAPTERS}


def _run_saving(bench: Bench, model: Staged, saved: Path) -> Run:
    try:
        return bench.run(model, optimize=True, save=saved)
    except RunFailure as failure:
        if failure.cause is Cause.LIMIT:
            raise
    return bench.run(model, optimize=True)  # it may be the saving that failed


def _read(path: Path, stack: ExitStack) -> OnnxModel | None:
    try:
        file = stack.enter_context(closing(DataFile(path, path.name)))
        return stack.enter_context(closing(read_onnx(file, path, path.parent)))
    except ReadError:
        return None


def may_saturate(model: OnnxModel, runtime: Runtime) -> bool:
    """Whether the model may multiply uint8 by int8, on a CPU whose kernels for that saturate."""
    has_signed_codes = any(tensor.dtype is dtypes.INT8 for tensor in model.tensors)
    return has_signed_codes and any(map(_has_integer_kernel, model.nodes)) and kernels_saturate(runtime)


def _has_integer_kernel(node: Node) -> bool:
    operator = operator_of(node)
    if operator is not None and operator.family is Family.WEIGHT_ONLY:
        return False
    return node.is_quantized and node.op not in _ADAPTERS


def kernels_saturate(runtime: Runtime) -> bool:
    """Ask the kernel itself: two products of 255 and 127 do not fit the 16 bits in which some CPUs add them."""
    shape = (_PROBE_SIDE, _PROBE_SIDE)
    weights = np.full(shape, 127, np.int8)
    model = pb.ModelProto(ir_version=7, opset_import=[pb.OperatorSetIdProto(version=13)])
    model.graph.node.add(op_type="MatMulInteger", input=["a", "b"], output=["y"])
    model.graph.input.add(name="a").type.tensor_type.elem_type = dtypes.UINT8.code
    model.graph.initializer.add(name="b", data_type=dtypes.INT8.code, dims=shape, raw_data=weights.tobytes())
    model.graph.output.add(name="y")
    path = runtime.new_path()
    path.write_bytes(model.SerializeToString())
    try:
        runtime.load(Staged(path, runtime.folder, size=0))
        sums = runtime.run(Arrays.write(runtime.new_path(), {"a": np.full(shape, 255, np.uint8)})).at(0)
    except RunFailure:
        return False
    return bool(np.any(sums != 255 * 127 * _PROBE_SIDE))
