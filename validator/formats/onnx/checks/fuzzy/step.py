"""Step 4 for ONNX: operators, name patterns, the scheme, and whether quantization ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from validator.formats.onnx.checks.fuzzy.scheme import Scheme, describe
from validator.formats.onnx.checks.fuzzy.survey import Survey, narrowed_types, survey
from validator.formats.onnx.file.model import OnnxModel
from validator.formats.onnx.graph.constants import Constants
from validator.formats.onnx.schemes import QUANTIZER_DOMAINS
from validator.formats.onnx.schemes.linear import QUARK_DOMAINS
from validator.job import Job
from validator.report import Finding, StepName, StepResult, first_few
from validator.report.facts.fuzzy import FuzzyFacts, InitializerPattern, NodePattern
from validator.rules.fuzzy import QUANTIZATION_DID_NOT_RUN, QUANTIZATION_PARTIAL
from validator.steps.contents import name_contradicted
from validator.system.patterns import name_pattern

MAX_PATTERNS = 300
_MAX_NAMED_LAYERS = 5
# What Quark's own validator counts under `qdq_op_count`.
_QDQ_OPS = ("QuantizeLinear", "DequantizeLinear", "MatMulNBits")
# No name holds a lone surrogate, and the slashes end a segment as the end of a name does.
_BETWEEN_NAMES = "/\ud800/"
_NAMES_AT_ONCE = 4096

Patterns = dict[str, dict[str, int]]
"""How often each operator or type occurs under each name pattern, in the order of first appearance."""


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    model = job.quantized
    path = job.pair.quantized
    found = survey(model)
    scheme = describe(found, narrowed_types(model, job.source), model.derived(Constants))
    findings = list(_left_float(found))
    if not scheme.words:
        signal = "missing"
        findings = [_did_not_run(path, has_source=job.source is not None)]
    elif findings:
        signal = "partial"
    else:
        signal = "present"
    findings += _misnamed(path, scheme)
    return StepResult(StepName.FUZZY, tuple(findings), _facts(model, path, scheme, signal))


def _did_not_run(path: Path, *, has_source: bool) -> Finding:
    narrower = "a narrower type than in the source" if has_source else "a type narrower than float32"
    message = f"no quantized operator leads to an output, and no weight is stored in {narrower}"
    return QUANTIZATION_DID_NOT_RUN.at(path.as_posix(), message)


def _left_float(found: Survey) -> Iterator[Finding]:
    for op, floats in found.float_layers.items():
        if quantized := found.quantized_layers[op]:
            names = [node.label for node in floats]
            message = (
                f"{quantized:,} of {quantized + len(floats):,} {op} layers have quantized weights; "
                f"left float: {first_few(names, _MAX_NAMED_LAYERS)}"
            )
            yield QUANTIZATION_PARTIAL.at(names[0], message, related=names)


def _misnamed(path: Path, scheme: Scheme) -> Iterator[Finding]:
    """A file that is only called `model` is known by its folder's name."""
    if None in scheme.storages:
        return
    name = path.parent.name if path.stem == "model" else path.stem
    yield from name_contradicted(path.as_posix(), name, list(filter(None, scheme.storages)), scheme.words)


def _facts(model: OnnxModel, path: Path, scheme: Scheme, signal: str) -> FuzzyFacts:
    ops = [node.op for node in model.nodes]
    op_counts = Counter(ops)
    nodes = _patterns([node.name or f"<anonymous_{node.op}>" for node in model.nodes], ops)
    initializers = _initializer_patterns(model)
    return FuzzyFacts(
        model_path=path.as_posix(),
        scheme=scheme.words or "none",
        quantization_signal=signal,
        op_type_counts=_commonest_first(op_counts),
        qdq_op_count=sum(map(op_counts.__getitem__, _QDQ_OPS)),
        quark_custom_op_count=sum(node.domain in QUARK_DOMAINS for node in model.nodes),
        quark_opset_domains=tuple(sorted(model.opsets.keys() & QUANTIZER_DOMAINS)),
        node_patterns=tuple(NodePattern(pattern=name, op_type_counts=counts) for name, counts in _listed(nodes)),
        node_patterns_count=len(nodes),
        node_patterns_mixed_op=_count_mixed(nodes),
        initializer_patterns=tuple(
            InitializerPattern(pattern=name, dtype_counts=counts) for name, counts in _listed(initializers)
        ),
        initializer_patterns_count=len(initializers),
        initializer_patterns_mixed_dtype=_count_mixed(initializers),
    )


def _initializer_patterns(model: OnnxModel) -> Patterns:
    tensors = [tensor for graph in model.graphs for tensor in graph.initializers]
    return _patterns([tensor.name for tensor in tensors], [tensor.dtype.name for tensor in tensors])


def _patterns(names: Sequence[str], kinds: Sequence[str]) -> Patterns:
    """Many names are joined for one call of the regular expression, which is several times faster."""
    counts: Counter[tuple[str, str]] = Counter()
    for start in range(0, len(names), _NAMES_AT_ONCE):
        batch = slice(start, start + _NAMES_AT_ONCE)
        batch_patterns = name_pattern(_BETWEEN_NAMES.join(names[batch])).split(_BETWEEN_NAMES)
        counts.update(zip(batch_patterns, kinds[batch], strict=True))
    patterns: Patterns = {}
    for (pattern, kind), count in counts.items():
        patterns.setdefault(pattern, {})[kind] = count
    return patterns


def _count_mixed(patterns: Patterns) -> int:
    return sum(len(counts) > 1 for counts in patterns.values())


def _listed(patterns: Patterns) -> list[tuple[str, dict[str, int]]]:
    """Choose the patterns to report. If not all fit, those of mixed kinds are kept first."""
    kept = set(sorted(patterns, key=lambda pattern: len(patterns[pattern]) == 1)[:MAX_PATTERNS])
    return [(pattern, _commonest_first(counts)) for pattern, counts in patterns.items() if pattern in kept]


def _commonest_first(counts: Mapping[str, int]) -> dict[str, int]:
    kinds = sorted(counts, key=lambda kind: (-counts[kind], kind))
    return {kind: counts[kind] for kind in kinds[:MAX_PATTERNS]}
