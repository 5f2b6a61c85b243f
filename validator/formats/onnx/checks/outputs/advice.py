"""`--advise`: the ranked `nodes_to_exclude`, as facts and as a note to paste from."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from validator.formats.onnx.checks.outputs import shared
from validator.formats.onnx.checks.outputs.breakdown import Breakdown
from validator.formats.onnx.file.model import Node
from validator.formats.onnx.graph.constants import DECODE_ERRORS
from validator.formats.onnx.runtime.advice.roundings import Roundings
from validator.formats.onnx.runtime.advice.search import Advice, Prefix, advise
from validator.formats.onnx.runtime.bench import Bench, Runs
from validator.report import Finding, plural
from validator.report.facts.outputs import Exclusion
from validator.rules import outputs as rules
from validator.runners.failures import RunFailure
from validator.steps.outputs.step import report_progress

# A list that gains less than this is within what one quantization differs from the next.
MIN_GAIN_DB = 1.0
# The note spells out the shortest prefix that gains one bit of precision, or else the whole list.
GOOD_GAIN_DB = 6.0


class Exclusions(NamedTuple):
    rows: tuple[Exclusion, ...]
    findings: tuple[Finding, ...] = ()
    undone: str | None = None
    """Why there is no advice, if it could not be worked out."""


def advise_exclusions(job: shared.OnnxJob, bench: Bench, runs: Runs, breakdown: Breakdown) -> Exclusions:
    def progress(done: float) -> None:
        report_progress(job, done, ", measuring what each node costs")

    try:
        roundings = Roundings(breakdown.source, bench.quantized, breakdown.twin.weights.values)
        advice = advise(bench, runs, roundings, job.settings.run.advise_seconds, progress)
    except (RunFailure, *DECODE_ERRORS) as error:
        return Exclusions((), undone=f"no advice can be given, as the source does not run with its roundings: {error}")

    subject = job.pair.quantized.as_posix()
    if not advice.prefixes or not _gain(advice, advice.prefixes[-1]) >= MIN_GAIN_DB:
        message = "no named node was found whose exclusion would improve the outputs" + _limits(advice, bench)
        hint = "Try finer scales, more bits or another calibration instead."
        return Exclusions((), (rules.NODES_TO_EXCLUDE_ADVISED.at(subject, message, hint),))
    message = _describe(advice, roundings.layers) + _limits(advice, bench)
    names = [prefix.node.name for prefix in advice.prefixes]
    return Exclusions(
        tuple(map(_row, advice.prefixes)), (rules.NODES_TO_EXCLUDE_ADVISED.at(subject, message, related=names),)
    )


def _gain(advice: Advice, prefix: Prefix) -> float:
    return prefix.quality.sqnr_db - advice.start.sqnr_db


def _row(prefix: Prefix) -> Exclusion:
    return Exclusion(
        node=prefix.node.name,
        sqnr_db=round(prefix.quality.sqnr_db, 2),
        cosine=round(prefix.quality.cosine, 6),
        size_bytes=prefix.size_bytes,
    )


def _describe(advice: Advice, became: Mapping[Node, Node]) -> str:
    prefixes = advice.prefixes
    chosen = next((prefix for prefix in prefixes if _gain(advice, prefix) >= GOOD_GAIN_DB), prefixes[-1])
    nodes = [prefix.node for prefix in prefixes[: prefixes.index(chosen) + 1]]
    names = [name for node in nodes for name in _names_to_exclude(node, became.get(node, node))]
    return (
        f"with {plural(len(nodes), 'node')} left in float, expect a cosine of {chosen.quality.cosine:.3f} "
        f"({chosen.quality.sqnr_db:.1f} dB) in place of {advice.start.cosine:.3f} ({advice.start.sqnr_db:.1f} dB), "
        f"at {chosen.size_bytes / 1e6:,.1f} MB: nodes_to_exclude={json.dumps(names, ensure_ascii=False)}"
    )


def _names_to_exclude(node: Node, became: Node) -> Iterator[str]:
    """onnxruntime's dynamic quantizer turns a Gemm into a MatMul of another name before it reads the list."""
    yield node.name
    if node.op == "Gemm" and became.name.startswith(f"{node.name}_MatMul"):
        yield f"{node.name}_MatMul"


def _limits(advice: Advice, bench: Bench) -> str:
    text = ""
    if advice.ran_out_of_time:
        text += "; the time ran out before every node was measured, so raise --advise-seconds for a better list"
    if bench.is_generated:
        text += "; this rests on made-up inputs, so give real ones with --inputs"
    return text
