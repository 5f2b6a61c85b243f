"""From what the user typed to a report. The command, the Action and the library all come through here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from validator.engine import check_pairs
from validator.job import Progress, quiet
from validator.plan.changes import share, touched
from validator.plan.config.project import Project, load_project, project_from
from validator.plan.discovery import is_glob
from validator.plan.git import git_changed_files, staged_but_not_passed
from validator.plan.layers import layer_of_flags, parse_part
from validator.plan.names import is_shard
from validator.plan.options import Checking, Options, declared_in
from validator.plan.pairs import named_models, pair_up, project_models
from validator.report import Report
from validator.settings import Pair
from validator.system.errors import UsageError
from validator.system.paths import absolute, typed_path


class NoModels(UsageError):
    """Nothing names a model, and the workspace holds none."""


def validate(
    quantized: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> Report:
    """Check a model, a folder or a glob, as `quantvet check QUANTIZED --source SOURCE --config CONFIG` does.

    `config` may also be a mapping, with the keys of quantvet.toml or of a quant config. A broken model gives a report
    whose `ok` is false. A wrong call raises ValueError.
    """
    options = Options(paths=(os.fspath(quantized),), source=None if source is None else os.fspath(source))
    if isinstance(config, Mapping):
        return check_pairs(find_pairs(options, project_from(config)))
    return run_check(replace(options, config=None if config is None else os.fspath(config)))


def run_check(options: Options, progress: Progress = quiet) -> Report:
    """Find the pairs and check them. Raises UsageError if the call is wrong."""
    if options.fail_on not in ("any", "new"):
        raise UsageError(f"--fail-on takes any or new, not {options.fail_on!r}.")
    if options.fail_on == "new" and not options.baseline:
        raise UsageError("--fail-on new needs --baseline, the report to compare with.")
    if options.baseline:
        from validator.report.baseline import against
        from validator.report.json_v1.read import load_report

        baseline = load_report(typed_path(options.baseline))
        return against(run_check(replace(options, baseline=None, fail_on="any"), progress), baseline, options.fail_on)
    report = check_pairs(find_pairs(options), progress)
    return replace(report, shard=parse_part(options.shard, "--shard")) if options.shard else report


def find_pairs(options: Options, project: Project | None = None) -> list[Pair]:
    """The pairs that `run_check` would check. A `project` stands in for the config file."""
    workspace = Path() if absolute(options.workspace) == absolute(Path()) else options.workspace
    shard = parse_part(options.shard, "--shard") if options.shard else None
    options = _with_changes(options, workspace)
    if "" in (*options.paths, options.source):
        raise UsageError("A model's path is empty; is a variable unset?")
    called_quantized = bool(options.quant_config or (options.contexts and not options.paths))
    options = _with_contexts(options, workspace)
    flags = layer_of_flags(options, workspace)
    project = project or load_project(options.config, workspace)
    changed = None if options.changed is None else [Path(name) for name in options.changed]
    source = typed_path(options.source) if options.source else None
    if source and not is_glob(source) and not os.path.lexists(source):
        raise UsageError(f"The source {source.as_posix()} does not exist.")

    if paths := options.paths or ((options.quantized_model_dir,) if options.quantized_model_dir else ()):
        models = named_models([typed_path(path) for path in paths], project, workspace)
    else:
        models = project_models(project, workspace, changed)
    if not models and changed is None:
        error = UsageError if paths or source or project.entries else NoModels
        raise error(f"There is no .onnx or .gguf model to check in {', '.join(paths) or 'the workspace'}.")

    named = [typed_path(path) for path in paths]
    claims = named if options.paths_are_quantized or (called_quantized and len(models) == 1) else []
    planned = pair_up(models, source, project, flags, workspace, claims)
    pairs = [item.pair for item in planned] if changed is None else touched(planned, changed, workspace)
    if shard:
        pairs = share(pairs, *shard, workspace)
    for pair in pairs:
        _require_paths(pair)
    # A bound that is never tested would read as met.
    if pairs and not any(pair.settings.run.enabled for pair in pairs):
        for declared in declared_in(Checking):
            if declared.option.needs_run and getattr(options, declared.name) != declared.default:
                raise UsageError(f"{declared.option.flag} has no effect without --run.")
    return pairs


def _with_contexts(options: Options, workspace: Path) -> Options:
    if not options.contexts:
        return options
    from validator.plan.config.context import KEYS, load_contexts

    flags = (options.source, options.paths, options.source_model_dir, options.quantized_model_dir)
    found = load_contexts(options.contexts, [key for key, flag in zip(KEYS, flags, strict=True) if not flag], workspace)
    source, model, source_dir, model_dir = map(found.get, KEYS)
    if not (options.paths or model or options.quantized_model_dir or model_dir):
        raise UsageError(f"No model is named, and {' and '.join(options.contexts)} gives no quantized_model_path.")
    return replace(
        options,
        paths=(model,) if model else options.paths,
        source=options.source or source,
        source_model_dir=options.source_model_dir or source_dir,
        quantized_model_dir=options.quantized_model_dir or model_dir,
    )


def _with_changes(options: Options, workspace: Path) -> Options:
    if options.paths_are_changes and options.changed_since is not None:
        raise UsageError("--changed and --changed-since cannot be used together.")
    if options.paths_are_changes:
        named = (typed_path(path).as_posix() for path in options.paths)
        return replace(options, paths=(), changed=(*named, *staged_but_not_passed(workspace)))
    if options.changed_since is not None:
        return replace(options, changed=git_changed_files(options.changed_since, workspace))
    return options


def _require_paths(pair: Pair) -> None:
    """The config may name files that are absent, as long as no pair that is checked needs them."""
    settings, model = pair.settings, pair.quantized.as_posix()
    inputs = settings.run.inputs if settings.run.enabled else None
    for what, path in (("source", pair.source), ("imatrix", settings.imatrix), ("sample inputs", inputs)):
        # The first shard of a source may be all that is missing, which the check reports.
        if path and not os.path.lexists(path) and not is_shard(path):
            raise UsageError(f"{path.as_posix()}, named as the {what} of {model}, does not exist.")
    for folder in (settings.source_model_dir, settings.quantized_model_dir):
        if folder and not os.path.isdir(folder):
            raise UsageError(f"{folder.as_posix()}, named as a model folder of {model}, is not a folder.")
