"""Step 3 for ONNX: the header and the signature beside the source's."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from validator.formats.onnx.checks.metadata.signature import compare_signatures
from validator.formats.onnx.checks.metadata.versions import compare_versions
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.file.native import text
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS
from validator.job import Job
from validator.report import Finding, Severity, StepResult
from validator.rules import metadata as rules

MAX_LISTED = 200
_QUANTIZER_DOMAINS = (*QUARK_DOMAINS, "com.microsoft", "com.microsoft.experimental")
# onnxruntime's tools mark their passage under these keys.
_TOOL_PROPS = ("onnx.infer", "onnx.quant.pre_process")


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    source, model = job.reference, job.quantized
    stripped = sorted({*_QUANTIZER_DOMAINS, *job.settings.extra_excluded_domains})
    findings = (
        *compare_versions(source, model),
        *compare_signatures(source, model),
        *_domains(source, model, stripped),
        *_descriptions(source, model),
        *_properties(source, model),
    )
    mismatches = [finding.message for finding in findings if finding.severity is Severity.ERROR]
    added = sorted(item for item in model.opsets.items() if item[0] and source.opsets.get(item[0]) != item[1])
    facts = {
        "source_model_path": job.pair.source.as_posix() if job.pair.source else None,
        "quantized_model_path": job.pair.quantized.as_posix(),
        "mismatches": mismatches[:MAX_LISTED],
        "mismatch_count": len(mismatches),
        "quark_injected_domains": [{"domain": domain, "version": version} for domain, version in added[:MAX_LISTED]],
        "stripped_domains": stripped,
    }
    return StepResult("metadata", findings, facts)


def _domains(source: OnnxModel, model: OnnxModel, stripped: Collection[str]) -> Iterator[Finding]:
    changes: dict[str, list[str]] = {}
    for domain in sorted((source.opsets.keys() | model.opsets.keys()) - {""}):
        before, after = source.opsets.get(domain), model.opsets.get(domain)
        if before is None:
            changes.setdefault("added", []).append(f"{domain} {after}")
        elif after is None:
            changes.setdefault("dropped", []).append(f"{domain} {before}")
        elif before != after and domain not in stripped and domain in source.derived(_used_domains):
            message = f"the opset of {domain} is {after}, but the source's is {before}"
            yield rules.OPSET_CHANGED.at(domain, message, severity=Severity.WARNING)
        elif before != after:
            changes.setdefault("changed", []).append(f"{domain} from {before} to {after}")
    if changes:
        message = "; ".join(f"{verb} {', '.join(domains[:MAX_LISTED])}" for verb, domains in changes.items())
        yield rules.DOMAINS_CHANGED.at("opset_import", message)


def _used_domains(model: OnnxModel) -> set[str]:
    return {node.domain for node in model.nodes}


def _descriptions(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    before, after = (f"{text(m.proto.producer_name)} {text(m.proto.producer_version)}".strip() for m in (source, model))
    if before != after:
        yield rules.PRODUCER_CHANGED.at("producer", f"the producer is {after!r:.100}; the source's is {before!r:.100}")
    for name in ("model_version", "domain", "doc_string"):
        before, after = getattr(source.proto, name), getattr(model.proto, name)
        if before != after:
            yield rules.HEADER_CHANGED.at(name, f"{name} is {after!r:.100}; the source's is {before!r:.100}")


def _properties(source: OnnxModel, model: OnnxModel) -> Iterator[Finding]:
    before, after = ({text(entry.key): entry.value for entry in m.proto.metadata_props} for m in (source, model))
    for key, value in before.items():
        if key not in _TOOL_PROPS and after.get(key) != value:
            found = f"is {after[key]!r:.100}" if key in after else "is gone"
            yield rules.METADATA_PROPS_LOST.at(key, f"the entry {key} {found}; the source has {value!r:.100}")
