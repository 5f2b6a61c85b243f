"""Writes the manual's table of architectures from the records of the pairs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.architectures.sweep import HARMLESS_DECIBELS
from validator.architectures.llama_cpp.catalogue import ARCHITECTURES
from validator.architectures.llama_cpp.names import generated
from validator.architectures.llama_cpp.transforms import Split

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
MARKER = "<!-- The rest of this page is written by `python -m benchmarks.architectures`. -->"

Records = Mapping[str, Mapping[str, Any]]


def write(records: Records) -> None:
    introduction = PAGE.read_text().partition(MARKER)[0]
    PAGE.write_text(introduction + "\n".join([MARKER, *_lines(records)]) + "\n")


def totals(records: Records) -> Iterator[str]:
    stages = Counter(record["stage"] for record in records.values())
    run = [record for record in records.values() if record["stage"] == "run"]
    names = {record["architecture"] for record in run}
    statuses = Counter(record.get("status") for record in run)
    harmful = Counter(status for record in run for _, _, status in record.get("harmful", ()))
    yield (
        f"Of {len(records)} pairs, llama.cpp runs {len(run)}, of {len(names)} architectures; "
        f"{sum(map(_agrees, run))} of those agree with torch."
    )
    yield f"{statuses['success']} are `success`, {statuses['partial']} `partial` and {statuses['failed']} fail."
    renamed = Counter(record.get("status_if_unknown") for record in run)
    yield f"Under the name of an unknown architecture, {renamed['partial']} are `partial` and {renamed['failed']} fail."
    false = sum(len(record.get("false_links", ())) for record in run)
    links = sum(record.get("links", 0) for record in run)
    yield f"A factor was moved along each of {links:,} links; {false} kinds of them changed the output."
    swept = sum("harmful" in record for record in run)
    edits = f"Of the {harmful.total():,} harmful edits that were tried on {swept} pairs"
    yield f"{edits}, {harmful['failed']:,} fail and {harmful['success']} are `success`."
    not_made = stages["not built"] + stages["not converted"]
    yield f"Another {stages['not run']} pairs are converted and not run, and {not_made} are not made."


def _agrees(record: Mapping[str, Any]) -> bool:
    return bool(record.get("decibels", 0) >= HARMLESS_DECIBELS)


def _lines(records: Records) -> Iterator[str]:
    yield from ("", "## Results", "", *totals(records))
    yield from ("", "## Known", "", "| Architecture | `model_type` | Beyond renaming and stacking | Confirmed by |")
    yield "|---|---|---|---|"
    tables = generated()["architectures"]
    for name, architecture in sorted(ARCHITECTURES.items()):
        own = [record for record in records.values() if record.get("architecture") == name]
        steps = dict.fromkeys("split" if isinstance(step, Split) else step.how for step in architecture.steps)
        model_types = ", ".join(tables[name].get("model_types", "").split())
        yield f"| `{name}` | {model_types} | {', '.join(steps)} | {_evidence(own)} |"
    unknown = ", ".join(f"`{name}`" for name in tables if name not in ARCHITECTURES and name != "clip")
    yield from ("", "## Not known", "", unknown, "", "## Pairs that fall short", "", "| Class | Why |", "|---|---|")
    for name, record in records.items():
        if shortfall := _shortfall(record):
            yield f"| {name} | {shortfall.replace('|', '/')} |"


def _evidence(records: list[Mapping[str, Any]]) -> str:
    followed = [record for record in records if not record["departures"]]
    if any(map(_agrees, followed)):
        return "logits"
    return "converter" if followed else "reading"


def _shortfall(record: Mapping[str, Any]) -> str:
    parts = [f"{record['stage'].capitalize()}: {record['reason']}"] if "reason" in record else []
    if "llama_encode" in record.get("reason", ""):
        parts = ["Not run: llama-debug, which gives the logits, runs no encoder-decoder"]
    if "decibels" in record and not _agrees(record):
        parts.append(f"llama.cpp agrees with torch only to {record['decibels']} dB")
    if record.get("status", "success") != "success":
        rules = dict.fromkeys(f"`{finding.split()[1]}`" for finding in record["findings"])
        parts.append(f"Our status is `{record['status']}`" + (f", with {', '.join(rules)}" if rules else ""))
    if record.get("defect"):
        parts.append(f"That is right: {record['defect']}")
    return ". ".join(parts)
