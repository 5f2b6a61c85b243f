"""Measure the whole `quantvet check` command beside its peers, and print each figure with its target.

    python -m benchmarks.bench [ROW...] [--runs N] [--scale SHARE] [--no-slow-peers] [--no-one-core]

Figures are medians of alternating runs with a warm page cache, and ratios are of CPU time. Pairs are written when a row
first needs them, and take 45 GB in .bench/pairs in all. Exits with 1 if a target is missed or a run fails. Needs Linux
or macOS; the Q4_K_M rows and `llama-quantize` need llama.cpp in .tools or $LLAMA_CPP_PREFIX.
"""

from __future__ import annotations

import argparse
import fnmatch
import sys

from benchmarks import table
from benchmarks.measuring import Method, Row
from benchmarks.rows import all_rows
from benchmarks.table import Goal, Result
from benchmarks.timing import RunError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"names or globs among {', '.join(all_rows())}")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="runs of each command; 3 by default")
    parser.add_argument(
        "--scale",
        type=float,
        default=1.0,
        metavar="SHARE",
        help="multiply each size by this, such as 0.1; start-up then weighs more, and targets may be missed",
    )
    parser.add_argument("--small", action="store_const", const=0.02, dest="scale", help="the same as --scale 0.02")
    parser.add_argument("--no-slow-peers", action="store_true", help="leave out Quark, llama-quantize and the matcher")
    parser.add_argument("--no-one-core", action="store_true", help="leave out the wall time on one core and on two")
    return parser


def _measure(row: Row, method: Method) -> Result:
    try:
        return row.measure(method)
    except RunError as error:
        print(error, file=sys.stderr)
        return Result(("", "", ""), [Goal("", "", "a run failed", met=False)])


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.runs < 1 or not options.scale >= 0.001:
        parser.error("--runs takes a positive number, and --scale one of at least 0.001")
    rows = all_rows(options.scale)
    chosen: dict[str, Row] = {}
    for pattern in options.rows or ["*"]:
        names = fnmatch.filter(rows, pattern)
        if not names:
            parser.error(f"there is no row {pattern}; choose from {', '.join(rows)}")
        chosen.update({name: rows[name] for name in names})

    method = Method(options.runs, with_slow_peers=not options.no_slow_peers, with_one_core=not options.no_one_core)
    missed = []
    print(table.HEADER, flush=True)
    for name, row in chosen.items():
        result = _measure(row, method)
        print(*table.lines(row.title, result), sep="\n", flush=True)
        if any(goal.met is False for goal in result.goals):
            missed.append(name)
    print(f"\nMissed: {', '.join(missed)}." if missed else "\nEvery target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
