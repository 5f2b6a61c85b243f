"""From what the user typed to a report. The command, the Action and the library all come through here."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from validator.engine import check_pairs
from validator.job import Progress, quiet
from validator.plan.address import is_inside, is_remote, repository_of
from validator.plan.config.project import Project, project_from
from validator.plan.hub.fetching import Hub
from validator.plan.options import Options
from validator.plan.planner import Planner, workspace_of
from validator.plan.provenance import Checked, effective_settings
from validator.report import ModelReport, Origin, Report, Severity, StepName
from validator.report.types import FileIdentity, Provenance
from validator.settings import Pair
from validator.severities import settle
from validator.steps.auxiliary.listing import home_of
from validator.system.errors import UsageError
from validator.system.paths import typed_path
from validator.version import __version__


def validate(
    quantized: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> Report:
    """Check a model, a folder, a glob or an hf:// address, as `quantvet check QUANTIZED --source SOURCE` does.

    `config` is the config file, or a mapping with the keys of quantvet.toml or of a quant config. A broken model gives
    a report whose `ok` is false. A wrong call raises ValueError.
    """
    options = Options(paths=(os.fspath(quantized),))
    if source is not None:
        options = replace(options, source=os.fspath(source))
    if isinstance(config, Mapping):
        return run_check(options, project=project_from(config))
    if config is not None:
        options = replace(options, config=os.fspath(config))
    return run_check(options)


def run_check(options: Options, progress: Progress = quiet, project: Project | None = None) -> Report:
    """Find the pairs, check them and set them beside the baseline. Raises UsageError if the call is wrong."""
    baseline = _baseline(options)
    if options.receipt is not None:
        from validator.api.receipts import require_receipt_file

        require_receipt_file(typed_path(options.receipt))
    with _planner(options, project, progress) as planner:
        run = _Run(planner, progress, with_receipt=options.receipt is not None)
        report = run.report()
        if baseline:
            from validator.saved.baseline import against

            severities = [partial(settle, settings=each.pair.settings) for each in run.checked]
            report = against(report, baseline, options.fail_on, severities)
        if options.receipt is not None:
            from validator.api.receipts import write_receipt

            write_receipt(typed_path(options.receipt), report, run.checked, planner.identifier)
    return report


def find_pairs(options: Options, project: Project | None = None) -> list[Pair]:
    """List the pairs that `run_check` would check. A `project` stands in for the config file."""
    with _planner(options, project) as planner:
        return planner.plan().pairs


def find_files(options: Options) -> list[Path]:
    """List the local files that `run_check` would read. They may still be Git LFS pointers."""
    with _planner(options) as planner:
        return planner.files()


@contextmanager
def _planner(options: Options, project: Project | None = None, progress: Progress = quiet) -> Iterator[Planner]:
    with Hub(workspace_of(options), progress, stream=options.stream) as hub:
        yield Planner(options, hub, project)


def _baseline(options: Options) -> Report | None:
    if options.baseline:
        from validator.report.json_v1_reader import load_report

        return load_report(typed_path(options.baseline))
    if options.fail_on == "new":
        raise UsageError("--fail-on new needs --baseline, the report to compare with.")
    return None


class _Run:
    """Fetches and checks the pairs of a plan, and records what each verdict rests on."""

    def __init__(self, planner: Planner, progress: Progress, *, with_receipt: bool) -> None:
        self._planner = planner
        self._hub = planner.hub
        self._progress = progress
        self._with_receipt = with_receipt
        self._files: dict[Path, Collection[Path]] = {}
        self.checked: list[Checked] = []

    def report(self) -> Report:
        plan = self._planner.plan()
        readable = (pair for pair in plan.pairs if not pair.unavailable)
        self._hub.make_room(side for pair in readable for side in (pair.quantized, pair.source))
        fetched = [self._planner.fetched(pair) for pair in plan.pairs]
        results = check_pairs(fetched, self._tell, on_opened=self._files.__setitem__)
        if not results.ok:
            self._hub.require_sound_cache()
        models = map(self._described, results.models, plan.pairs, fetched)
        return Report(tuple(models), plan.shard, plan.dealt_from)

    def _tell(self, what: str, done: float) -> None:
        self._progress(self._hub.with_addresses(what), done)

    def _described(self, model: ModelReport, named: Pair, local: Pair) -> ModelReport:
        """Add how the source was found, the files that were read, and for a side on the Hub its address and commit."""
        hub = self._hub
        provenance = self._provenance(model, local)
        origin = Origin(source_found=named.reason if named.found_by_content else None)
        if is_remote(named.quantized):
            origin = replace(origin, quantized_commit=hub.commit(named.quantized))
        if named.source and is_remote(named.source):
            origin = replace(origin, source_commit=hub.commit(named.source))
        for address, path in ((named.quantized, local.quantized), (named.source, local.source)):
            if address and path and is_remote(address) and not named.unavailable:
                if not hub.is_listed_whole(address):
                    model = _with_files_unknown(model, address)
                if self._with_receipt and path.is_dir():
                    hub.fetch_rest_of(address, path)
        return replace(hub.with_addresses(model), origin=origin, provenance=provenance)

    def _provenance(self, model: ModelReport, pair: Pair) -> Provenance:
        side_files = model.step(StepName.AUXILIARY)
        faults = (
            [finding for finding in side_files.findings if finding.severity is not Severity.NOTE] if side_files else []
        )
        at_fault = [subject for finding in faults for subject in finding.subjects]
        own = {} if pair.unavailable else self._identified(pair.quantized, at_fault)
        source = self._identified(pair.source, at_fault) if pair.source else {}
        self.checked.append(Checked(pair, list(own), list(source)))
        contents = None
        if pair.settings.tensor_shard:
            contents = self._planner.identifier.contents([(pair.quantized, own), (pair.source, source)])
        settings = effective_settings(pair.settings)
        return Provenance(__version__, settings, tuple(own.values()), tuple(source.values()), contents)

    def _identified(self, model: Path, side_files: list[str]) -> dict[Path, FileIdentity]:
        files = [*self._files.get(model, [model]), *(home_of(model) / name for name in side_files if is_inside(name))]
        return self._planner.identifier.files_of(model, files)


def _with_files_unknown(model: ModelReport, address: Path) -> ModelReport:
    """Keep a run from passing on a part of a repository, as a cache that another program filled may hold."""
    reason = f"offline, it is not known which files of {repository_of(address)} were never fetched; check once online"
    steps = (
        replace(step, reason=reason, incomplete=True) if step.step == StepName.AUXILIARY else step
        for step in model.steps
    )
    return replace(model, steps=tuple(steps))
