"""The facts of the `integrity` step."""

from __future__ import annotations

from collections.abc import Mapping

from validator.report.facts.record import Facts, nullable, record


@record
class IntegrityFacts(Facts):
    tensor_count: int = 0
    size_bytes: int | None = None
    """Of all the files that hold the model's weights."""

    # ONNX
    node_count: int | None = None
    ir_version: int | None = None
    opset: int | None = nullable(beside="ir_version")
    """Of the default domain."""
    unknown_operators: Mapping[str, int] | None = None

    # GGUF
    gguf_version: int | None = None
    alignment: int | None = None
    shard_count: int | None = None
    key_count: int | None = None
