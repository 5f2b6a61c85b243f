"""Which types does a GGUF model hold, and did quantization run?"""

from __future__ import annotations

from collections import Counter, defaultdict

from validator.formats.gguf.file.reader import GgufModel
from validator.formats.gguf.file.types import preset_name
from validator.job import Job
from validator.report import StepResult
from validator.rules import fuzzy as rules
from validator.system.patterns import name_pattern

HINT = "Run llama-quantize with a type such as Q4_K_M, and check that its output is the file that was committed."
NAMED_TYPES = 4


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    model = job.quantized
    if model.gap and not model.is_quantized:
        return StepResult.blocked("fuzzy", model.gap)
    patterns: defaultdict[str, Counter[str]] = defaultdict(Counter)
    weights: Counter[str] = Counter()
    for tensor in model.tensors.values():
        patterns[name_pattern(tensor.name)][tensor.type.name] += 1
        weights[tensor.type.name] += tensor.elements
    rows = [{"pattern": name, "dtype_counts": dict(sorted(patterns[name].items()))} for name in sorted(patterns)]
    sized = all(tensor.type.known for tensor in model.tensors.values()) and weights.total()
    bits = round(8 * sum(tensor.nbytes for tensor in model.tensors.values()) / weights.total(), 3) if sized else None
    preset = preset_name(model.metadata.integer("general.file_type")) if model.metadata else None
    present = model.is_quantized or _converted(model, job.source, preset)
    facts = {
        "model_path": model.path.as_posix(),
        "scheme": _scheme(weights, preset if model.is_quantized else None, bits),
        "quantization_signal": "present" if present else "missing",
        "file_type": preset,
        "bits_per_weight": bits,
        "weights_by_type": dict(sorted(weights.items())),
        "initializer_patterns": rows,
        "initializer_patterns_count": len(rows),
        "initializer_patterns_mixed_dtype": sum(len(types) > 1 for types in patterns.values()),
    }
    findings = []
    if not present:
        held = (
            f"all {len(model.tensors):,} tensors are {' or '.join(sorted(weights))}" if weights else "it has no tensors"
        )
        claim = f", and general.file_type is {preset}" if preset else ""
        findings.append(rules.QUANTIZATION_DID_NOT_RUN.at(model.path.as_posix(), held + claim, HINT))
    return StepResult("fuzzy", tuple(findings), facts, model.gap, incomplete=model.gap is not None)


def _converted(model: GgufModel, source: GgufModel | None, preset: str | None) -> bool:
    """It was converted to half precision, and claims no more."""
    if preset not in (None, "F32", "F16", "BF16"):
        return False
    halves = [tensor for tensor in model.tensors.values() if tensor.type.is_float and tensor.type.size == 2]
    if source is None or source.gap:
        return bool(halves)
    return any(tensor.name in source.tensors and source.tensors[tensor.name].type != tensor.type for tensor in halves)


def _scheme(weights: Counter[str], preset: str | None, bits: float | None) -> str:
    total = weights.total()
    ordered = sorted(weights.items(), key=lambda item: (-item[1], item[0]))[:NAMED_TYPES]
    shares = ", ".join(f"{count / total:.0%} {name}" for name, count in ordered if 100 * count >= total > 0)
    words = f"GGUF {preset}" if preset else "GGUF"
    return words + (f" ({shares})" if shares else "") + (f", {bits:.3g} bits a weight" if bits else "")
