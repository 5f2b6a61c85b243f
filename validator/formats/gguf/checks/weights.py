"""Is each tensor of a GGUF model identical to its source, or a faithful encoding of it?"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from validator.formats.gguf.blocks import codecs
from validator.formats.gguf.blocks.differences import Differences, compare, share
from validator.formats.gguf.blocks.layouts import LAYOUTS
from validator.formats.gguf.checks.verdict import HINT, SHOWN_BYTES, block_counts, judge, statistics
from validator.formats.gguf.evidence.flaws import DEFECTS
from validator.formats.gguf.evidence.measure import Plan, measure
from validator.formats.gguf.evidence.tally import Tally
from validator.formats.gguf.file.imatrix import Imatrix
from validator.formats.gguf.file.reader import GgufModel, Tensor
from validator.formats.gguf.file.types import INSTALL, TensorType, block_types
from validator.formats.gguf.reference.libggml import Libggml, LibraryError
from validator.job import Job
from validator.report import Finding, StepResult
from validator.rules import gguf as gguf_rules
from validator.rules import weights as rules
from validator.tensors.lazy import Array
from validator.weights.ledger import LISTED, Class, Entry, conclude
from validator.weights.workers import in_parallel

OUTPUT, EMBEDDING = "output.weight", "token_embd.weight"
# Weights times Layout.cost that libggml encodes for one model: about five seconds.
ENCODING_BUDGET = 2**28
# Threads take this many weights at a time, so that they can share one huge tensor.
SPAN = 2**23


@dataclass
class _Books:
    entries: list[Entry] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    plans: list[Plan] = field(default_factory=list)

    def enter(self, source: Tensor, tensor: Tensor | None, verdict: Class, detail: str = "", **more: Any) -> None:
        name, size = (tensor or source).name, source.nbytes or source.elements
        entry = Entry(name, source.elements, size, verdict, detail, is_matrix=len(source.shape) > 1, **more)
        if tensor is not None:
            entry.stored_bits, entry.left_float = 8 * tensor.nbytes, tensor.type == source.type and tensor.type.is_float
        self.entries.append(entry)


def run(job: Job[GgufModel, GgufModel]) -> StepResult:
    source, model, settings = job.reference, job.quantized, job.settings
    if not block_types():
        return StepResult.blocked("weights", INSTALL)
    if source.gap and not source.tensors:
        return StepResult.blocked("weights", source.gap)
    books = _Books()
    with contextlib.ExitStack() as stack:
        imatrix = None
        if settings.imatrix:
            imatrix = stack.enter_context(contextlib.closing(Imatrix(settings.imatrix, settings.workspace)))
        library = stack.enter_context(Libggml(settings.libggml)) if settings.libggml else None
        _match(books, source, model, _Planner(model, library, imatrix))
        plans = _sampled(books.plans)
        tallies = _measure_all(plans, job)
    facts = _judge_all(books, plans, tallies, unused_imatrix=imatrix is not None and not any(p.imatrix for p in plans))
    failure = library.failure if library else None
    if failure and settings.libggml:
        books.findings.append(gguf_rules.LIBGGML_FAILED.at(settings.libggml.name, failure))
    result = conclude(books.entries, books.findings, settings, (source.size, model.size), facts)
    reason = failure or source.gap
    return replace(result, reason=reason, incomplete=True) if reason else result


def _match(books: _Books, source: GgufModel, model: GgufModel, planner: _Planner) -> None:
    """Settle what needs no decoding, and plan the rest."""
    pairs = []
    for name, origin in source.tensors.items():
        if name in model.tensors:
            pairs.append((origin, model.tensors[name]))
        elif model.gap:
            books.enter(origin, None, Class.UNVERIFIED, model.gap)
        elif name == OUTPUT and _is_copy(origin, source.tensors.get(EMBEDDING)):
            books.enter(origin, None, Class.REMOVED)  # the runtime uses the embedding, which is the same
        else:
            effect = f", so llama.cpp would use {EMBEDDING} in its place" if name == OUTPUT else ""
            message = f"the source has it as {origin.describe()}, but the model has no tensor of this name{effect}"
            books.findings.append(rules.TENSOR_MISSING.at(name, message))
            books.enter(origin, None, Class.WRONG)
    for name, tensor in model.tensors.items():
        if name in source.tensors or source.gap:
            continue
        if name == OUTPUT and EMBEDDING in source.tensors:
            pairs.append((source.tensors[EMBEDDING], tensor))
        else:
            books.findings.append(gguf_rules.TENSOR_ADDED.at(name, f"the source has no such {tensor.describe()}"))
    for origin, tensor in pairs:
        scale = f"{tensor.name.removesuffix('.weight')}.scale"
        if origin.shape != tensor.shape:
            message = f"it is {tensor.describe()}, but {origin.describe()} in the source"
            books.findings.append(rules.WEIGHT_MISMATCH.at(tensor.name, message, HINT))
            books.enter(origin, tensor, Class.WRONG)
        elif obstacle := tensor.obstacle or origin.obstacle:
            books.enter(origin, tensor, Class.UNVERIFIED, obstacle)
        elif origin.type == tensor.type or not origin.elements:
            change = _difference(origin, tensor)
            books.findings += [rules.TENSOR_CHANGED.at(tensor.name, change)] if change else []
            books.enter(origin, tensor, Class.WRONG if change else Class.IDENTICAL)
        elif scale in model.tensors and scale not in source.tensors:
            books.enter(origin, tensor, Class.UNVERIFIED, f"it has a second scale in {scale}")
        elif isinstance(plan := planner.plan(origin, tensor), str):
            books.enter(origin, tensor, Class.UNVERIFIED, plan)
        else:
            books.plans.append(plan)


def _is_copy(tensor: Tensor, other: Tensor | None) -> bool:
    if other is None or (tensor.type, tensor.shape) != (other.type, other.shape) or tensor.obstacle or other.obstacle:
        return False
    return all(map(np.array_equal, tensor.pieces(), other.pieces()))


def _difference(origin: Tensor, tensor: Tensor) -> str | None:
    """How a tensor that kept its type differs from its source."""
    total, first = Differences(), ""
    for was, now in zip(origin.pieces(), tensor.pieces(), strict=True):
        differences, at = compare(now, was)
        if len(at) and not first:
            found, expected = (_show(tensor.type, blocks[at[:1]]) for blocks in (now, was))
            first = f"{tensor.locate(total.blocks + int(at[0]))}, which is {found} for {expected} in the source"
        total = total.plus(differences)
    if not first:
        return None
    counted, unit = share(total.differing_blocks, total.blocks), "blocks" if tensor.type.is_quantized else "values"
    bits = share(total.differing_bits, total.bits)
    return f"it is still {tensor.type.name}, but {counted} {unit} differ, in {bits} bits; the first is {first}"


def _show(kind: TensorType, block: Array) -> str:
    with np.errstate(all="ignore"):
        return f"{codecs.decode(kind, block)[0, 0]:.9g}" if kind.is_float else block.tobytes()[:SHOWN_BYTES].hex()


class _Planner:
    def __init__(self, model: GgufModel, library: Libggml | None, imatrix: Imatrix | None) -> None:
        self.library, self.imatrix = library, imatrix
        # Without its first shard, nothing says that the file was made without an importance matrix.
        self.recorded = model.metadata is None or any(
            key.startswith("quantize.imatrix.") for key in model.metadata.values
        )
        self._requires: dict[TensorType, bool | None] = {}

    def requires_importance(self, kind: TensorType) -> bool | None:
        """None if libggml is not there to encode this type."""
        if self.library and kind not in self._requires:
            with contextlib.suppress(LibraryError):
                self._requires[kind] = self.library.requires_importance(kind)
        return self._requires.get(kind)

    def plan(self, origin: Tensor, tensor: Tensor) -> Plan | str:
        """The plan, or why there is none."""
        kind = tensor.type
        for side in (origin.type, kind):
            if not side.is_float and side.name not in LAYOUTS:
                return f"{origin.type.name} cannot be compared with {kind.name}"
            if not codecs.can_decode(side) and self.requires_importance(side) is None:
                return f"the gguf package cannot decode {side.name} (--libggml can)"
        if kind.is_float and not codecs.can_encode(kind):
            return f"{origin.type.name} cannot be compared with {kind.name}"
        plan = Plan(origin, tensor, self.library)
        in_python, steerable = codecs.can_encode(kind), plan.layout is not None and plan.layout.steered
        matrices = math.prod(tensor.shape[2:])
        covered = self.imatrix is not None and self.imatrix.covers(tensor.name, plan.width, matrices)
        informed = not (steerable and self.recorded) or (self.imatrix is not None and not covered)
        plan = replace(plan, steered=steerable and (self.recorded or covered), informed=informed)
        # One matrix may be given for several files. Python's exact check is not given up for one that records none.
        weighted = steerable and covered and (self.recorded or not in_python)
        if weighted or not in_python:
            requires = self.requires_importance(kind)
            if requires is not None and (weighted or not requires):
                plan = replace(plan, encoder="libggml")
                return replace(plan, imatrix=self.imatrix, informed=True) if weighted else plan
        return replace(plan, encoder="python" if in_python else None)


def _sampled(plans: list[Plan]) -> list[Plan]:
    """Give libggml every nth row, and at least one of each tensor."""
    cost = sum(plan.tensor.elements * plan.layout.cost for plan in plans if plan.layout and plan.encoder == "libggml")
    return [replace(plan, stride=max(1, math.ceil(cost / ENCODING_BUDGET))) for plan in plans]


def _measure_all(plans: Sequence[Plan], job: Job[GgufModel, GgufModel]) -> list[Tally | None]:
    """None for a tensor that only libggml could have decoded, had it not failed."""
    spans = [
        (index, start, min(start + SPAN // plan.width, plan.rows))
        for index, plan in enumerate(plans)
        for start in range(0, plan.rows, SPAN // plan.width)
    ]

    def work(span: tuple[int, int, int]) -> Tally | None:
        try:
            return measure(plans[span[0]], *span[1:])
        except LibraryError:
            return None

    sizes = [(stop - start) * plans[index].width for index, start, stop in spans]
    parts = in_parallel(work, spans, sizes, partial(job.progress, f"{job.quantized.path.as_posix()}: weights"))
    tallies: list[Tally | None] = [Tally() for _ in plans]
    for (index, _, _), part in zip(spans, parts, strict=True):
        if part is None or (total := tallies[index]) is None:
            tallies[index] = None
        else:
            total.add(part)
    return tallies


def _judge_all(
    books: _Books, plans: Sequence[Plan], tallies: Sequence[Tally | None], unused_imatrix: bool
) -> dict[str, Any]:
    """Enter the measured tensors, and give the facts about their blocks."""
    others_clean = 2 * sum(not tally.count(DEFECTS) for tally in tallies if tally) > len(tallies)
    rows, total, harmless = [], Differences(), Differences()
    for plan, tally in zip(plans, tallies, strict=True):
        if tally is None:
            books.enter(plan.source, plan.tensor, Class.UNVERIFIED, "libggml failed while decoding it")
            continue
        verdict = judge(plan, tally, others_clean)
        exact = tally.differences.blocks == tally.blocks and not tally.differences.differing_blocks
        books.enter(plan.source, plan.tensor, verdict.kind, verdict.detail, sqnr_db=tally.sqnr_db, exact=exact)
        books.findings += [verdict.finding] if verdict.finding else []
        rows.append(statistics(plan, tally, verdict))
        total = total.plus(tally.differences)
        if verdict.kind is Class.QUANTIZED:
            harmless = harmless.plus(tally.differences)
    blocks, bad = (sum(row[key] for row in rows) for key in ("total", "bad"))
    rows.sort(key=lambda row: (-row["bad_share"], -row["differing_share"], row["name"]))
    if harmless.differing_blocks:
        first = next(row["name"] for row in rows if row["differing"] and not row["bad"])
        books.findings.append(gguf_rules.BLOCKS_DIFFER.at(first, f"in the sound tensors, {harmless}"))
    books.findings += _coverage(rows, unused_imatrix)
    return {
        "blocks": block_counts(blocks, bad, total),
        "rows": sum(row["rows"] for row in rows),
        "rows_compared": sum(row["rows_compared"] for row in rows),
        "differing_tensors": [row for row in rows if row["bad"] or row["differing"]][:LISTED],
    }


def _coverage(rows: list[dict[str, Any]], unused_imatrix: bool) -> Iterator[Finding]:
    rule = gguf_rules.REFERENCE_PARTIAL
    if alone := [row for row in rows if row["reference"] is None]:
        kinds = ", ".join(sorted({row["type"] for row in alone}))
        message = f"{len(alone):,} of {len(rows):,} tensors ({kinds}) were decoded and judged with no reference encoder"
        yield rule.at(alone[0]["name"], message)
    sampled = [row for row in rows if row["reference"] == "libggml"]
    compared, total = (sum(row[key] for row in sampled) for key in ("rows_compared", "rows"))
    if compared < total:
        yield rule.at("libggml", f"libggml encoded {share(compared, total)} rows; all rows were decoded and judged")
    if unused_imatrix:
        yield rule.at(
            "imatrix",
            "no reference was encoded with it: that takes --libggml, and a tensor that was made with an entry of it",
        )
