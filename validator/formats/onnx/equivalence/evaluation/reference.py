"""Evaluates the less common standard operators with onnx's reference evaluator, which is imported on first use."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from validator.formats.onnx.equivalence.evaluation.call import NotEvaluated
from validator.formats.onnx.equivalence.evaluation.shapes import node_proto
from validator.formats.onnx.equivalence.terms import Form
from validator.tensors.lazy import Array

_VECTORIZED = """
    Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh Attention BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu
    Compress Cosh CumSum DepthToSpace Einsum Elu EyeLike GatherElements GroupNormalization Hardmax IsInf LpNormalization
    Mean MeanVarianceNormalization Mish NonZero OneHot ReduceL1 ReduceLogSum ReduceLogSumExp ReduceSumSquare
    RotaryEmbedding Selu Shrink Sinh Softsign SpaceToDepth Swish Tan ThresholdedRelu TopK
"""

WORK_PER_ELEMENT: Mapping[str, int] = {
    **dict.fromkeys(_VECTORIZED.split(), 8),
    # These loop in Python, over elements or slices.
    **dict.fromkeys(("GatherND", "LRN", "ReverseSequence", "Scatter", "ScatterElements", "ScatterND", "Unique"), 500),
    "GridSample": 50_000,
}
"""The operators whose time follows from the size of their tensors, with its factor. No others are evaluated."""

SHAPED_BY_VALUES = frozenset({"Compress", "NonZero", "Unique"})
"""The shape of their results depends on the data, but their size is bounded by that of their inputs."""


def evaluate(form: Form, inputs: Sequence[Array | None], slot: int) -> Array:
    from onnx.reference import ReferenceEvaluator

    node = node_proto(form, [array is not None for array in inputs])
    feeds = {name: np.array(array) for name, array in zip(node.input, inputs, strict=True) if array is not None}
    try:
        with warnings.catch_warnings(action="ignore"):
            outputs = list(ReferenceEvaluator(node, opsets={"": form.opset}).run(None, feeds))
        return np.asarray(outputs[slot])
    except Exception as error:  # its operators raise all kinds of errors for what they do not support
        raise NotEvaluated(f"onnx's reference evaluator cannot run this {form.op}") from error
