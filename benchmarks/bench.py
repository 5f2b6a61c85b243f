"""Measure the whole `quantvet check` command beside its peers, and print each figure with its target.

    python -m benchmarks.bench [ROW...] [--runs N] [--small]

Figures are medians of alternating runs with a warm page cache, and ratios are of CPU time. The pairs take 25 GB in
.bench/pairs. Exits with 1 if a target is missed or a run fails. Needs Linux or macOS.
"""

from __future__ import annotations

import argparse
import sys

from benchmarks import table
from benchmarks.rows import SMALL, all_rows
from benchmarks.table import Goal, Result
from benchmarks.timing import RunError


def main() -> int:
    names = list(all_rows(small=False))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="runs of each command; 3 by default")
    small = f"try the harness on a {SMALL}th of each size, where start-up dominates and targets may be missed"
    parser.add_argument("--small", action="store_true", help=small)
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in names]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(names)}")
    if options.runs < 1:
        parser.error("--runs takes a positive number")

    rows, missed, lines = all_rows(options.small), [], [table.HEADER]
    for name in options.rows or names:
        print(f"measuring {name}", file=sys.stderr)
        try:
            result = rows[name].measure(options.runs)
        except RunError as error:
            print(error, file=sys.stderr)
            result = Result(("", "", ""), [Goal("", "", "a run failed", met=False)])
        lines += table.lines(rows[name].title, result)
        if any(goal.met is False for goal in result.goals):
            missed.append(name)
    print(*lines, "", f"Missed: {', '.join(missed)}." if missed else "Every target is met.", sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
