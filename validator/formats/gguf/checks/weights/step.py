"""The route from a GGUF source: tensors are matched by name."""

from __future__ import annotations

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.checks.weights.tensors import added_tensor, check_tensors, incomparable, lost_tensor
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
    originals = dict(source.tensors)
    if EMBEDDING in originals and OUTPUT in model.tensors and not source.gap:
        originals.setdefault(OUTPUT, originals[EMBEDDING])  # a tied head may be stored all the same
    absent = [_rule_on_absent(each, source, model) for name, each in originals.items() if name not in model.tensors]
    expectations = {}
    for name in filter(model.tensors.__contains__, originals):
        tensor, original = model.tensors[name], originals[name]
        expected = Expectation(original.name, codecs.values_of(original), (original.data,), is_conversion=True)
        if obstacle := tensor.obstacle or original.obstacle or _why_incomparable(tensor, original, job):
            absent.append(incomparable(tensor, expected, obstacle))
        else:
            expectations[name] = expected
    # What the source seems to lack may be in the part of it that cannot be read.
    spare = [] if source.gap else [tensor for name, tensor in model.tensors.items() if name not in originals]
    added = [added_tensor(tensor, f"the source has no such {tensor.describe()}") for tensor in spare]
    sizes = FileSizes(source.size, model.size)
    return check_tensors(job, expectations, Correspondence(absent=absent, added=added, sizes=sizes, gap=source.gap))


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
    embedding = source.tensors.get(EMBEDDING) if name == OUTPUT and not model.gap else None
    is_readable = embedding and not (original.obstacle or embedding.obstacle)
    if embedding and is_readable and embedding.shape == original.shape and original.data.same_bytes(embedding.data):
        return Unpaired(line, matters=False)  # the runtime uses the embedding
    return lost_tensor(name, line, f"the source has it as {original.describe()}", model)
