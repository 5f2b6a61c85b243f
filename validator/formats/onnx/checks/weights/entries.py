"""The ledger's line for each float tensor of the source, from the outcomes of all its uses."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from validator.formats.onnx.checks.weights.assessment import Assessment, Measured
from validator.formats.onnx.checks.weights.coverage import left_float
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.match.operands import Operand, Role
from validator.formats.onnx.schemes import sites
from validator.report import Finding
from validator.report.facts.weights import ErrorMap
from validator.tensors.lazy import release_buffers
from validator.tensors.tensor import Tensor
from validator.weights.describe import error_map
from validator.weights.ledger import Class, Entry
from validator.weights.outcomes import Outcome
from validator.weights.pair import is_matrix
from validator.weights.summary import MAX_ERROR_MAPS
from validator.weights.verdict import State

_SERIOUSNESS = {kind: rank for rank, kind in enumerate(Class)}
_UNUSED = Outcome(Class.REMOVED)
# Names that an exporter or optimizer counted out: onnx::MatMul_123, val_7, _v_12, 481.
_NUMBERED_NAME = re.compile(r".*::.*|[^./]*_\d+|\d+")


class Use(NamedTuple):
    result: Assessment
    outcome: Outcome


class Ledger:
    """Lists the source's tensors in the order of their first use, and the unused ones last."""

    def __init__(
        self, source: OnnxModel, operands: Sequence[Operand], uses: Sequence[Use], names: Container[str] | None
    ) -> None:
        """`operands` are those of the whole model. `uses` cover the tensors with these `names`, or all."""
        self.source = source
        self.names = names
        self.stored_bits = _stored_bits(operands)
        self.maps = 0
        self.uses: dict[Value, list[Use]] = {value: [] for operand in operands for value in operand.stored}
        for use in uses:
            for value in use.result.operand.stored:
                self.uses[value].append(use)

    def _covers(self, name: str) -> bool:
        return self.names is None or name in self.names

    def findings(self) -> Iterator[Finding]:
        """A weight that several layers share is reported once under each rule."""
        for value, uses in self.uses.items():
            rules = set()
            for result, outcome in uses:
                finding = outcome.finding
                if finding is None or finding.rule in rules or result.operand.source.stored is not value:
                    continue
                rules.add(finding.rule)
                if self._covers(value.name):
                    yield finding

    def entries(self, quantized: OnnxModel) -> Iterator[Entry]:
        positions = count()
        for value, position in zip(self.uses, positions, strict=False):
            if value.tensor and self._covers(value.name):
                yield self._entry(value, value.tensor, position)
        for tensor, position in zip(self._unused(), positions, strict=False):
            if self._covers(tensor.name):
                yield Entry(tensor.name, tensor.size, tensor.nbytes, Class.REMOVED, position=position)
        twins = {parts[0].name: parts for parts in quantized.sparse}
        for parts, position in zip(self.source.sparse, positions, strict=False):
            values = parts[0]
            if _is_readable_float(values) and self._covers(values.name):
                yield _sparse_entry(parts, twins.get(values.name), position)

    def _unused(self) -> Iterator[Tensor]:
        found = (site for listed in self.source.derived(sites).values() for site in listed)
        parameters = {value for site in found for value in (site.scale, site.zero_point)}
        for value in self.source.constants:
            if value in self.uses or value in parameters:
                continue
            if value.tensor and _is_readable_float(value.tensor):
                yield value.tensor

    def _entry(self, value: Value, tensor: Tensor, position: int) -> Entry:
        uses = self.uses[value]
        if not uses:
            # A factor that did not go into the weight before it. The graph step follows where it went.
            return Entry(tensor.name, tensor.size, tensor.nbytes, Class.REMOVED, position=position)
        operand = uses[0].result.operand
        is_own = operand.source.stored is value
        outcome = _most_serious(uses)
        worst = _least_precise(value, uses)
        node = operand.match.source.node if operand.match else None
        is_numbered = node is not None and _NUMBERED_NAME.fullmatch(tensor.name)
        return Entry(
            name=tensor.name,
            elements=tensor.size,
            source_bytes=tensor.nbytes,
            verdict=outcome.kind,
            detail=outcome.detail,
            stored_bits=self.stored_bits.get(value, 0),
            left_float=all(left_float(use.result.operand) for use in uses),
            sqnr_db=worst.sqnr_db,
            max_steps=worst.max_steps,
            exact=worst.exact,
            is_matrix=is_own and is_matrix(operand.source.shape),
            layer=node.name if node and is_numbered else "",
            kind=node.op if node else "",
            stored_as=_stored_as(operand),
            error_map=self._error_map(value, uses) if outcome.kind is Class.WRONG else None,
            position=position,
        )

    def _error_map(self, value: Value, uses: Sequence[Use]) -> ErrorMap | None:
        for result, outcome in uses:
            is_own = result.operand.source.stored is value
            if is_own and outcome.kind is Class.WRONG and isinstance(result, Measured) and self.maps < MAX_ERROR_MAPS:
                self.maps += 1
                try:
                    return error_map(result.pair)
                except DECODE_ERRORS:
                    return None  # the finding stands without its picture
                finally:
                    release_buffers()
        return None


def _is_readable_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and tensor.readable


def _most_serious(uses: Sequence[Use]) -> Outcome:
    worst = _UNUSED
    for result, outcome in uses:
        operand = result.operand
        # A bias that the quantizer made from nothing is listed under its weight, about which it says nothing.
        is_borrowed = operand.role is Role.BIAS and outcome.kind is not Class.WRONG and is_matrix(operand.source.shape)
        if not is_borrowed and _SERIOUSNESS[outcome.kind] > _SERIOUSNESS[worst.kind]:
            worst = outcome
    return worst


class _Precision(NamedTuple):
    sqnr_db: float | None = None
    max_steps: float | None = None
    exact: bool = False


_UNMEASURED = _Precision()


def _least_precise(value: Value, uses: Sequence[Use]) -> _Precision:
    worst = _UNMEASURED
    for result, outcome in uses:
        found = result.operand.found
        if outcome.sqnr_db is None or found is None or result.operand.source.stored is not value:
            continue
        if isinstance(result, Measured) and (worst.sqnr_db is None or outcome.sqnr_db < worst.sqnr_db):
            has_codes = found.is_quantized and not found.unrounded
            max_steps = result.verdict.max_steps if has_codes else None
            worst = _Precision(outcome.sqnr_db, max_steps, exact=result.verdict.state is State.EXACT)
    return worst


def _stored_as(operand: Operand) -> str:
    found = operand.found
    if found is None:
        return ""
    site = found.site
    if site is None or (site.node.op == "DequantizeLinear" and not found.unrounded):
        return found.tensor.dtype.name
    try:
        grid = found.open().grid
    except DECODE_ERRORS:
        return ""
    return f"{grid.dtype.bits}-bit code book" if grid.levels else grid.dtype.name


def _stored_bits(operands: Sequence[Operand]) -> Mapping[Value, float]:
    """Count what each source tensor's counterparts take with their parameters. Each stored tensor counts once."""
    bits: dict[Value, float] = {}
    counted: set[Value] = set()
    for operand in operands:
        found = operand.found
        if found is None:
            continue
        source = operand.source.stored
        tensor = found.tensor
        is_part_of_a_tensor = found.perm is None and tensor.dtype.bits >= 8 and found.size < tensor.size
        if is_part_of_a_tensor:
            bits[source] = bits.get(source, 0) + found.size * tensor.dtype.bits
            continue
        parameters = (found.site.scale, found.site.zero_point) if found.site else ()
        for value in (found.stored, *parameters):
            if value is not None and value.tensor is not None and value not in counted:
                counted.add(value)
                bits[source] = bits.get(source, 0) + 8 * value.tensor.nbytes
    return bits


def _sparse_entry(parts: Sequence[Tensor], twin: Sequence[Tensor] | None, position: int) -> Entry:
    """No quantizer touches a sparse tensor."""
    values = parts[0]
    if twin and all(map(_are_same, parts, twin)):
        return Entry(values.name, values.size, values.nbytes, Class.IDENTICAL, left_float=True, position=position)
    reason = "it is sparse, and has changed"
    return Entry(values.name, values.size, values.nbytes, Class.UNVERIFIED, reason, position=position)


def _are_same(ours: Tensor, theirs: Tensor) -> bool:
    return ours.readable and theirs.readable and ours.same_bytes(theirs)
