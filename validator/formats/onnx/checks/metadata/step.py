"""Step 3 for ONNX: the header and the signature beside the source's."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from validator.formats.onnx.checks.metadata.signature import compare_signatures
from validator.formats.onnx.checks.metadata.versions import compare_versions
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import text
from validator.formats.onnx.schemes import QUANTIZER_DOMAINS
from validator.job import Job
from validator.report import Finding, Severity, StepResult, first_few
from validator.report.facts.metadata import AddedDomain, MetadataFacts
from validator.rules import metadata as rules
from validator.steps.metadata import metadata_result
from validator.steps.target import allow_frozen_axes

MAX_LISTED_DOMAINS = 200
# onnxruntime's tools mark their passage under these keys.
_TOOL_PROPERTIES = ("onnx.infer", "onnx.quant.pre_process")


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    source = job.reference
    model = job.quantized
    free_domains = QUANTIZER_DOMAINS.union(job.settings.extra_excluded_domains)
    findings = (
        *compare_versions(source, model),
        *allow_frozen_axes(compare_signatures(source, model), job.settings.targets),
        *_domains(source, model, free_domains),
        *_descriptions(source, model),
        *_properties(source, model),
    )
    result = metadata_result(job.pair, findings)
    assert isinstance(result.facts, MetadataFacts)
    facts = replace(
        result.facts, quark_injected_domains=_added_domains(source, model), stripped_domains=tuple(sorted(free_domains))
    )
    return replace(result, facts=facts)


def _added_domains(source: OnnxModel, model: OnnxModel) -> tuple[AddedDomain, ...]:
    added = sorted(model.opsets.items() - source.opsets.items())
    return tuple(AddedDomain(domain=domain, version=version) for domain, version in added if domain)[
        :MAX_LISTED_DOMAINS
    ]


def _domains(source: OnnxModel, model: OnnxModel, free_domains: Collection[str]) -> Iterator[Finding]:
    """Compare the opsets other than the default one. Those of `free_domains` may change at will."""
    changes: dict[str, list[str]] = {}
    for domain in sorted((source.opsets.keys() | model.opsets.keys()) - {""}):
        before = source.opsets.get(domain)
        after = model.opsets.get(domain)
        if before == after:
            continue
        if before is None:
            changes.setdefault("added", []).append(f"{domain} {after}")
        elif after is None:
            changes.setdefault("dropped", []).append(f"{domain} {before}")
        elif domain in free_domains or domain not in source.derived(_used_domains):
            changes.setdefault("changed", []).append(f"{domain} from {before} to {after}")
        else:
            message = f"the opset of {domain} is {after}, but the source's is {before}"
            yield rules.OPSET_CHANGED.at(domain, message, severity=Severity.WARNING)
    if changes:
        message = "; ".join(f"{verb} {first_few(domains, MAX_LISTED_DOMAINS)}" for verb, domains in changes.items())
        yield rules.DOMAINS_CHANGED.at("opset_import", message)


def _used_domains(model: OnnxModel) -> set[str]:
    return {node.domain for node in model.nodes}


def _descriptions(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    before = _producer(source)
    after = _producer(model)
    if before != after:
        yield rules.PRODUCER_CHANGED.at("producer", f"the producer is {after!r:.100}; the source's is {before!r:.100}")
    for name in ("model_version", "domain", "doc_string"):
        before = getattr(source.proto, name)
        after = getattr(model.proto, name)
        if before != after:
            yield rules.HEADER_CHANGED.at(name, f"{name} is {after!r:.100}; the source's is {before!r:.100}")


def _producer(model: OnnxModel) -> str:
    return f"{text(model.proto.producer_name)} {text(model.proto.producer_version)}".strip()


def _properties(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    after = _property_values(model)
    for key, value in _property_values(source).items():
        if key in _TOOL_PROPERTIES or after.get(key) == value:
            continue
        found = "is gone"
        if key in after:
            found = f"is {after[key]!r:.100}"
        yield rules.METADATA_PROPS_LOST.at(key, f"the entry {key} {found}; the source has {value!r:.100}")


def _property_values(model: OnnxModel) -> dict[str, str]:
    return {text(entry.key): entry.value for entry in model.proto.metadata_props}
