"""One operand of a source graph beside its counterpart. Graphs have many, so little is worked out until it is asked."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Self

from validator.formats.onnx.checks.weights import surroundings
from validator.formats.onnx.checks.weights.coverage import left_float
from validator.formats.onnx.checks.weights.in_graph import InGraph, Siblings
from validator.formats.onnx.checks.weights.promise import rounding_of
from validator.formats.onnx.file.model import Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, Constant
from validator.formats.onnx.match.counterparts import Counterparts
from validator.formats.onnx.match.layers import SCALE_SHIFT
from validator.formats.onnx.match.operands import Operand, Role, ShapeMismatch
from validator.formats.onnx.schemes.producer import producer_of
from validator.rules.weights import WEIGHT_MISMATCH
from validator.tensors.dtypes import FLOAT
from validator.tensors.lazy import permuted
from validator.tensors.stacking import stack
from validator.tensors.tensor import Tensor
from validator.weights import thresholds
from validator.weights.blocks import block_counts
from validator.weights.correspond import Line, Stack, Use
from validator.weights.decide import decide
from validator.weights.excuse import Excuse, Grounds
from validator.weights.pair import UNLABELLED, Certainty, Label, Rounding, WeightPair, is_matrix
from validator.weights.verdict import IDENTICAL, State, Verdict

# Every order of a constant's axes is tried up to this rank.
MAX_TRANSPOSED_RANK = 5
# Values. The graph step compares constants up to this size wherever they went, and is incomplete if it cannot.
MAX_SETTING = 8
# Names that an exporter or optimizer counted out: onnx::MatMul_123, val_7, _v_12, 481.
_NUMBERED_NAME = re.compile(r".*::.*|[^./]*_\d+|\d+")

_ROUNDED_TERMS = Excuse(
    Grounds.REWRITE, "it is computed from several tensors, which may have been rounded before they were combined"
)
_BESIDE_REWRITE = Excuse(Grounds.REWRITE, "an optimizer rewrote the arithmetic around it")
_LEFT_TO_THE_GRAPH = Excuse(Grounds.REWRITE, "rewritten", proven=True)
_ADDED_AGAIN_HINT = "Remove the bias input of that operator, or the Add: the quantizer fused the bias and kept the Add."


class Context(Siblings):
    """What all counterparts of two graphs share."""

    def __init__(self, found: Counterparts) -> None:
        super().__init__(found.matching.target)
        self.matching = found.matching
        self.producer = producer_of(found.matching.target.model)
        self.pairs = [OperandCounterpart(operand, self) for operand in found.operands if operand.found]
        self._stored_bits = _stored_bits(found.operands)

    def lines(self, operand: Operand) -> list[Line]:
        node = operand.match.source.node if operand.match else None
        found = operand.found
        lines = []
        for constant in (operand.source, *operand.also):
            tensor = constant.tensor
            # A bias that the quantizer made from nothing is listed under its weight.
            is_borrowed = operand.role is Role.BIAS and is_matrix(constant.shape)
            is_term = constant is not operand.source or is_borrowed
            line = Line(
                tensor.name,
                tensor.size,
                tensor.nbytes,
                is_matrix=not is_term and is_matrix(constant.shape),
                stored_bits=self._stored_bits.get(constant.stored, 0),
                left_float=left_float(operand),
                has_steps=found is not None and found.is_quantized and not found.unrounded,
                layer=node.name if node and _NUMBERED_NAME.fullmatch(tensor.name) else "",
                kind=node.op if node else "",
                stored_as=_stored_as(found) if found else "",
                key=constant.stored,
                is_term=is_term,
            )
            lines.append(line)
        return lines


class OperandCounterpart(InGraph):
    """Its `operand` is as it was measured: perhaps unfolded, or transposed."""

    __slots__ = ("_listed", "_moved")
    siblings: Context

    def __init__(self, operand: Operand, context: Context) -> None:
        super().__init__(operand.source.stored.name, operand, context)
        self._listed = operand
        self._moved = ""

    @property
    def is_matrix(self) -> bool:
        return is_matrix(self.read.shape)

    @property
    def is_certain(self) -> bool:
        return self.match is not None and self.match.certain

    @property
    def explanation(self) -> str:
        return (self._pair and self._pair.explanation) or self.operand.how or self._moved

    @property
    def label(self) -> Label:
        place = surroundings.place_of(self.operand)
        return Label(stored_name=self.found.stored.name, place=place, source_shape=self.read.tensor.shape)

    def lines(self) -> Sequence[Line]:
        return self.siblings.lines(self._listed)

    def identity(self) -> Hashable:
        return self._pair or self.operand.identity

    def lay_out(self) -> WeightPair:
        return self._pair_of(self.operand, self.label)

    def _pair_of(self, operand: Operand, label: Label = UNLABELLED) -> WeightPair:
        """Floats that the graph quantizes as it runs are taken as they are stored. Raises one of DECODE_ERRORS."""
        frame = operand.frame(unrounded=True)
        match = Certainty.CERTAIN if self.is_certain else Certainty.GUESSED
        rounding = rounding_of(self.siblings.producer, self.found) if frame.channels else Rounding.UNKNOWN
        return frame.beside(frame.found, channels=frame.channels, match=match, rounding=rounding, label=label)

    def measure(self) -> Verdict:
        if self._pair:
            return decide(self._pair)
        operand = self.operand
        verdict = self._verdict_of(operand)
        if verdict.state is State.IDENTICAL and self.found.tensor.shape != self.read.tensor.shape:
            self._moved = "merged" if self.found.tensor.size > self.size else "reshaped"
        if verdict.sound:
            return verdict
        if verdict.differs and _may_have_folded_elsewhere(operand):
            unfolded = operand.unfolded()
            if (other := self._verdict_of(unfolded)).sound:
                self.operand = unfolded
                return other
        if surroundings.may_be_transposed(operand, self.siblings.matching):
            for transposed in _transpositions(operand):
                if (other := self._verdict_of(transposed)).sound or other.local:
                    self.operand = transposed
                    self._moved = "reshaped"
                    return other
        if operand.match and operand.role is Role.BIAS and _is_added_again(operand, self._verdict_of):
            layer = operand.match.target
            message = f"it is added {len(layer.biases)} times: by {layer.node.label} itself, and by the Add after it"
            self.fault = WEIGHT_MISMATCH.at(self.name, message, _ADDED_AGAIN_HINT)
        return verdict

    def _verdict_of(self, operand: Operand) -> Verdict:
        source = operand.source
        found = operand.found
        assert found is not None
        try:
            if not operand.how and _stored_alike(source, found) and source.tensor.same_bytes(found.tensor):
                return IDENTICAL
            return decide(self._pair_of(operand))
        except ShapeMismatch as error:
            return Verdict(State.MISSHAPEN if found.size == source.size else State.UNREAD, remark=str(error))
        except DECODE_ERRORS as error:
            return Verdict(State.UNREAD, remark=f"it cannot be decoded: {error}")

    def use(self) -> Use:
        match = self.match
        use = super().use()
        error = self.verdict.deviation
        if self.read.parts and error and error.correlation >= thresholds.MIN_CORRELATION:
            return use._replace(doubt=_ROUNDED_TERMS)
        is_changed_constant = not self.is_weight and self.verdict.state is State.WRONG
        is_rewritten = is_changed_constant and match and surroundings.is_beside_rewrite(match, self.siblings.matching)
        if is_setting(self.operand) and (is_rewritten or not self.is_certain):
            return use._replace(doubt=_LEFT_TO_THE_GRAPH)
        if is_rewritten:
            return use._replace(doubt=_BESIDE_REWRITE)
        return use

    def form(self) -> Hashable:
        """A weight behind a plain DequantizeLinear, with all of its tensors in memory, is stacked by its bytes."""
        operand = self.operand
        found = self.found
        site = found.site
        if operand.role is not Role.WEIGHT or operand.how or self._pair or operand.source.links or found.links != 1:
            return None
        if site is None or site.node.op != "DequantizeLinear" or site.block or site.scale is None:
            return None
        tensors = self._tensors()
        if not all(tensor and isinstance(tensor.payload, bytes) for tensor in tensors):
            return None
        source, codes, scale, *zero = filter(None, tensors)
        is_usual = source.dtype is scale.dtype is FLOAT and codes.dtype.bits >= 8 and source.shape == codes.shape
        if not is_usual or (zero and (zero[0].size, zero[0].dtype) != (scale.size, codes.dtype)):
            return None
        return site.axis, codes.dtype.code, codes.shape, scale.shape, len(zero), self.match and self.match.source.groups

    def _tensors(self) -> list[Tensor | None]:
        site = self.found.site
        assert site is not None
        values = (self.read.stored, self.found.stored, site.scale, site.zero_point)
        return [value.tensor for value in values if value]

    def stacked(self, batch: Sequence[Self]) -> Stack:
        stored = self.pair.stored.encoded()
        assert stored is not None
        shapes = (stored.shape, stored.shape, *[block_counts(stored.shape, stored.group)] * 2)
        columns = zip(*(each._tensors() for each in batch), strict=True)
        parts = [stack(column).reshape(len(batch), *shape) for column, shape in zip(columns, shapes, strict=False)]
        expected, codes, scales, *zeros = parts
        return Stack(expected, codes, scales, zeros[0] if zeros else None)


def is_setting(operand: Operand) -> bool:
    """Whether it is a scalar or the like, which says how an operator works and is no layer's weight or bias."""
    return operand.role is Role.OTHER and operand.source.size <= MAX_SETTING


def _may_have_folded_elsewhere(operand: Operand) -> bool:
    """A Mul can vanish into the next operator instead. A BatchNormalization has nowhere else to go."""
    if operand.role is not Role.WEIGHT or operand.match is None or not operand.match.folded:
        return False
    return all(step.kind != SCALE_SHIFT for step in operand.match.folded)


def _transpositions(operand: Operand) -> Iterable[Operand]:
    """Yield a constant with its axes in each order that fits: a Transpose may have been pushed into it."""
    source = operand.source
    found = operand.found
    if found is None or found.size != source.size or not len(source.shape) <= len(found.shape) <= MAX_TRANSPOSED_RANK:
        return
    shape = (1,) * (len(found.shape) - len(source.shape)) + source.shape
    for perm in permutations(range(len(shape))):
        if permuted(found.shape, perm) == shape:
            yield replace(operand, found=found.transposed(perm))


def _stored_alike(source: Constant, found: Constant) -> bool:
    """Whether the two stored tensors reach the layer in the same layout, so that their bytes can be compared."""
    if not (source.links or found.links):
        return source.shape == found.shape
    floats = found.unrounded or found
    if floats.is_quantized or source.is_quantized or source.size != source.tensor.size:
        return False
    return source.perm is not None and (floats.shape, floats.perm) == (source.shape, source.perm)


def _is_added_again(operand: Operand, verdict_of: Callable[[Operand], Verdict]) -> bool:
    """Whether the layer has more biases than its source, and each is the source's."""
    source = operand.source
    match = operand.match
    if match is None or match.folded or not 0 < len(match.source.biases) < len(match.target.biases):
        return False
    biases = (Operand(source, bias.constant, Role.OTHER) for bias in match.target.biases)
    return all(verdict_of(bias).exact for bias in biases)


def _stored_as(found: Constant) -> str:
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
