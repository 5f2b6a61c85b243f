"""The facts of the `invariants` step."""

from __future__ import annotations

from validator.report.facts.record import Facts, Record, record


@record
class Unchecked(Record):
    subject: str = ""
    reason: str = ""


@record
class UncheckedTensor(Record):
    name: str = ""
    reason: str = ""


@record
class InvariantsFacts(Facts):
    unchecked: tuple[Unchecked, ...] = ()
    unchecked_count: int = 0

    # ONNX
    quantized_node_count: int | None = None

    # GGUF
    tensor_count: int | None = None
    unchecked_tensors: tuple[UncheckedTensor, ...] | None = None
    """The same as `unchecked`, under the keys that the first release gave GGUF."""
