"""Check sound quantizations of trained models, and print a Markdown table of what quantvet says about them.

    python -m venv .bench/venv && . .bench/venv/bin/activate
    pip install -r benchmarks/requirements-trained.txt
    python benchmarks/trained.py [--run] [FAMILY | FAMILY/VARIANT]...

The first run downloads four models from Hugging Face and builds about 4 GB of files; later runs reuse them.
Exits 1 if a check raises an error, verifies under 99% of the weights, compares under 99% of the nodes, or was given
a model that is not sound.
"""

import argparse
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MIN_VERIFIED = 0.99
MIN_COMPARED = 0.99
# A variant counts as sound if its output error is under half the signal in amplitude.
MIN_OUTPUT_SQNR_DB = 6.0
COLUMNS = ("Model", "Variant", "Output SQNR", "Verdict", "Warnings", "Verified", "Compared", "Worst weight SQNR")


def measurements(cache: Path, family: str, variant: str) -> dict[str, float]:
    """Build the variant unless it is cached, in a process of its own, since Quark keeps state between runs."""
    from trained_build import build

    marker = cache / family / f"{variant}.json"
    if not marker.exists():
        print(f"building {family}/{variant}", file=sys.stderr)
        # The tools print to standard output, which is the table's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
            pool.submit(build, cache / family, family, variant).result()
    return json.loads(marker.read_text())


def check(command: list[str], folder: Path, variant: str, run: bool) -> tuple[list[str], list[str]]:
    """Return the table's cells from the verdict on, and what is wrong."""
    words = ["check", str(folder / variant / "model.onnx"), "--source", str(folder / "source/model.onnx")]
    words += ["--format", "json", *(["--run"] if run else [])]
    done = subprocess.run([*command, *words], capture_output=True, text=True)
    try:
        report = json.loads(done.stdout)
    except ValueError:
        return ["no report"], [f"exit {done.returncode} without a report: {done.stderr.strip()[-300:]}"]
    steps = {step["step"]: step for step in report["models"][0]["steps"]}
    findings = [finding for step in steps.values() for finding in step["findings"]]
    warnings = sorted({f"`{finding['rule']}`" for finding in findings if finding["severity"] == "warning"})
    faults = [f"{f['rule']} {f['subject']}: {f['message']}" for f in findings if f["severity"] == "error"]
    if done.returncode and not faults:
        faults.append(f"exit {done.returncode}")
    weights = steps["weights"]["facts"]
    verified = weights.get("verified_fraction") or 0
    worst = min((layer["sqnr_db"] for layer in weights.get("worst_layers", ())), default=None)
    if verified < MIN_VERIFIED:
        faults.append(f"only {verified:.2%} of the weights verified")
    compared = steps["graph"]["facts"].get("compared_fraction") or 0
    if compared < MIN_COMPARED:
        faults.append(f"only {compared:.2%} of the nodes compared")
    cells = [
        "pass" if report["ok"] else "fail",
        ", ".join(warnings) or "none",
        f"{verified:.2%}",
        f"{compared:.2%}",
        "" if worst is None else f"{worst:.1f} dB",
    ]
    if run:
        cells.append(steps["outputs"]["status"])
    return cells, faults


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="FAMILY[/VARIANT]", help="default: all")
    parser.add_argument("--run", action="store_true", help="also the outputs step, on the inputs that it makes up")
    parser.add_argument("--command", help="default: quantvet from the project's .venv")
    parser.add_argument("--cache", type=Path, default=ROOT / ".bench/trained")
    options = parser.parse_args()
    command = shlex.split(options.command) if options.command else [str(ROOT / ".venv/bin/quantvet")]
    cache = options.cache.resolve()

    from trained_build import FAMILIES

    cases = [(family, variant) for family in FAMILIES for variant in FAMILIES[family].variants]
    if unknown := set(options.names) - {*FAMILIES, *map("/".join, cases)}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")

    columns = [*COLUMNS, *(["Outputs step"] if options.run else [])]
    print_row(columns)
    print_row(["---"] * len(columns))
    failures = []
    for family, variant in cases:
        if options.names and not {family, f"{family}/{variant}"} & set(options.names):
            continue
        facts = measurements(cache, family, variant)
        cells, faults = check(command, cache / family, variant, options.run)
        if not facts["output_sqnr_db"] >= MIN_OUTPUT_SQNR_DB:
            faults.append("the variant does not track its source, so it is no evidence")
        moved = f" ({facts['moved_codes']:.0%} of codes moved)" if "moved_codes" in facts else ""
        print_row([family, f"`{variant}`{moved}", f"{facts['output_sqnr_db']:.1f} dB", *cells])
        failures += [f"{family}/{variant}: {fault}" for fault in faults]
    for failure in failures:
        print(failure, file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
