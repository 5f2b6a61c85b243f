"""The third comparison: the quantized model with onnxruntime's graph optimizations against the same without."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from validator.formats.onnx.checks.outputs import locate
from validator.formats.onnx.checks.outputs.allowance import ONE_BIT, chance, clearly_worse, in_db, is_gross, negligible
from validator.formats.onnx.checks.outputs.bench import Bench, Blocked, Gaps, Outcome, Run
from validator.formats.onnx.file.model import Node, OnnxModel
from validator.formats.onnx.file.native import pb
from validator.formats.onnx.file.reader import read_onnx
from validator.formats.onnx.runtime.arrays import Arrays
from validator.formats.onnx.runtime.process import Cause, RunFailure, Runtime
from validator.formats.onnx.runtime.staging import Staged
from validator.report import Finding, Severity
from validator.rules import outputs as rules
from validator.system.errors import ReadError
from validator.system.files import DataFile
from validator.tensors import dtypes

# These change the layout for the kernels' sake, and fuse nothing.
_PLUMBING = ("Transpose", "Reshape", "Cast", "ReorderInput", "ReorderOutput", "QuantizeLinear", "DequantizeLinear")
# Quantized operators whose kernels never add uint8 by int8 products in 16 bits.
_KEPT_FLOAT = ("MatMulNBits", "GatherBlockQuantized", "MatMulBnb4")


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)
    failing: set[str] = field(default_factory=set)
    fusions: dict[str, int] = field(default_factory=dict)
    """How many more nodes of each type the optimized graph has."""
    gaps: Gaps = field(default_factory=dict)
    """Of the optimized model from the source."""


def compare(bench: Bench, outcome: Outcome, plain: Gaps) -> Result:
    """`plain` is the unoptimized model's distance from the source."""
    result, saved = Result(), bench.runtime.new_path().with_suffix(".onnx")
    try:
        result.gaps = bench.gaps(outcome.source, _run_saving(bench, outcome.staged, saved))
    except RunFailure as failure:
        if failure.cause is Cause.UNAVAILABLE:
            raise Blocked(str(failure)) from None
        return Result([_failure(bench, failure)], set(bench.outputs))
    with ExitStack() as stack:
        optimized = _read(saved, stack)
        if optimized:
            more = Counter(map(_kind, optimized.nodes)) - Counter(map(_kind, bench.quantized.nodes))
            result.fusions = {kind: count for kind, count in sorted(more.items()) if kind not in _PLUMBING}
        saturating = _has_signed_kernels(optimized or bench.quantized) and kernels_saturate(bench.runtime)
        precise = _run_precise(bench, outcome) if saturating else None
        if precise:
            result.findings += _saturation(result.gaps, precise)
        fusions = ", ".join(f"{count} {kind}" for kind, count in result.fusions.items()) or "none that can be named"
        for name, default in result.gaps.items():
            on = precise[name] if precise and precise[name].error < default.error else default
            off, rule = plain[name], rules.OPTIMIZATION_CHANGES_OUTPUT
            message = f"it is {in_db(on)} from the source with graph optimizations on, and {in_db(off)} with them off"
            misshapen = bool(on.misshapen and off.count and not on.count)
            if not (misshapen or clearly_worse(on, off)):
                if clearly_worse(off, on) and not saturating:
                    message += f", so it relies on these fusions: {fusions}"
                    result.findings.append(rule.at(name, message, severity=Severity.WARNING))
            elif saturating and not precise:
                message += "; onnxruntime cannot run it without the kernels that saturate, to rule out a wrong fusion"
                result.findings.append(rules.INTEGER_KERNEL_SATURATES.at(name, message))
            else:
                sound = off.error + negligible(on)
                symptom = locate.Symptom(name, on, ONE_BIT * sound / (on.signal or np.inf))
                where = _where(bench, optimized, symptom, result.fusions) if optimized else ""
                optimized = None  # the search is made once
                certain = misshapen or not bench.generated or is_gross(on, sound)
                message += f"; the fusions are: {fusions}{where}"
                result.findings.append(rule.at(name, message, severity=Severity.ERROR if certain else Severity.WARNING))
                result.failing.update([name] * certain)
    return result


def _failure(bench: Bench, failure: RunFailure) -> Finding:
    subject = bench.quantized.path.as_posix()
    message = f"the model runs with graph optimizations off, but not with them on, as they are by default: {failure}"
    if failure.cause is Cause.LIMIT:
        return rules.INFERENCE_LIMIT_EXCEEDED.at(subject, message)
    hint = "Quantize to types that the fused operator takes, or add the node that is named to `nodes_to_exclude`."
    return rules.OPTIMIZATION_CHANGES_OUTPUT.at(subject, message, hint)


def _kind(node: Node) -> str:
    return f"Nchwc{node.op}" if node.domain.endswith("nchwc") and node.op not in _PLUMBING else node.op


def _run_saving(bench: Bench, model: Staged, saved: Path) -> Run:
    try:
        return bench.run(model, optimize=True, save=saved)
    except RunFailure as failure:
        if failure.cause is Cause.LIMIT:
            raise
    return bench.run(model, optimize=True)  # it may be the saving that failed


def _read(path: Path, stack: ExitStack) -> OnnxModel | None:
    try:
        file = stack.enter_context(closing(DataFile(path, path.name)))
        return stack.enter_context(closing(read_onnx(file, path, path.parent)))
    except ReadError:
        return None


def _has_signed_kernels(model: OnnxModel) -> bool:
    fused = any(node.is_quantized and node.op not in (*_PLUMBING, *_KEPT_FLOAT) for node in model.nodes)
    return fused and any(tensor.dtype is dtypes.INT8 for tensor in model.tensors)


def kernels_saturate(runtime: Runtime) -> bool:
    """Ask the kernel itself: two products of 255 and 127 do not fit the 16 bits in which some CPUs add them."""
    side, model = 16, pb.ModelProto(ir_version=7, opset_import=[pb.OperatorSetIdProto(version=13)])
    model.graph.node.add(op_type="MatMulInteger", input=["a", "b"], output=["y"])
    model.graph.input.add(name="a").type.tensor_type.elem_type = dtypes.UINT8.code
    model.graph.initializer.add(name="b", data_type=dtypes.INT8.code, dims=[side, side], raw_data=b"\x7f" * side**2)
    model.graph.output.add(name="y")
    path = runtime.new_path()
    path.write_bytes(model.SerializeToString())
    try:
        runtime.load(Staged(path, runtime.folder, 0))
        sums = runtime.run(Arrays.write(runtime.new_path(), {"a": np.full((side, side), 255, np.uint8)})).at(0)
    except RunFailure:
        return False
    return bool(np.any(sums != 255 * 127 * side))


def _run_precise(bench: Bench, outcome: Outcome) -> Gaps | None:
    with suppress(RunFailure):  # the option breaks some sound models
        return bench.gaps(outcome.source, bench.run(outcome.staged, optimize=True, precise=True))
    return None


def _saturation(gaps: Gaps, precise: Gaps) -> list[Finding]:
    """The two runs differ in nothing else, so it is enough that saturation doubles the error."""
    return [
        rules.INTEGER_KERNEL_SATURATES.at(
            name, f"it is {in_db(gap)} from the source, but {in_db(precise[name])} with kernels that do not saturate"
        )
        for name, gap in gaps.items()
        if gap.error > 2 * chance(gap) * precise[name].error + negligible(gap)
    ]


def _where(bench: Bench, optimized: OnnxModel, symptom: locate.Symptom, fusions: dict[str, int]) -> str:
    """The first node of the optimized graph that goes wrong, or the fusions before it whose outputs have new names."""
    shared = set(locate.computed(bench.quantized))
    names = {name: name for name in locate.computed(optimized) if name in shared}
    try:
        found = locate.parting(bench, symptom, optimized, bench.draft(bench.quantized), bench.draft(optimized), names)
    except ReadError:
        return ""
    if found is None:
        return ""
    span = [found.node]
    while (value := span[-1].input(0)) and value.producer and value.name not in found.compared:
        span.append(value.producer)
    fused = [node for node in span if _kind(node) in fusions] or span[:1]
    return locate.said(fused[-1]) + (f", or at a later fusion up to {fused[0].label}" if len(fused) > 1 else "")
