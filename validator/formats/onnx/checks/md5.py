"""Step 2 for ONNX. Tensors are followed through the graph, so a renamed node or weight changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from validator.formats.onnx.file.model import Node, OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, is_neutral
from validator.formats.onnx.match.counterparts import by_stored, counterparts
from validator.formats.onnx.match.exclusions import Exclusions, exclusions
from validator.formats.onnx.match.names import node_stem, tensor_stem
from validator.formats.onnx.match.operands import Operand, Role, long_axes
from validator.formats.onnx.schemes import operator_of
from validator.job import Job
from validator.report import Finding, Severity, StepName, StepResult
from validator.rules import md5 as rules
from validator.settings import QuantConfig
from validator.steps.md5 import NO_RULES, Mismatch, check_sample, digest, unmatched
from validator.system.errors import Damage
from validator.tensors.tensor import Tensor


class _Copies(NamedTuple):
    """A source tensor, and the stored tensors that should equal it."""

    tensor: Tensor
    copies: list[Tensor]


class _Mismatched(Exception):
    """Ends the search for a tensor whose counterpart is wrong on the face of it."""

    def __init__(self, reason: str, finding: Finding) -> None:
        super().__init__(finding.message)
        self.mismatch = Mismatch(finding.subject, reason, finding)


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    config = job.settings.quant_config
    if not config.has_rules:
        return StepResult.not_applicable(StepName.MD5, NO_RULES)
    source = job.reference
    excluded = exclusions(source, config)
    tracer = _Tracer(source, job.quantized, excluded, config)
    values = excluded.values
    candidates = [(value.name, tracer.trace(value)) for value in source.constants if value in values]
    anything_matched = any((candidates, excluded.nodes, config.op_types_to_quantize))
    findings = [
        *unmatched(excluded.unused_rules, anything_matched),
        *tracer.notes,
        *_quantized_nodes(job.quantized, excluded),
    ]
    missing_files = sorted({*_missing_files(source), *_missing_files(job.quantized)})
    uncompared = {name for name, traced in candidates if not traced.copies}
    return check_sample(candidates, _compare, config, tracer.mismatches, findings, missing_files, uncompared)


def _missing_files(model: OnnxModel) -> Iterator[str]:
    for problem in filter(None, (tensor.problem for tensor in model.tensors)):
        if problem.file and problem.damage is not Damage.PAYLOAD_SIZE:
            yield problem.file


def _compare(traced: _Copies) -> Mismatch | None:
    tensor = traced.tensor
    for copy in traced.copies:
        if not tensor.same_bytes(copy):
            before = digest(tensor.byte_chunks())
            after = digest(copy.byte_chunks())
            finding = rules.EXCLUDED_TENSOR_CHANGED.at(tensor.name, f"its MD5 is {after}, but the source's is {before}")
            return Mismatch(tensor.name, "md5_mismatch", finding, (before, after))
    return None


def _quantized_nodes(model: OnnxModel, excluded: Exclusions) -> Iterator[Finding]:
    """Report the excluded nodes without weights that became integer operators."""
    names = {node.name for node, values in excluded.nodes.items() if not values}
    if not names:
        return
    for node in model.nodes:
        operator = operator_of(node)
        if operator is None or operator.acts_as == "Identity":
            continue
        if (name := node_stem(node.name)) in names:
            yield rules.EXCLUDED_TENSOR_QUANTIZED.at(name, f"the excluded node became {node.label}, a {node.op}")


class _Tracer:
    """Finds each excluded tensor in the quantized model, and notes all that can be told without reading it."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel, excluded: Exclusions, config: QuantConfig) -> None:
        self.mismatches: list[Mismatch] = []
        self.notes: list[Finding] = []
        self._quantized = quantized
        self._config = config
        self._pairs = counterparts(source, quantized)
        self._operands = by_stored(self._pairs)
        self._named = set(excluded.named)
        self._excluded_everywhere = self._named.union(excluded.other_types)
        self._excluded_readers: dict[Value, list[Node]] = {}
        for node, values in excluded.nodes.items():
            for value in values:
                self._excluded_readers.setdefault(value, []).append(node)

    def trace(self, value: Value) -> _Copies:
        tensor = value.tensor
        assert tensor is not None
        uses = self._excluded_uses(value)
        try:
            if any(use.found for use in uses):
                copies = self._copies_by_layer(value, tensor, uses)
            else:
                copies = self._copies_by_name(value, tensor, is_used=bool(uses))
            for copy in copies:
                _check_readable(tensor, copy)
                _check_header(tensor, copy)
        except _Mismatched as error:
            self.mismatches.append(error.mismatch)
            return _Copies(tensor, [])
        return _Copies(tensor, copies)

    def _excluded_uses(self, value: Value) -> list[Operand]:
        """A tensor that an excluded node shares with others may be quantized for those."""
        uses = self._operands.get(value, [])
        if value in self._excluded_everywhere:
            return uses
        readers = self._excluded_readers[value]
        owners = self._pairs.matching.source.owner
        nodes = {*readers, *(owners[node].node for node in readers if node in owners)}
        return [use for use in uses if not nodes.isdisjoint(_source_nodes(use))] or uses

    def _copies_by_layer(self, value: Value, tensor: Tensor, uses: list[Operand]) -> list[Tensor]:
        copies = []
        for use in uses:
            if use.found is None:
                continue
            copy = use.found.tensor
            _check_readable(tensor, copy)
            if use.found.is_quantized and not use.source.is_quantized:
                self._report_quantized(value, tensor, use)
                return []
            if _was_rewritten(use, tensor, copy):
                self._note(tensor, f"it stayed float, but was {use.how or 'rearranged'} into {copy.name}")
            else:
                copies.append(copy)
        return copies

    def _report_quantized(self, value: Value, tensor: Tensor, use: Operand) -> None:
        assert use.found is not None
        assert use.found.site is not None
        if use.match and self._was_joined_to_quantized_layer(value, use):
            self._note(tensor, f"an optimizer made it part of {use.match.target.node.label}, which was to be quantized")
            return
        why = "it was to stay unquantized"
        if value in self._excluded_readers:
            why = f"the excluded node {self._excluded_readers[value][0].label} reads it"
        where = ""
        if use.match:
            where = f" in {use.match.target.node.label}"
        codes = use.found.tensor
        message = f"{why}, but it is quantized{where}: {use.found.site.node.op} of {codes.name}, {codes.header}"
        reason = "header_mismatch" if codes.name == tensor.name else "missing_in_output"
        raise _Mismatched(reason, rules.EXCLUDED_TENSOR_QUANTIZED.at(tensor.name, message))

    def _was_joined_to_quantized_layer(self, value: Value, use: Operand) -> bool:
        """`op_types_to_quantize` applies after optimization, when an Add's constant may be a Gemm's bias."""
        assert use.match is not None
        if value in self._named or value in self._excluded_readers:
            return False
        is_the_weight = use.role is not Role.BIAS and use.source.stored is value and not use.source.parts
        return not is_the_weight and use.match.source.node.op in self._config.op_types_to_quantize

    @cached_property
    def _by_stem(self) -> dict[str, list[Value]]:
        values: dict[str, list[Value]] = {}
        for value in self._quantized.constants:
            values.setdefault(tensor_stem(value.name), []).append(value)
        return values

    def _copies_by_name(self, value: Value, tensor: Tensor, *, is_used: bool) -> list[Tensor]:
        if namesakes := self._by_stem.get(tensor_stem(value.name)):
            graph = value.graph.label
            closest = max(namesakes, key=lambda other: (other.name == value.name, other.graph.label == graph))
            assert closest.tensor is not None
            return [closest.tensor]
        if is_used and self._must_be_stored(value, tensor):
            finding = rules.EXCLUDED_TENSOR_MISSING.at(tensor.name, f"{tensor.header} is not in the quantized model")
            raise _Mismatched("missing_in_output", finding)
        # Whoever named a tensor that is in use expects it to be compared.
        is_expected = value in self._named and bool(value.consumers)
        severity = Severity.WARNING if is_expected and not tensor.dtype.is_float else Severity.NOTE
        message = "it is not in the quantized model: an optimizer removed it, or fused it into an operator"
        self.notes.append(rules.EXCLUDED_TENSOR_REWRITTEN.at(tensor.name, message, severity=severity))
        return []

    def _must_be_stored(self, value: Value, tensor: Tensor) -> bool:
        """Optimizers drop zeros that are added and ones that multiply, and fuse scalars into operators."""
        constant = self._pairs.matching.source.constants.get(value)
        assert constant is not None
        if tensor.readable and tensor.dtype.is_float and is_neutral(constant):
            return False
        if value in self._named:
            return True
        could_be_elsewhere = tensor.size <= 1 or bool(self._pairs.unclaimed)
        return value in self._excluded_readers and not could_be_elsewhere

    def _note(self, tensor: Tensor, message: str) -> None:
        self.notes.append(rules.EXCLUDED_TENSOR_REWRITTEN.at(tensor.name, message))


def _source_nodes(use: Operand) -> list[Node]:
    if use.match is None:
        return []
    return [layer.node for layer in (use.match.source, *use.match.folded)]


def _was_rewritten(use: Operand, tensor: Tensor, copy: Tensor) -> bool:
    """Tell whether an optimizer folded, transposed or joined it. The `weights` step checks its present values."""
    assert use.found is not None
    if copy.dtype != tensor.dtype:
        return False
    if use.how:
        return copy.name != tensor.name or not tensor.same_bytes(copy)
    if (copy.size, tensor.size) != (use.found.size, use.source.size):  # one side reads a part of its tensor
        return True
    if use.found.perm == use.source.perm or len(tensor.shape) <= 1:
        return False
    try:
        use.frame()
    except DECODE_ERRORS:
        return False
    return True


def _check_readable(tensor: Tensor, copy: Tensor) -> None:
    for side, problem in (("the source", tensor.problem), ("the quantized model", copy.problem)):
        if problem is not None:
            cause = ": ".join(filter(None, (problem.file, problem.message)))
            finding = rules.EXCLUDED_TENSOR_UNREADABLE.at(tensor.name, f"it cannot be read in {side}: {cause}")
            raise _Mismatched("read_error", finding)


def _check_header(tensor: Tensor, copy: Tensor) -> None:
    """Axes of length 1 may come and go."""
    if copy.dtype != tensor.dtype or long_axes(copy.shape) != long_axes(tensor.shape):
        message = f"it is {copy.header}, but {tensor.header} in the source"
        raise _Mismatched("header_mismatch", rules.EXCLUDED_TENSOR_CHANGED.at(tensor.name, message))
