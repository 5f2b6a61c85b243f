"""Which types does a GGUF model hold, did quantization run, and is the model what its name says?"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from validator.formats.gguf.checks.naming import FLOAT_PRESETS, misleading_name
from validator.formats.gguf.evidence.plan import records_imatrix
from validator.formats.gguf.file.reader import GgufModel
from validator.job import Job
from validator.report import Finding, StepName, StepResult
from validator.report.facts.fuzzy import FuzzyFacts, InitializerPattern
from validator.rules import fuzzy as rules
from validator.system.patterns import name_pattern

HINT = "Run llama-quantize with a type such as Q4_K_M, and check that its output is the file that was committed."
# The scheme names at most this many types, each with at least this share of the weights.
NAMED_TYPES = 4
NAMED_SHARE = 0.01


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    model = job.quantized
    if model.gap and not model.is_quantized:
        return StepResult.blocked(StepName.FUZZY, model.gap)
    weights_by_type: Counter[str] = Counter()
    for tensor in model.tensors.values():
        weights_by_type[tensor.type.name] += tensor.size
    patterns = _patterns(model)
    bits = _bits_per_weight(model)
    did_run = model.is_quantized or _was_converted_to_half(model, job.source)
    with_imatrix = model.metadata is not None and records_imatrix(model)
    facts = FuzzyFacts(
        model_path=model.path.as_posix(),
        scheme=_scheme(model, weights_by_type, with_imatrix=with_imatrix),
        imatrix=with_imatrix,
        quantization_signal="present" if did_run else "missing",
        file_type=model.preset,
        bits_per_weight=bits,
        weights_by_type=dict(sorted(weights_by_type.items())),
        initializer_patterns=patterns,
        initializer_patterns_count=len(patterns),
        initializer_patterns_mixed_dtype=sum(len(row.dtype_counts) > 1 for row in patterns),
    )
    findings = misleading_name(model, facts.scheme) if did_run else _did_not_run(model, sorted(weights_by_type))
    return StepResult(StepName.FUZZY, tuple(findings), facts, model.gap, incomplete=model.gap is not None)


def _patterns(model: GgufModel) -> tuple[InitializerPattern, ...]:
    types: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for tensor in model.tensors.values():
        types[name_pattern(tensor.name)][tensor.type.name] += 1
    return tuple(
        InitializerPattern(pattern=pattern, dtype_counts=dict(sorted(counts.items())))
        for pattern, counts in sorted(types.items())
    )


def _bits_per_weight(model: GgufModel) -> float | None:
    tensors = model.tensors.values()
    weights = sum(tensor.size for tensor in tensors)
    if not weights or not all(tensor.type.is_known for tensor in tensors):
        return None
    return round(8 * sum(tensor.nbytes for tensor in tensors) / weights, 3)


def _was_converted_to_half(model: GgufModel, source: GgufModel | None) -> bool:
    """Tell whether it was converted to half precision, and claims no more."""
    if model.preset not in (None, *FLOAT_PRESETS):
        return False
    halves = [tensor for tensor in model.tensors.values() if tensor.type.dtype.is_half]
    if source is None or source.gap:
        return bool(halves)
    return any(source.tensors.get(tensor.name, tensor).type != tensor.type for tensor in halves)


def _did_not_run(model: GgufModel, type_names: list[str]) -> Iterator[Finding]:
    message = "it has no tensors"
    if type_names:
        message = f"all {len(model.tensors):,} tensors are {' or '.join(type_names)}"
    if model.preset:
        message += f", and general.file_type is {model.preset}"
    yield rules.QUANTIZATION_DID_NOT_RUN.at(model.path.as_posix(), message, HINT)


def _scheme(model: GgufModel, weights_by_type: Counter[str], *, with_imatrix: bool) -> str:
    words = "GGUF"
    if model.preset and model.is_quantized:
        words += f" {model.preset}"
    total = max(weights_by_type.total(), 1)
    largest = sorted(weights_by_type, key=lambda name: (-weights_by_type[name], name))[:NAMED_TYPES]
    shares = {name: weights_by_type[name] / total for name in largest}
    if named := [f"{share:.0%} {name}" for name, share in shares.items() if share >= NAMED_SHARE]:
        words += f" ({', '.join(named)})"
    if with_imatrix:
        words += ", imatrix"
    return words
