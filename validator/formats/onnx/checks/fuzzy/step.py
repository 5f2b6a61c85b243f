"""Step 4 for ONNX: operators, name patterns, the scheme, and whether quantization ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from validator.formats.onnx.checks.fuzzy.scheme import Survey, narrowed_types, scheme_in_words, survey
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS
from validator.job import Job
from validator.report import Finding, StepResult
from validator.rules.fuzzy import QUANTIZATION_DID_NOT_RUN, QUANTIZATION_PARTIAL
from validator.system.patterns import name_pattern

MAX_PATTERNS = 300
_QDQ_OPS = ("QuantizeLinear", "DequantizeLinear", "MatMulNBits")
# The domains that Quark's own validator lists under this key.
_QUARK_OPSETS = (*QUARK_DOMAINS, "com.microsoft", "com.microsoft.experimental")
# No name holds a lone surrogate, and the slashes end a segment as the end of a name does.
_BETWEEN_NAMES = "/\ud800/"
_NAMES_AT_ONCE = 4096


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    model = job.quantized
    found = survey(model)
    narrowed = narrowed_types(model, job.source)
    scheme = scheme_in_words(found, narrowed)
    findings = list(_partial(found)) if scheme else [_did_not_run(job)]

    ops = [node.op for node in model.nodes]
    op_counts = Counter(ops)
    nodes = _patterns([node.name or f"<anonymous_{node.op}>" for node in model.nodes], ops)
    tensors = [tensor for graph in model.graphs for tensor in graph.initializers]
    initializers = _patterns([tensor.name for tensor in tensors], [tensor.dtype.name for tensor in tensors])
    facts = {
        "model_path": job.pair.quantized.as_posix(),
        "scheme": scheme or "none",
        "quantization_signal": "missing" if not scheme else "partial" if findings else "present",
        "op_type_counts": _by_count(op_counts),
        "qdq_op_count": sum(op_counts[op] for op in _QDQ_OPS),
        "quark_custom_op_count": sum(node.domain in QUARK_DOMAINS for node in model.nodes),
        "quark_opset_domains": sorted(domain for domain in model.opsets if domain in _QUARK_OPSETS),
        "node_patterns": _listed(nodes, "op_type_counts"),
        "node_patterns_count": len(nodes),
        "node_patterns_mixed_op": sum(len(kinds) > 1 for kinds in nodes.values()),
        "initializer_patterns": _listed(initializers, "dtype_counts"),
        "initializer_patterns_count": len(initializers),
        "initializer_patterns_mixed_dtype": sum(len(kinds) > 1 for kinds in initializers.values()),
    }
    return StepResult("fuzzy", tuple(findings), facts)


def _did_not_run(job: Job[OnnxModel, OnnxModel]) -> Finding:
    narrower = "a narrower type than in the source" if job.source else "a type narrower than float32"
    message = f"no quantized operator leads to an output, and no weight is stored in {narrower}"
    return QUANTIZATION_DID_NOT_RUN.at(job.pair.quantized.as_posix(), message)


def _partial(found: Survey) -> Iterator[Finding]:
    for op, floats in found.float_layers.items():
        if quantized := found.quantized_layers[op]:
            names = ", ".join(node.label for node in floats[:5]) + (", ..." if len(floats) > 5 else "")
            total = quantized + len(floats)
            message = f"{quantized:,} of {total:,} {op} layers have quantized weights; left float: {names}"
            yield QUANTIZATION_PARTIAL.at(floats[0].label, message)


def _patterns(names: Sequence[str], kinds: Sequence[str]) -> dict[str, dict[str, int]]:
    """How often each kind occurs under each name pattern, in the order of first appearance."""
    pairs: Counter[tuple[str, str]] = Counter()
    for start in range(0, len(names), _NAMES_AT_ONCE):
        batch = slice(start, start + _NAMES_AT_ONCE)
        patterns = name_pattern(_BETWEEN_NAMES.join(names[batch])).split(_BETWEEN_NAMES)
        pairs.update(zip(patterns, kinds[batch], strict=True))
    grouped: dict[str, dict[str, int]] = {}
    for (pattern, kind), count in pairs.items():
        grouped.setdefault(pattern, {})[kind] = count
    return grouped


def _listed(patterns: dict[str, dict[str, int]], key: str) -> list[dict[str, Any]]:
    """If not all fit, those of mixed kinds are kept first."""
    kept = set(sorted(patterns, key=lambda pattern: len(patterns[pattern]) == 1)[:MAX_PATTERNS])
    return [{"pattern": pattern, key: _by_count(kinds)} for pattern, kinds in patterns.items() if pattern in kept]


def _by_count(counts: dict[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:MAX_PATTERNS])
