"""The route from a GGUF source: tensors are matched by name."""

from __future__ import annotations

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.checks.weights.tensors import added_tensor, check_tensors, incomparable
from validator.formats.gguf.expected import Expectation
from validator.formats.gguf.file.reader import EMBEDDING, OUTPUT, GgufModel
from validator.formats.gguf.file.tensor_info import TensorInfo
from validator.job import Job
from validator.report import StepName, StepResult
from validator.weights.correspond import Correspondence, Line, Unpaired
from validator.weights.pair import is_matrix
from validator.weights.summary import FileSizes


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    source = job.reference
    model = job.quantized
    if source.gap and not source.tensors:
        return StepResult.blocked(StepName.WEIGHTS, source.gap)
    originals = _originals(source, model)
    absent = [
        _rule_on_absent(tensor, source, model) for name, tensor in source.tensors.items() if name not in model.tensors
    ]
    # What the source seems to lack may be in the part of it that cannot be read.
    spare = [] if source.gap else [tensor for name, tensor in model.tensors.items() if name not in originals]
    added = [added_tensor(tensor, f"the source has no such {tensor.describe()}") for tensor in spare]
    expectations = {}
    for name, original in originals.items():
        tensor = model.tensors[name]
        expected = Expectation(original.name, codecs.values_of(original), (original.data,), is_conversion=True)
        if obstacle := tensor.obstacle or original.obstacle or _why_incomparable(tensor, original, job):
            absent.append(incomparable(tensor, expected, obstacle))
        else:
            expectations[name] = expected
    sizes = FileSizes(source.size, model.size)
    return check_tensors(job, expectations, Correspondence(absent=absent, added=added, sizes=sizes, gap=source.gap))


def _originals(source: GgufModel, model: GgufModel) -> dict[str, TensorInfo]:
    """Find the source of each of the model's tensors that has one."""
    originals = {name: tensor for name, tensor in source.tensors.items() if name in model.tensors}
    is_tied = EMBEDDING in source.tensors and OUTPUT not in source.tensors and not source.gap
    if is_tied and OUTPUT in model.tensors:
        originals[OUTPUT] = source.tensors[EMBEDDING]
    return originals


def _why_incomparable(tensor: TensorInfo, original: TensorInfo, job: Job[GgufModel, GgufModel]) -> str | None:
    if tensor.type == original.type:
        return None
    second_scale = f"{tensor.name.removesuffix('.weight')}.scale"
    if second_scale in job.quantized.tensors and second_scale not in job.reference.tensors:
        return f"it has a second scale in {second_scale}"
    if not codecs.can_decode(original.type):
        return f"the gguf package cannot decode {original.type.name}"
    return None


def _rule_on_absent(original: TensorInfo, source: GgufModel, model: GgufModel) -> Unpaired:
    name = original.name
    line = Line(name, original.size, original.nbytes or original.size, is_matrix(original.shape))
    if model.gap:
        return Unpaired(line, None, model.gap)
    if name == OUTPUT and _is_same(original, source.tensors.get(EMBEDDING)):
        return Unpaired(line, matters=False)  # the runtime uses the embedding
    message = f"the source has it as {original.describe()}, but the model has no tensor of this name"
    if name == OUTPUT:
        message += f", so llama.cpp would use {EMBEDDING} in its place"
    return Unpaired(line, True, message)


def _is_same(tensor: TensorInfo, other: TensorInfo | None) -> bool:
    if other is None or tensor.obstacle or other.obstacle:
        return False
    return tensor.shape == other.shape and tensor.data.same_bytes(other.data)
