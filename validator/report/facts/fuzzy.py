"""The facts of the `fuzzy` step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from validator.report.facts.record import Facts, Record, nullable, record


@record
class NodePattern(Record):
    pattern: str = ""
    op_type_counts: Mapping[str, int] = field(default_factory=dict)


@record
class InitializerPattern(Record):
    pattern: str = ""
    dtype_counts: Mapping[str, int] = field(default_factory=dict)


@record
class FuzzyFacts(Facts):
    model_path: str = ""
    scheme: str = ""
    """In words that tell the variants of one model apart."""
    quantization_signal: str = ""
    """`present`, `partial` or `missing`."""
    initializer_patterns: tuple[InitializerPattern, ...] = ()
    initializer_patterns_count: int = 0
    initializer_patterns_mixed_dtype: int = 0
    """How many patterns cover tensors of several types."""

    # ONNX
    op_type_counts: Mapping[str, int] | None = None
    qdq_op_count: int | None = None
    quark_custom_op_count: int | None = None
    quark_opset_domains: tuple[str, ...] | None = None
    node_patterns: tuple[NodePattern, ...] | None = None
    node_patterns_count: int | None = None
    node_patterns_mixed_op: int | None = None

    # GGUF
    weights_by_type: Mapping[str, int] | None = None
    file_type: str | None = nullable(beside="weights_by_type")
    bits_per_weight: float | None = nullable(beside="weights_by_type")
    imatrix: bool | None = None
    """The file says that it was made with an importance matrix."""
