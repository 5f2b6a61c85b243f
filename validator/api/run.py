"""From what the user typed to a report. The command, the Action and the library all come through here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from validator.engine import check_pairs
from validator.job import Progress, quiet
from validator.plan.address import is_remote
from validator.plan.config.project import Project, project_from
from validator.plan.hub.fetching import Hub
from validator.plan.options import Options
from validator.plan.planner import Planner
from validator.report import ModelReport, Origin, Report
from validator.settings import Pair
from validator.system.errors import UsageError
from validator.system.paths import typed_path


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
        return _check(options, project_from(config), quiet)
    if config is not None:
        options = replace(options, config=os.fspath(config))
    return run_check(options)


def run_check(options: Options, progress: Progress = quiet) -> Report:
    """Find the pairs, check them and set them beside the baseline. Raises UsageError if the call is wrong."""
    if not options.baseline:
        if options.fail_on == "new":
            raise UsageError("--fail-on new needs --baseline, the report to compare with.")
        return _check(options, None, progress)
    from validator.report.json_v1_reader import load_report
    from validator.saved.baseline import against

    baseline = load_report(typed_path(options.baseline))
    return against(_check(options, None, progress), baseline, options.fail_on)


def find_pairs(options: Options, project: Project | None = None) -> list[Pair]:
    """List the pairs that `run_check` would check. A `project` stands in for the config file."""
    return Planner(options, project).plan().pairs


def find_files(options: Options) -> list[Path]:
    """List the local files that `run_check` would read. They may still be Git LFS pointers."""
    return Planner(options).files()


def _check(options: Options, project: Project | None, progress: Progress) -> Report:
    planner = Planner(options, project, progress)
    plan = planner.plan()
    fetched = [planner.fetched(pair) for pair in plan.pairs]
    hub = planner.hub
    checked = check_pairs(fetched, lambda what, done: progress(hub.with_addresses(what), done))
    models = (_with_origin(model, pair, hub) for model, pair in zip(checked.models, plan.pairs, strict=True))
    return Report(tuple(models), plan.shard, plan.dealt_from)


def _with_origin(model: ModelReport, pair: Pair, hub: Hub) -> ModelReport:
    """Record how the source was found, and for a model on the Hub its address and commit."""
    origin = Origin()
    if pair.found_by_content:
        origin = replace(origin, source_found=pair.reason)
    if is_remote(pair.quantized):
        origin = replace(origin, quantized_commit=hub.commit(pair.quantized))
    if pair.source and is_remote(pair.source):
        origin = replace(origin, source_commit=hub.commit(pair.source))
    return replace(hub.with_addresses(model), origin=origin)
