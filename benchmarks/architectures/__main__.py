"""Follow llama.cpp's converter through every architecture that transformers can build.

    python -m benchmarks.architectures [STAGE]... [--only PATTERN] [--sample EDITS]

The stages, all by default:

build   Make each tiny pair, and compare llama.cpp's output at F32 with torch's. Needs torch and sentencepiece.
names   Write validator/architectures/llama_cpp/names.json.
check   Hold our account of the converter to its F32 file, and check the Q8_0 file.
unknown Check that file under the name of an architecture that is not known.
links   Move a factor along each link that we take for certain, and let llama.cpp say whether the output stays.
sweep   Edit each key and each kind of tensor, let llama.cpp say what does harm, and check those files.
record  Write the tests' record of what the converter does, tests/fixtures/conversions/architectures.json.xz.
table   Write docs/architectures.md.

Exits 1 if a file that llama.cpp runs as torch does fails, if a link is false, or if a harmful edit is `success`.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.architectures import converter
from benchmarks.architectures.forks import forked

RECORD = "pair.json"
Record = dict[str, Any]


def records(folder: Path, only: str = "") -> dict[str, Record]:
    paths = sorted(folder.glob(f"*/{RECORD}"))
    return {path.parent.name: json.loads(path.read_text()) for path in paths if re.search(only, path.parent.name)}


def updating(options: argparse.Namespace, *stages: str) -> Iterator[tuple[Path, Record]]:
    """Yield the folder and the record of each pair that got to one of these stages, and then save the record."""
    for name, record in records(options.folder, options.only).items():
        if record["stage"] in stages:
            yield options.folder / name, record
            (options.folder / name / RECORD).write_text(json.dumps(record))


def build(options: argparse.Namespace) -> None:
    import transformers
    from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401 (once, and not in each fork)

    from benchmarks.architectures import pairs, recipes

    for name, recipe in recipes.recipes(set(converter.text_models()) & set(dir(transformers))).items():
        if re.search(options.only, name):
            record = pairs.make(recipe, options.folder / name)
            (options.folder / name / RECORD).write_text(json.dumps(record))
            print(name, record["stage"], record.get("reason") or f"{record['decibels']} dB")


def names(options: argparse.Namespace) -> None:
    from benchmarks.architectures import names

    pairs = {options.folder / name: record for name, record in records(options.folder).items()}
    # In a fork, so that the later stages import the catalogue with its new entries.
    forked(lambda: names.write(pairs), options.folder / "names.txt")


def check(options: argparse.Namespace) -> None:
    from benchmarks.architectures import checks

    for folder, record in updating(options, "run", "not run"):
        record["departures"] = checks.departures(folder)
        record["status"], record["findings"] = checks.verdict(folder / "Q8_0.gguf", folder / "source")
        if record["status"] != "success" or record["findings"] or record["departures"]:
            print(folder.name, record["status"], *record["departures"][:3], *record["findings"][:3], sep="\n    ")


def unknown(options: argparse.Namespace) -> None:
    from benchmarks.architectures.sweep import verdict_if_unknown

    for folder, record in updating(options, "run", "not run"):
        record["status_if_unknown"], findings = verdict_if_unknown(folder)
        if record["status_if_unknown"] != "partial":
            print(folder.name, record["status_if_unknown"], *sorted(findings)[:3], sep="\n    ")


def links(options: argparse.Namespace) -> None:
    from benchmarks.architectures.links import false_links

    for folder, record in updating(options, "run"):
        record["links"], record["false_links"] = false_links(folder, embeds=record["embeds"])
        if record["false_links"]:
            print(folder.name, "false links from", *record["false_links"])


def sweep(options: argparse.Namespace) -> None:
    from benchmarks.architectures.sweep import sweep

    for folder, record in updating(options, "run"):
        if record["status"] != "failed":  # or else every edit would fail for the wrong reason
            record["harmful"] = sweep(folder, embeds=record["embeds"], sample=options.sample, seed=options.seed)
            for _, edit, status in record["harmful"]:
                if status != "failed":
                    print(f"{folder.name}: {edit}: {status}")


def record(options: argparse.Namespace) -> None:
    from benchmarks.architectures import fingerprints

    fingerprints.write(
        [
            options.folder / name
            for name, each in records(options.folder, options.only).items()
            if "architecture" in each
        ]
    )


def table(options: argparse.Namespace) -> None:
    from benchmarks.architectures import support

    support.write(records(options.folder))
    print(*support.totals(records(options.folder)), sep="\n")


STAGES = {stage.__name__: stage for stage in (build, names, check, unknown, links, sweep, record, table)}


def _llama_cpp(options: argparse.Namespace) -> Path:
    from scripts.loaders.__main__ import LLAMA_CPP, llama_cpp_source

    return options.llama_cpp or llama_cpp_source(options.folder.parent, next(iter(LLAMA_CPP)))


def _is_wrong(record: Record) -> bool:
    from benchmarks.architectures.sweep import HARMLESS_DECIBELS

    is_sound = record.get("decibels", 0) >= HARMLESS_DECIBELS and not record.get("defect")
    # A difference that is a warning because this converter always makes it is an error from any other.
    status = record.get("status") if record.get("findings") else record.get("status_if_unknown")
    is_false_alarm = is_sound and "failed" in (record.get("status"), status)
    return (
        is_false_alarm
        or bool(record.get("false_links"))
        or any(status == "success" for _, _, status in record.get("harmful", ()))
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    parser.add_argument("--llama-cpp", type=Path, help="a source tree; by default the one that scripts/loaders pins")
    parser.add_argument("--folder", type=Path, default=Path(".bench/pairs"), help="where the pairs are kept")
    parser.add_argument("--only", default="", help="a regular expression for the names of the pairs")
    parser.add_argument("--sample", type=int, help="edits of each pair; by default all")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    stages = options.stages or list(STAGES)
    if strange := set(stages) - set(STAGES):
        parser.error(f"there is no stage {strange.pop()}")
    options.folder = options.folder.resolve()
    options.folder.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    # Threads do not survive a fork.
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TQDM_DISABLE="1")
    if {"build", "names", "record"} & set(stages):
        converter.load(_llama_cpp(options))
    for name, stage in STAGES.items():
        if name in stages:
            stage(options)
    return any(map(_is_wrong, records(options.folder, options.only).values()))


if __name__ == "__main__":
    sys.exit(main())
