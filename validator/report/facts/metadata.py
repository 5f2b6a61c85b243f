"""The facts of the `metadata` step."""

from __future__ import annotations

from validator.report.facts.record import Facts, Record, nullable, record


@record
class AddedDomain(Record):
    domain: str = ""
    version: int = 0


@record
class MetadataFacts(Facts):
    source_model_path: str | None = nullable()
    quantized_model_path: str = ""
    mismatches: tuple[str, ...] = ()
    mismatch_count: int = 0

    # ONNX
    quark_injected_domains: tuple[AddedDomain, ...] | None = None
    stripped_domains: tuple[str, ...] | None = None

    # GGUF
    key_count: int | None = None
