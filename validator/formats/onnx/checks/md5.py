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
from validator.formats.onnx.match.operands import Operand, Role
from validator.formats.onnx.schemes import operator_of
from validator.job import Job
from validator.report import Finding, Severity, StepResult
from validator.rules import md5 as rules
from validator.settings import QuantConfig
from validator.steps.md5 import NO_RULES, Mismatch, check_sample, digest, unmatched
from validator.system.errors import Damage
from validator.tensors.tensor import Tensor


class _Twins(NamedTuple):
    """A source tensor, and the stored tensors that should equal it."""

    tensor: Tensor
    found: list[Tensor]


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    config = job.settings.quant_config
    if not config.has_rules:
        return StepResult.not_applicable("md5", NO_RULES)
    excluded = exclusions(job.reference, config)
    tracer = _Tracer(job.reference, job.quantized, excluded, config)
    candidates = [(value.name, tracer.trace(value)) for value in job.reference.constants if value in tracer.readers]
    matched = bool(candidates or excluded.nodes or config.op_types_to_quantize)
    findings = [*unmatched(excluded.unused_rules, matched), *tracer.notes, *tracer.quantized_nodes()]
    problems = (t.problem for model in (job.reference, job.quantized) for t in model.tensors if not t.readable)
    missing = sorted({p.file for p in problems if p and p.file and p.damage is not Damage.PAYLOAD_SIZE})
    uncompared = {name for name, twins in candidates if not twins.found}
    return check_sample(candidates, _compare, config, tracer.mismatches, findings, missing, uncompared)


def _compare(twins: _Twins) -> Mismatch | None:
    tensor = twins.tensor
    for found in twins.found:
        if not tensor.same_bytes(found):
            digests = digest(tensor.byte_chunks()), digest(found.byte_chunks())
            message = f"its MD5 is {digests[1]}, but the source's is {digests[0]}"
            return Mismatch(
                tensor.name, "md5_mismatch", rules.EXCLUDED_TENSOR_CHANGED.at(tensor.name, message), digests
            )
    return None


class _Tracer:
    """Finds each excluded tensor in the quantized model, and notes all that can be told without reading it."""

    def __init__(self, source: OnnxModel, quantized: OnnxModel, excluded: Exclusions, config: QuantConfig) -> None:
        self.quantized, self.excluded, self.config = quantized, excluded, config
        self.pairs = counterparts(source, quantized)
        self.operands = by_stored(self.pairs)
        self.named = set(excluded.named)
        self.readers: dict[Value, list[Node]] = {}
        """The excluded nodes that read each excluded tensor; none if every use of it is excluded."""
        for node, values in excluded.nodes.items():
            for value in values:
                self.readers.setdefault(value, []).append(node)
        self.by_node = dict(self.readers)
        self.readers.update((value, []) for value in (*excluded.named, *excluded.other_types))
        self.mismatches: list[Mismatch] = []
        self.notes: list[Finding] = []

    @cached_property
    def by_name(self) -> dict[str, list[Value]]:
        names: dict[str, list[Value]] = {}
        for value in self.quantized.constants:
            names.setdefault(tensor_stem(value.name), []).append(value)
        return names

    def trace(self, value: Value) -> _Twins:
        tensor, readers = value.tensor, self.readers[value]
        assert tensor is not None
        uses = self.operands.get(value, [])
        if readers:
            nodes = {
                *readers,
                *(layer.node for node in readers if (layer := self.pairs.matching.source.owner.get(node))),
            }
            uses = [use for use in uses if self._reads(use, nodes)] or uses
        found: list[Tensor] = []
        for use in uses:
            if use.found is None:
                continue
            twin = use.found.tensor
            if self._unreadable(tensor, twin):
                return _Twins(tensor, [])
            if use.found.is_quantized and not use.source.is_quantized:
                return self._quantized(value, tensor, use)
            if self._rewritten(use, tensor, twin):
                self._note(tensor, f"it stayed float, but was {use.how or 'rearranged'} into {twin.name}")
            else:
                found.append(twin)
        if not any(use.found for use in uses):
            stored = self.pairs.matching.source.constants.get(value)
            neutral = stored is not None and tensor.readable and tensor.dtype.is_float and is_neutral(stored)
            found = self._by_name(value, tensor, bool(uses) and not neutral)
        for twin in found:
            if self._unreadable(tensor, twin):
                return _Twins(tensor, [])
            if (twin.dtype, twin.shape) != (tensor.dtype, tensor.shape) and not self._reshaped(tensor, twin):
                message = f"it is {twin.header}, but {tensor.header} in the source"
                return self._fail(tensor, "header_mismatch", rules.EXCLUDED_TENSOR_CHANGED.at(tensor.name, message))
        return _Twins(tensor, found)

    @staticmethod
    def _reads(use: Operand, nodes: set[Node]) -> bool:
        return use.match is not None and any(layer.node in nodes for layer in (use.match.source, *use.match.folded))

    @staticmethod
    def _reshaped(tensor: Tensor, twin: Tensor) -> bool:
        """Only axes of length 1 came or went."""
        return twin.dtype == tensor.dtype and [n for n in twin.shape if n != 1] == [n for n in tensor.shape if n != 1]

    @staticmethod
    def _rewritten(use: Operand, tensor: Tensor, twin: Tensor) -> bool:
        """An optimizer folded, transposed or joined it. The `weights` step checks the values that it has now."""
        assert use.found is not None
        if twin.dtype != tensor.dtype:
            return False
        if use.how:
            return twin.size != tensor.size or twin.name != tensor.name or not tensor.same_bytes(twin)
        moved = twin.size != use.found.size or tensor.size != use.source.size
        try:
            return moved or (use.found.perm != use.source.perm and len(tensor.shape) > 1 and bool(use.frame()))
        except DECODE_ERRORS:
            return False

    def _by_name(self, value: Value, tensor: Tensor, needed: bool) -> list[Tensor]:
        twins = self.by_name.get(tensor_stem(value.name), [])
        twins = [twin for twin in twins if twin.name == value.name] or twins
        twin = next((twin for twin in twins if twin.graph.label == value.graph.label), twins[0] if twins else None)
        if twin and twin.tensor:
            return [twin.tensor]
        # Optimizers drop what is unused, fold shapes and indices, and fuse scalars into operators.
        if needed and (value in self.named or (value in self.by_node and tensor.size > 1 and not self.pairs.unclaimed)):
            finding = rules.EXCLUDED_TENSOR_MISSING.at(tensor.name, f"{tensor.header} is not in the quantized model")
            self._fail(tensor, "missing_in_output", finding)
        else:
            # Whoever named a tensor that is in use expects it to be compared.
            severity = (
                Severity.WARNING if value in self.named and value.consumers and not tensor.dtype.is_float else None
            )
            message = "it is not in the quantized model: an optimizer removed it, or fused it into an operator"
            self.notes.append(rules.EXCLUDED_TENSOR_REWRITTEN.at(tensor.name, message, severity=severity))
        return []

    def _quantized(self, value: Value, tensor: Tensor, use: Operand) -> _Twins:
        assert use.found is not None
        twin, match = use.found.tensor, use.match
        by_type_only = value not in self.named and value not in self.by_node
        joined = use.role is Role.BIAS or value is not use.source.stored or use.source.parts
        if by_type_only and joined and match and match.source.node.op in self.config.op_types_to_quantize:
            self._note(tensor, f"an optimizer made it part of {match.target.node.label}, which was to be quantized")
            return _Twins(tensor, [])
        readers = self.by_node.get(value)
        why = f"the excluded node {readers[0].label} reads it" if readers else "it was to stay unquantized"
        reader = f" in {match.target.node.label}" if match else ""
        what = f"{use.found.site.node.op if use.found.site else ''} of {twin.name}, {twin.header}"
        finding = rules.EXCLUDED_TENSOR_QUANTIZED.at(tensor.name, f"{why}, but it is quantized{reader}: {what}")
        return self._fail(tensor, "header_mismatch" if twin.name == tensor.name else "missing_in_output", finding)

    def quantized_nodes(self) -> Iterator[Finding]:
        """Excluded nodes without weights that became integer operators."""
        bare = {node.name for node, values in self.excluded.nodes.items() if not values}
        for node in self.quantized.nodes if bare else ():
            operator = operator_of(node)
            if operator and operator.acts_as != "Identity" and node_stem(node.name) in bare:
                message = f"the excluded node became {node.label}, a {node.op}"
                yield rules.EXCLUDED_TENSOR_QUANTIZED.at(node_stem(node.name), message)

    def _unreadable(self, tensor: Tensor, twin: Tensor) -> bool:
        if tensor.readable and twin.readable:
            return False
        for side, broken in (("the source", tensor), ("the quantized model", twin)):
            if problem := broken.problem:
                message = f"it cannot be read in {side}: {problem.file + ': ' if problem.file else ''}{problem.message}"
                self._fail(tensor, "read_error", rules.EXCLUDED_TENSOR_UNREADABLE.at(tensor.name, message))
                return True
        return False

    def _fail(self, tensor: Tensor, reason: str, finding: Finding) -> _Twins:
        self.mismatches.append(Mismatch(tensor.name, reason, finding))
        return _Twins(tensor, [])

    def _note(self, tensor: Tensor, message: str) -> None:
        self.notes.append(rules.EXCLUDED_TENSOR_REWRITTEN.at(tensor.name, message))
