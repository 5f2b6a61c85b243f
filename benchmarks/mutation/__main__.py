"""Change the source in one small way at a time, and list the changes that no test notices.

    python -m benchmarks.mutation SOURCE... --tests TEST... [--again] [--budget SECONDS]
    python -m benchmarks.mutation SOURCE...

A mutant that was killed is not tried again without --again, so new tests can be run alone against the survivors.
Without --tests nothing is tried. Exits 1 if a survivor is not in benchmarks/mutation/explained/, where a line that
starts with # gives the reason for the mutants below it.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.mutation.mutants import install
from benchmarks.mutation.trials import Trials

EXPLAINED = Path(__file__).with_name("explained")


def reasons() -> dict[str, str]:
    """Give the reason for each explained mutant. Its kind is what stands before the colon."""
    found = {}
    for path in EXPLAINED.glob("*.txt"):
        reason = ""
        for line in filter(None, path.read_text().splitlines()):
            if line.startswith("#"):
                reason = line.lstrip("# ")
            else:
                found[line] = reason
    return found


def results(log: Path) -> dict[str, tuple[str, str]]:
    """Give each mutant's latest killer, which is empty for a survivor, and how many tests were tried."""
    entries = map(json.loads, log.read_text().splitlines())
    return {key: (killer, remark) for key, killer, remark in entries}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--tests", nargs="+", default=())
    parser.add_argument("--again", action="store_true", help="also try the killed and the explained mutants")
    parser.add_argument("--budget", type=float, default=10, help="seconds of tests that a mutant must survive")
    parser.add_argument("--log", type=Path, default=Path(".bench/mutation.jsonl"))
    options = parser.parse_args()
    paths = [path for source in options.sources for path in (sorted(source.rglob("*.py")) or [source])]
    switches = install(paths)
    explained = reasons()
    options.log.parent.mkdir(exist_ok=True)

    with options.log.open("a", buffering=1) as log:
        known = results(options.log)
        killers = [known.get(mutant.key, ("", ""))[0] for mutant in switches.mutants]
        wanted = {
            number: killer
            for number, killer in enumerate(killers)
            if options.again or not (killer or switches.mutants[number].key in explained)
        }

        def record(number: int, killer: str, remark: str) -> None:
            log.write(json.dumps([switches.mutants[number].key, killer, remark]) + "\n")

        if options.tests:
            trials = Trials(switches, wanted, options.budget, record)
            pytest.main(["-q", "-p", "no:cacheprovider", *options.tests], plugins=[trials])

    known = results(options.log)
    totals: Counter[str] = Counter()
    for key, line in switches.mutants:
        killer, remark = known.get(key, ("", "not tried"))
        kind = "killed" if killer else explained.get(key, "unexplained").partition(":")[0]
        totals[kind] += 1
        if kind == "unexplained":
            print(f"{key}\t\tline {line}, {remark}")
    print(f"{totals.total():,} mutants:", ", ".join(f"{count:,} {kind}" for kind, count in totals.most_common()))
    return int(totals["unexplained"] > 0)


if __name__ == "__main__":
    sys.exit(main())
