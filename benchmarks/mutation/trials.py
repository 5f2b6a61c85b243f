"""A pytest plugin: runs the tests once to see which mutants each reaches, then tries each mutant in a fork."""

from __future__ import annotations

import os
import resource
import shutil
import signal
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol
from _pytest.scope import Scope

from benchmarks.mutation.mutants import Switches

# A mutant may loop or allocate for ever. Beyond these, its test has failed.
SLOWDOWN = 10
GRACE_SECONDS = 5
MAX_BYTES = 12 * 2**30
# Seconds that a fork adds to a test.
OVERHEAD = 0.02


class Trials:
    def __init__(
        self, switches: Switches, wanted: Mapping[int, str], budget: float, record: Callable[[int, str, str], None]
    ) -> None:
        """`wanted` has the mutants to try, each with its last killer. `record` takes the new killer and a remark."""
        self.switches = switches
        self.wanted = wanted
        self.budget = budget
        self.record = record
        self.reaching: defaultdict[int, list[pytest.Item]] = defaultdict(list)
        self.seconds: dict[pytest.Item, float] = {}
        self.kills: defaultdict[str, Counter[pytest.Item]] = defaultdict(Counter)
        self.passes_in_fork: dict[pytest.Item, bool] = {}
        self.is_fork = False

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Keep the fixtures of every module, so that no fork has to make them again."""
        for item in items:
            for definitions in item._fixtureinfo.name2fixturedefs.values():
                for fixture in definitions:
                    if fixture._scope is Scope.Module:
                        fixture._scope = Scope.Session

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo) -> None:
        if self.is_fork and call.excinfo:
            os._exit(1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for item in session.items:
            self.switches.reached.clear()
            reports = runtestprotocol(item, nextitem=session)
            if all(report.passed for report in reports):
                self.seconds[item] = reports[1].duration + OVERHEAD
                for number in self.switches.reached & self.wanted.keys():
                    self.reaching[number].append(item)
        for number in self.wanted:
            self._try(number)
        return True

    def _try(self, number: int) -> None:
        place = self.switches.mutants[number].key.partition(":")[0]
        tests = list(self._likeliest(number, self.kills[place]))
        killer = tests and self._first_to_fail(tests, number)
        while killer and not self._fails_for_the_mutant(killer, number, was_alone=killer is tests[0]):
            tests = tests[tests.index(killer) + 1 :]
            killer = tests and self._first_to_fail(tests, number)
        if killer:
            self.kills[place][killer] += 1
        self.record(number, killer.nodeid if killer else "", f"{len(tests)} of {len(self.reaching[number])} tests")

    def _likeliest(self, number: int, kills: Counter[pytest.Item]) -> Iterator[pytest.Item]:
        """Yield tests for the budget: the last killer, those that killed nearby, and then one case of each test."""
        cases: Counter[str] = Counter()
        costs = {}
        for item in sorted(self.reaching[number], key=self.seconds.get):
            function = item.nodeid.partition("[")[0]
            cases[function] += 1
            costs[item] = self.seconds[item] * cases[function] ** 0.5 / (1 + 10 * kills[item])
        spent = 0.0
        for item in sorted(costs, key=lambda item: (item.nodeid != self.wanted[number], costs[item])):
            if spent < self.budget and self.passes_in_fork.get(item, True):
                spent += self.seconds[item]
                yield item

    def _fails_for_the_mutant(self, item: pytest.Item, number: int, *, was_alone: bool) -> bool:
        """A test may also fail after certain others, or in any fork if it needs the threads of its fixtures."""
        if item not in self.passes_in_fork:
            self.passes_in_fork[item] = self._first_to_fail([item], -1) is None
        return self.passes_in_fork[item] and (was_alone or self._first_to_fail([item], number) is item)

    def _first_to_fail(self, tests: list[pytest.Item], number: int) -> pytest.Item | None:
        folder = tempfile.mkdtemp()
        reading, writing = os.pipe()
        child = os.fork()
        if not child:
            try:
                self.is_fork = True
                self.switches.active = number
                resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
                tests[0].config._tmp_path_factory._basetemp = Path(folder)
                for item in tests:
                    signal.alarm(GRACE_SECONDS + int(SLOWDOWN * self.seconds[item]))
                    runtestprotocol(item, log=False, nextitem=item.session)
                    os.write(writing, b".")
            finally:
                os._exit(0)
        os.close(writing)
        os.waitpid(child, 0)
        os.set_blocking(reading, False)
        with open(reading, "rb") as dots:
            passed = len(dots.read() or b"")
        shutil.rmtree(folder, ignore_errors=True)
        return tests[passed] if passed < len(tests) else None
