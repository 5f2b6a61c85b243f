"""Are a GGUF model's block scales and float values finite?"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import share
from validator.formats.gguf.blocks.layouts import LAYOUTS, not_finite
from validator.formats.gguf.file.reader import GgufModel, Tensor
from validator.job import Job
from validator.report import Finding, Severity, StepResult
from validator.rules import gguf as rules
from validator.tensors.lazy import Array

LISTED = 50


class Scan(NamedTuple):
    """Of the blocks, or the floats, that are not finite."""

    found: int = 0
    first: int = 0
    nans: int = 0


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    model, findings, unchecked = job.quantized, [], []
    for done, tensor in enumerate(model.tensors.values()):
        job.progress(f"{model.path.as_posix()}: invariants", done / len(model.tensors))
        if reason := _obstacle(tensor):
            unchecked.append({"name": tensor.name, "reason": reason})
        elif (tensor.type.is_float or tensor.type.is_quantized) and (scan := _scan(tensor)).found:
            findings.append(_finding(tensor, scan, job.source))
    checked = len(model.tensors) - len(unchecked)
    reason = model.gap or (f"{unchecked[0]['name']} was not checked: {unchecked[0]['reason']}" if unchecked else None)
    if reason and not checked:
        return StepResult.blocked("invariants", reason)
    facts = {
        "tensor_count": checked,
        "unchecked": [{"subject": row["name"], "reason": row["reason"]} for row in unchecked[:LISTED]],
        "unchecked_count": len(unchecked),
        "unchecked_tensors": unchecked[:LISTED],
    }
    return StepResult("invariants", tuple(findings), facts, reason, incomplete=reason is not None)


def _obstacle(tensor: Tensor) -> str | None:
    if tensor.obstacle is None and tensor.type.is_quantized and tensor.type.name not in LAYOUTS:
        return f"the layout of {tensor.type.name} is not known"
    return tensor.obstacle


def _bad(tensor: Tensor, blocks: Array) -> Array:
    kind = tensor.type
    if not kind.is_float:
        return not_finite(kind.name, blocks)
    exponent = 2 ** (8 * kind.size - 1) - 2**kind.mantissa
    return np.asarray(blocks.view(f"<u{kind.size}")[:, 0] & exponent == exponent)


def _scan(tensor: Tensor) -> Scan:
    scan, start = Scan(), 0
    for blocks in tensor.pieces():
        if len(at := np.flatnonzero(_bad(tensor, blocks))):
            with np.errstate(all="ignore"):
                nans = np.count_nonzero(np.isnan(codecs.decode(tensor.type, blocks[at]))) if tensor.type.is_float else 0
            scan = Scan(scan.found + len(at), scan.first if scan.found else start + int(at[0]), scan.nans + int(nans))
        start += len(blocks)
    return scan


def _finding(tensor: Tensor, scan: Scan, source: GgufModel | None) -> Finding:
    kind = tensor.type
    counted, first = share(scan.found, tensor.elements // kind.block), tensor.locate(scan.first)
    if not kind.is_float:
        message = f"{counted} {kind.name} blocks have a scale that is NaN or infinite; the first is {first}"
        return rules.SCALE_NOT_FINITE.at(tensor.name, message)
    message = f"{counted} {kind.name} values are not finite, {scan.nans:,} of them NaN; the first is {first}"
    origin = source.tensors.get(tensor.name) if source else None
    if origin is None or origin.obstacle or not origin.type.is_float:
        return rules.VALUE_NOT_FINITE.at(tensor.name, message, severity=None if scan.nans else Severity.WARNING)
    inherited = _scan(origin).found
    severity = Severity.WARNING if inherited >= scan.found else None
    return rules.VALUE_NOT_FINITE.at(tensor.name, f"{message}; the source has {inherited:,}", severity=severity)
