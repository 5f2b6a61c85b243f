"""The route from an ONNX source: layers are matched by their place in the two graphs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial

from validator.formats.onnx.checks.weights import coverage, surroundings
from validator.formats.onnx.checks.weights.counterpart import Context, is_setting
from validator.formats.onnx.checks.weights.promise import quantizer_of
from validator.formats.onnx.file.model import OnnxModel, Value
from validator.formats.onnx.graph.constants import DECODE_ERRORS, is_neutral
from validator.formats.onnx.match.counterparts import Counterparts, counterparts
from validator.formats.onnx.match.matching import Matching
from validator.formats.onnx.match.operands import Operand, Role
from validator.formats.onnx.schemes import sites
from validator.job import Job
from validator.report import StepResult
from validator.tensors.encoded import Encoded
from validator.tensors.tensor import Tensor
from validator.weights.correspond import Correspondence, Counterpart, Line, Unpaired
from validator.weights.links import Link
from validator.weights.pair import WeightPair, is_matrix
from validator.weights.step import check_weights
from validator.weights.summary import FileSizes

# Values. A shorter constant of a norm may be a shape or an epsilon rather than a gain.
MIN_GAIN = 6


def run(job: Job[OnnxModel, OnnxModel]) -> StepResult:
    source = job.reference
    model = job.quantized
    found = counterparts(source, model)
    context = Context(found)
    losses = _Losses(found, context)
    absent = [each for operand in found.operands if operand.found is None for each in losses.rule_on(operand)]
    twins = {parts[0].name: parts for parts in model.sparse}
    sparse = [_sparse(parts, twins.get(parts[0].name)) for parts in source.sparse if _is_readable_float(parts[0])]
    correspondence = Correspondence(
        pairs=[*context.pairs, *(each for each in sparse if isinstance(each, Counterpart))],
        absent=[*absent, *_unused(source, found.operands), *(each for each in sparse if isinstance(each, Unpaired))],
        sizes=FileSizes(source.size, model.size),
        quantizer=quantizer_of(found.matching.target),
        links=partial(_links, found.matching),
        findings=list(coverage.check(source, found, job.settings.quant_config)),
        decode_errors=DECODE_ERRORS,
    )
    result = check_weights(job, correspondence)
    context.pairs.clear()  # they refer to it, and the command collects no cycles while a model is open
    return result


def _links(matching: Matching, pairs: Sequence[Counterpart]) -> list[Link]:
    from validator.formats.onnx.checks.weights.links import links_of

    return links_of(matching.source, matching, pairs)


class _Losses:
    """Says of each source constant without a counterpart whether the model can do without it."""

    def __init__(self, found: Counterparts, context: Context) -> None:
        self.found = found
        self.context = context
        self.could_have_moved = cache(self._could_have_moved)

    def rule_on(self, operand: Operand) -> Iterator[Unpaired]:
        own, *terms = self.context.lines(operand)
        reader = "" if is_matrix(operand.source.shape) else _reader_of_vector(operand)
        if (is_setting(operand) and not reader) or (reader and not operand.also and is_neutral(operand.source)):
            yield from (Unpaired(line, matters=False) for line in (own, *terms))
        elif reader and not self.could_have_moved(operand.source.size):
            hosts = self.context.in_layers(surroundings.layers_around(self.found.matching.source, operand))
            if operand.role is Role.BIAS:  # what is added can only go into something else that is
                hosts = [each for each in hosts if not each.is_weight]
            message = f"{reader} reads it in the source, but no tensor of the quantized model can hold it"
            yield Unpaired(own, matters=True, reason=message, hosts=hosts)
            yield from (Unpaired(line, matters=True, hosts=hosts) for line in terms)
        else:
            yield from (Unpaired(line, None, "no counterpart was found") for line in (own, *terms))

    def _could_have_moved(self, size: int) -> bool:
        """Whether some constant that nothing accounts for can hold a vector of this size."""
        return not size or any(spare % size == 0 for spare in self._spare_sizes)

    @cached_property
    def _spare_sizes(self) -> set[int]:
        matching = self.found.matching
        layers = (layer for layer in matching.target.all if layer not in matching.taken)
        spare = [constant for layer in layers for constant in layer.constants]
        smoothings = filter(None, (match.smoothing for match in matching.matches.values()))
        factors = {constant.stored for layer in smoothings for constant in layer.constants}  # the weights undo these
        return {constant.size for constant in (*spare, *self.found.unclaimed) if constant.stored not in factors}


def _reader_of_vector(operand: Operand) -> str:
    """Name the layer whose bias or gain this is. Other constants, such as bounds and masks, can go without trace."""
    if operand.match:
        is_bias = operand.match.certain and operand.role is Role.BIAS
        return operand.match.source.node.label if is_bias else ""
    if operand.source.size < MIN_GAIN:
        return ""
    return next((node.label for node in operand.source.stored.consumers if node.op.endswith("Normalization")), "")


def _unused(source: OnnxModel, operands: Sequence[Operand]) -> Iterator[Unpaired]:
    accounted: set[Value | None] = {value for operand in operands for value in operand.stored}
    listed = source.derived(sites)
    accounted.update(value for each in listed.values() for site in each for value in (site.scale, site.zero_point))
    for value in source.constants:
        if value not in accounted and value.tensor and _is_readable_float(value.tensor):
            yield Unpaired(Line.of(value.tensor), matters=False)


def _is_readable_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_float and tensor.readable


def _sparse(parts: Sequence[Tensor], twin: Sequence[Tensor] | None) -> Counterpart | Unpaired:
    """No quantizer touches a sparse tensor."""
    values = parts[0]
    if twin and all(map(_are_same, parts, twin)):
        return Counterpart.of(WeightPair(values.name, values, values.dtype, Encoded.plain(values)))
    return Unpaired(Line.of(values), None, "it is sparse, and has changed")


def _are_same(ours: Tensor, theirs: Tensor) -> bool:
    return ours.readable and theirs.readable and ours.same_bytes(theirs)
