"""What does the checkpoint hold, did quantization run, and are the quantized layers those that the config declares?"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import prod

from validator.formats.safetensors.checks import faults
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint, holds_quantized_data
from validator.formats.safetensors.file.header import spelling
from validator.formats.safetensors.layout import Layout, layout_of
from validator.formats.safetensors.modules import numbers_starred
from validator.formats.safetensors.schemes.base import Fault
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.report.facts.fuzzy import FuzzyFacts, InitializerPattern
from validator.rules import safetensors as rules
from validator.rules.fuzzy import QUANTIZATION_DID_NOT_RUN
from validator.steps.contents import Storage, name_contradicted
from validator.system.paths import absolute

NAMED_SCHEMES = 2
_INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")
HINT = "Save the model that the quantizer returned, compressed (`save_compressed=True` in llmcompressor)."


def run(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    model = job.quantized
    layout = layout_of(model)
    has_run = _has_run(model, layout) or _is_halved(model, job.source)
    if model.gap and not has_run:
        return StepResult.blocked(StepName.FUZZY, model.gap)
    patterns = _tensor_patterns(model)
    facts = FuzzyFacts(
        model_path=model.path.as_posix(),
        scheme=_scheme(model, layout),
        quantization_signal="present" if has_run else "missing",
        initializer_patterns=patterns,
        initializer_patterns_count=len(patterns),
        initializer_patterns_mixed_dtype=sum(len(row.dtype_counts) > 1 for row in patterns),
    )
    findings = list(_declaration_findings(layout))
    if has_run:
        findings += faults.findings_for(layout, faults.TARGETS)
        findings += name_contradicted(facts.model_path, absolute(model.folder).name, _storages(layout), facts.scheme)
    else:
        message = f"all {len(model.tensors):,} tensors are {_types(model)}"
        if layout.method:
            message += f", although the config declares {layout.method.name}"
        findings.append(QUANTIZATION_DID_NOT_RUN.at(facts.model_path, message, HINT))
    return StepResult(StepName.FUZZY, tuple(findings), facts, model.gap, incomplete=model.gap is not None)


def _tensor_patterns(model: Checkpoint) -> tuple[InitializerPattern, ...]:
    """Count the types of the tensors whose names differ only in their numbers."""
    types: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for tensor in model.tensors.values():
        types[numbers_starred(tensor.name)][spelling(tensor.dtype)] += 1
    return tuple(
        InitializerPattern(pattern=pattern, dtype_counts=dict(sorted(types[pattern].items())))
        for pattern in sorted(types)
    )


def _has_run(model: Checkpoint, layout: Layout) -> bool:
    if layout.activation_parameters or any(map(holds_quantized_data, model.tensors.values())):
        return True
    # An unknown method may call its codes anything.
    return bool(layout.no_decoder) and any(tensor.dtype.is_integer for tensor in model.tensors.values())


def _is_halved(model: Checkpoint, source: Checkpoint | None) -> bool:
    """Tell a conversion to half precision that claims no more."""
    if source is None or model.declaration is not None:
        return False
    halves = (tensor for tensor in model.tensors.values() if tensor.dtype.is_half)
    return any(tensor.name in source.tensors and source.tensors[tensor.name].dtype != tensor.dtype for tensor in halves)


def _declaration_findings(layout: Layout) -> Iterator[Finding]:
    if layout.config_error:
        yield rules.CONFIG_INVALID.at(layout.config_error.key, layout.config_error.message)
    if layout.declared_in != names.CONFIG and layout.method and layout.method.needs_config_key:
        message = f"it has no quantization_config; the checkpoint was read as {layout.declared_in} declares it"
        yield rules.CONFIG_MISSING.at(names.CONFIG, message, severity=Severity.WARNING)
    undeclared = [error for error in layout.errors if error.fault is Fault.UNDECLARED]
    if undeclared:
        message = (
            f"it has no quantization_config, but {len(undeclared):,} layers are quantized: {undeclared[0].message}"
        )
        yield rules.CONFIG_MISSING.at(names.CONFIG, message, related=[error.subject for error in undeclared])
    for remark in sorted({layer.remark for _, layer in layout.layers if layer.remark}):
        yield rules.CONFIG_INVALID.at("quantization_config", remark, severity=Severity.WARNING)


def _types(model: Checkpoint) -> str:
    return " or ".join(sorted({spelling(tensor.dtype) for tensor in model.tensors.values()}))


def _scheme(model: Checkpoint, layout: Layout) -> str:
    """Name the method and the schemes that hold the most weights."""
    if layout.method is None:
        return _types(model)
    sizes: Counter[str] = Counter()
    for weight, layer in layout.layers:
        sizes[layer.scheme] += prod(weight.shape)
    schemes = " + ".join(sorted(sizes, key=lambda scheme: (-sizes[scheme], scheme))[:NAMED_SCHEMES])
    if any(tensor.name.endswith(_INPUT_SCALES) for tensor in layout.static_scales):
        schemes += ", static"
    return f"{schemes.lstrip(', ')} ({layout.method.name})" if schemes else layout.method.name


def _storages(layout: Layout) -> set[Storage]:
    grids = {layer.encoded.grid for _, layer in layout.layers}
    return {Storage(grid.dtype.bits, None if grid.levels else grid.dtype.is_float) for grid in grids}
