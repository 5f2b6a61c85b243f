"""Do headers, shards and index agree, and is no tensor missing, doubled or left over?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from validator.formats.safetensors import companions
from validator.formats.safetensors.checks import contents, faults, loading
from validator.formats.safetensors.file import names
from validator.formats.safetensors.file.checkpoint import Checkpoint, Index
from validator.formats.safetensors.file.header import Header
from validator.formats.safetensors.layout import layout_of
from validator.job import Job
from validator.report import Finding, Rule, StepName, StepResult, first_few
from validator.report.facts.integrity import IntegrityFacts
from validator.rules import reading
from validator.rules import safetensors as rules
from validator.system.errors import Damage, ReadError
from validator.system.patterns import glob_matcher

MAX_NAMED = 3
SAVE_AGAIN = "Save the checkpoint again with the safetensors package."


def run(job: Job[Checkpoint, Checkpoint]) -> StepResult:
    model = job.quantized
    findings = [*_unreadable_shards(model), *_repeated_tensors(model), *_index_findings(model), *_unused_files(model)]
    for header in model.headers:
        findings += _header_findings(header)
    if not model.tensors and not model.gap:
        findings.append(reading.FILE_EMPTY.at(model.shards[0].name, "the checkpoint holds no tensors"))
    layout = layout_of(model)
    findings += faults.findings_for(layout, faults.STRUCTURE)
    findings += loading.findings(job)
    copy = companions.consolidated(model)
    if copy and "vllm" not in job.settings.targets:  # or the target step says so
        findings += _unusable_copy(copy)
    if not model.gap:
        findings += contents.lost_head(model, job.source)
        if job.source is None:  # with one, the other steps say what differs
            findings += contents.contradictions(model, layout)
    facts = IntegrityFacts(tensor_count=len(model.tensors), size_bytes=model.size, shard_count=len(model.shards))
    unread = loading.unread_weights(model) or _unread_copy(copy, job)
    return StepResult(StepName.INTEGRITY, tuple(findings), facts, unread, incomplete=unread is not None)


def _unreadable_shards(model: Checkpoint) -> Iterator[Finding]:
    for shard in model.shards:
        error = shard.content
        if not isinstance(error, ReadError):
            continue
        if error.damage is Damage.DATA_MISSING:
            yield rules.SHARD_MISSING.at(shard.name, f"the checkpoint has {len(model.shards)} shards, but not this one")
        elif error.damage is Damage.DATA_OUTSIDE:
            yield rules.INDEX_MISMATCH.at(shard.name, error.message)
        else:
            yield reading.BY_DAMAGE[error.damage].at(shard.name, error.message)


def _header_findings(header: Header) -> Iterator[Finding]:
    cut_off = []
    for tensor in header.tensors.values():
        if tensor.problem is None:
            continue
        if tensor.problem.damage is Damage.TRUNCATED:
            cut_off.append(tensor.name)
        elif tensor.problem.damage is Damage.UNREADABLE:
            yield reading.FILE_MALFORMED.at(tensor.name, tensor.problem.message, SAVE_AGAIN)
        else:
            yield reading.BY_DAMAGE[tensor.problem.damage].at(tensor.name, tensor.problem.message, SAVE_AGAIN)
    if cut_off:
        yield _listing(reading.FILE_TRUNCATED, header.file.name, "it ends before the data of", cut_off)
    if header.unclaimed_bytes:
        message = f"{header.unclaimed_bytes:,} bytes belong to no tensor, so the safetensors package refuses the file"
        yield reading.FILE_MALFORMED.at(header.file.name, message, SAVE_AGAIN)


def _listing(rule: Rule, subject: str, lead: str, listed: list[str]) -> Finding:
    return rule.at(subject, f"{lead} {first_few(listed, MAX_NAMED)}", related=listed)


def _repeated_tensors(model: Checkpoint) -> Iterator[Finding]:
    homes: dict[str, str] = {}
    for header in model.headers:
        for name in header.tensors:
            first = homes.setdefault(name, header.file.name)
            if first != header.file.name:
                yield rules.TENSOR_REPEATED.at(name, f"it is in {first} and in {header.file.name}")


def _index_findings(model: Checkpoint) -> Iterator[Finding]:
    shard_names = [shard.name for shard in model.shards]
    if model.index and not model.index.is_plain_utf8:
        message = "it starts with a byte order mark, or is UTF-16, and neither transformers nor vLLM parses that"
        yield rules.INDEX_MISMATCH.at(model.index.name, message, "Save it as UTF-8 without a byte order mark.")
    if model.index is None:
        if len(shard_names) > 1:
            message = f"the {len(shard_names)} shards have no index, without which transformers does not find them"
            yield rules.INDEX_MISMATCH.at(names.index_name(shard_names[0]), message)
    elif model.index.shard_names != shard_names:
        lead = f"the weights are in {shard_names[0]}, but the index, which vLLM and MLX go by, names"
        yield _listing(rules.INDEX_MISMATCH, model.index.name, lead, model.index.shard_names)
    else:
        yield from _misplaced_tensors(model, model.index)


def _misplaced_tensors(model: Checkpoint, index: Index) -> Iterator[Finding]:
    held = {header.file.name: header.tensors for header in model.headers}
    disagreements = defaultdict(list)
    for name, shard in index.weight_map.items():
        if shard in held and name not in held[shard]:
            disagreements["it names the wrong shard for" if name in model.tensors else "no shard holds"].append(name)
    for name in model.tensors:
        if name not in index.weight_map:
            disagreements["it lacks"].append(name)
    for lead, listed in disagreements.items():
        yield _listing(rules.INDEX_MISMATCH, index.name, lead, listed)


def _unused_files(model: Checkpoint) -> Iterator[Finding]:
    """Find shards of another save under the same name. A second copy under its own name, as Mistral ships, is fine."""
    used = {shard.name for shard in model.shards}
    own_index = names.index_name(model.headers[0].file.name)
    others = sorted(name for name in model.file_names - used if names.is_weights(name))
    unused = [name for name in others if names.index_name(name) == own_index]
    if unused:
        yield _listing(rules.FILE_UNUSED, unused[0], "the checkpoint does not include", unused)


def _unread_copy(copy: companions.Consolidated | None, job: Job[Checkpoint, Checkpoint]) -> str | None:
    """Say so if vLLM loads other weights than those that are compared, unless the user left them out."""
    if copy is None or copy.state is not companions.State.UNCHECKED or job.source is None:
        return None
    if glob_matcher(job.settings.ignore)(copy.name):
        return None
    return f"{copy.description}, though vLLM loads it in place of the checkpoint; delete it, or pass it to --ignore"


def _unusable_copy(copy: companions.Consolidated) -> Iterator[Finding]:
    if copy.state is not companions.State.UNCHECKED:
        message = f"{copy.description}, and vLLM loads it in place of the checkpoint"
        yield rules.FILE_UNUSED.at(copy.name, message, "Delete it, and params.json with it.")
