"""The facts of the `invariants` step."""

from __future__ import annotations

from dataclasses import dataclass

from validator.report.facts.record import Facts, Record


@dataclass(frozen=True, kw_only=True)
class Unchecked(Record):
    subject: str = ""
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class UncheckedTensor(Record):
    name: str = ""
    reason: str = ""


@dataclass(frozen=True, kw_only=True)
class InvariantsFacts(Facts):
    unchecked: tuple[Unchecked, ...] = ()
    unchecked_count: int = 0

    # ONNX
    quantized_node_count: int | None = None

    # GGUF
    tensor_count: int | None = None
    unchecked_tensors: tuple[UncheckedTensor, ...] | None = None
    """The same as `unchecked`, under the keys that the first release gave GGUF."""
