"""From the options to the pairs, step by step: select, draft, keep what changed, finish, deal, fetch."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from validator.plan.address import is_remote, spelled
from validator.plan.changes import changes_of
from validator.plan.concerns import ChangeFilter
from validator.plan.config.layers import layer_of_flags, parse_part
from validator.plan.config.project import Project, load_project
from validator.plan.conventions import FLOAT_NAME
from validator.plan.discovery import Discovery, typed_location
from validator.plan.drafts import Draft
from validator.plan.globs import is_glob
from validator.plan.hub.fetching import Hub
from validator.plan.inspection import Inspector
from validator.plan.names import is_shard
from validator.plan.options import Checking, Options, declared_in
from validator.plan.pairs import Pairer, only_sources
from validator.plan.provenance import Identifier
from validator.plan.selection import ANY_MODEL, Selected, named_models, only_unread, project_models
from validator.plan.unread import seems_quantized, why_unread
from validator.report import Finding, Severity
from validator.rules.sources import PATH_NOT_CHECKED, SOURCE_NOT_USED
from validator.settings import Pair
from validator.system.errors import UsageError
from validator.system.paths import absolute


class NoModels(UsageError):
    """Nothing names a model, and the workspace holds none."""


class Plan(NamedTuple):
    pairs: list[Pair]
    """A model on the Hub stands here under its address; `Planner.fetched` makes it local."""
    shard: tuple[int, int] | None = None
    dealt_from: str | None = None


class Planner:
    """Raises UsageError if the call is wrong. A `project` stands in for the config file."""

    def __init__(self, typed: Options, hub: Hub, project: Project | None = None) -> None:
        workspace = workspace_of(typed)
        self._typed = typed
        self._changes = changes_of(typed, workspace)
        self._options = _completed(typed, workspace)
        self._flags = layer_of_flags(self._options, workspace)
        self._project = project or load_project(typed.config, workspace)
        self._source = _source_of(self._options)

        self.hub = hub
        self.identifier = Identifier(workspace, hub)
        self._discovery = Discovery(workspace, self.hub)
        self._inspector = Inspector(workspace, self.hub)
        self._selected = self._select()
        self._pairer = Pairer(self._selected.models, self._project, self._discovery, self._inspector)
        self._filter: ChangeFilter | None = None
        if self._changes and not self._changes.touch_settings(self._project):
            self._filter = ChangeFilter(self._changes, self._pairer)

    def plan(self) -> Plan:
        pairs = list(self._finished_pairs())
        sources = only_sources(pairs)
        pairs = [pair for pair in pairs if pair.quantized not in sources]
        if self._source and not self._changes:
            _require_one_with_source(pairs)
        plan = self._dealt(self._with_remarks(pairs))
        for pair in plan.pairs:
            _require_paths(pair)
        _require_run_for_its_flags(self._options, plan.pairs)
        return plan

    def files(self) -> list[Path]:
        """List the local files that the check will read, without needing their contents."""
        from validator.plan.needed import needed_files

        drafts = self._drafts()
        candidates = {path for draft in drafts if draft.is_open for path in self._pairer.candidates(draft)}
        return needed_files([draft.pair for draft in drafts], candidates, self._discovery)

    def fetched(self, pair: Pair) -> Pair:
        """Make a pair ready for the engine: fetch what lies on the Hub, and say how to get a source if it has none."""
        if pair.unavailable:
            return pair
        model = pair.quantized
        pair = self.hub.fetch_pair(pair)
        if pair.source:
            is_release = model not in self._selected.outright
            missing = self._pairer.companions.missing_projector(model, pair.source, is_release=is_release)
            return _with_findings(pair, *missing)
        from validator.plan.hints import source_hint

        return replace(pair, source_hint=source_hint(pair.quantized, self._discovery, self._inspector))

    def _select(self) -> Selected:
        paths = self._options.paths
        if paths:
            selected = named_models(list(map(typed_location, paths)), self._project, self._discovery)
        else:
            selected = project_models(self._project, self._discovery, self._changes)
        if selected.models or self._changes:
            return selected
        message = (
            f"There is no {ANY_MODEL} to check in {', '.join(paths) or 'the workspace'}{only_unread(selected.unread)}."
        )
        if any((paths, self._source, self._project.entries)):
            raise UsageError(message)
        raise NoModels(message)

    def _called_quantized(self) -> list[Path]:
        """List the models that somebody named one by one, in a way that no shell can have expanded."""
        patterns = (pattern for entry in self._project.entries for pattern in entry.patterns)
        files_in_config = [pattern for pattern in patterns if not os.path.isdir(pattern)]
        if self._vouches_for_paths():
            return [*self._selected.outright, *files_in_config]
        return files_in_config

    def _vouches_for_paths(self) -> bool:
        typed = self._typed
        if typed.paths_are_quantized or not self._options.paths:  # they are the Action's input, or the config's
            return True
        # A quant config or a context file is about one quantized model, whatever its name.
        is_from_context = bool(typed.contexts) and not typed.paths
        return len(self._selected.models) == 1 and (is_from_context or bool(typed.quant_config))

    def _drafts(self) -> list[Draft]:
        drafts = self._pairer.drafts(self._source, self._flags, self._called_quantized())
        if self._filter is None:
            return drafts
        return self._filter.sift(drafts)

    def _finished_pairs(self) -> Iterator[Pair]:
        for draft, pair in self._pairer.finish(self._drafts()):
            if self._filter is None or self._filter.concerns(pair, draft):
                yield pair

    def _with_remarks(self, pairs: list[Pair]) -> list[Pair]:
        """Add what is to be said about the call as a whole."""
        if self._options.contexts and self._source is None:
            pairs = [_with_context_caveat(pair, self._options.contexts) for pair in pairs]
        findings = list(self._selected.findings)
        for model in self._unread():
            reason = why_unread(model)
            if seems_quantized(model):
                settings = self._pairer.settings_outside_entries(self._flags)
                pairs = [*pairs, Pair(model, None, settings, claimed=False, reason=reason, unavailable=reason)]
            else:
                findings.append(PATH_NOT_CHECKED.at(spelled(model), reason, severity=Severity.NOTE))
        return [_with_findings(pair, *findings) for pair in pairs[:1]] + pairs[1:]

    def _unread(self) -> Sequence[Path]:
        if self._changes is None or self._filter is None:
            return self._selected.unread
        changed = {place for file in map(absolute, self._changes.files) for place in (file, *file.parents)}
        return [model for model in self._selected.unread if absolute(model) in changed]

    def _dealt(self, pairs: list[Pair]) -> Plan:
        if not self._options.shard:
            return Plan(pairs)
        from validator.plan.shards import deal

        index, count = parse_part(self._options.shard, "--shard")
        dealt = deal(pairs, count, self._discovery.workspace, self.identifier, self.hub)
        return Plan([pair for pair in pairs if dealt.shard_of[pair.quantized] == index], (index, count), dealt.digest)


def workspace_of(options: Options) -> Path:
    """Spell the working directory as `.`, so that reports name files from it."""
    if absolute(options.workspace) == absolute(Path()):
        return Path()
    return options.workspace


def _completed(options: Options, workspace: Path) -> Options:
    """Leave in `paths` only what names models, and fill in what context files and folders imply."""
    if options.paths_are_changes:
        options = replace(options, paths=())
    if "" in (*options.paths, options.source):
        raise UsageError("A model's path is empty; is a variable unset?")
    if options.contexts:
        from validator.plan.config.context import with_contexts

        options = with_contexts(options, workspace)
    if options.quantized_model_dir and not options.paths:
        return replace(options, paths=(options.quantized_model_dir,))
    return options


def _source_of(options: Options) -> Path | None:
    if not options.source:
        return None
    source = typed_location(options.source)
    if _is_absent(source) and not is_glob(source):
        raise UsageError(f"The source {source.as_posix()} does not exist.")
    return source


def _is_absent(path: Path) -> bool:
    return not is_remote(path) and not os.path.lexists(path)


def _with_findings(pair: Pair, *findings: Finding) -> Pair:
    return replace(pair, findings=(*pair.findings, *findings))


def _with_context_caveat(pair: Pair, contexts: tuple[str, ...]) -> Pair:
    """Say that the context files named no source, wherever the user may believe that they did."""
    caveat = f"{' and '.join(contexts)} names no source under the key source_model_path"
    if pair.source is None:
        return replace(pair, reason=f"{caveat}, and {pair.reason}")
    if pair.source_was_named:
        return pair
    message = f"{caveat}, so the model was compared with {spelled(pair.source)}"
    hint = "Give source_model_path at the top of the context file or under inputs or outputs, or pass --source."
    return _with_findings(pair, SOURCE_NOT_USED.at(spelled(pair.quantized), message, hint))


def _require_one_with_source(pairs: list[Pair]) -> None:
    if not pairs or any(pair.source for pair in pairs):
        return
    most_likely_meant = max(pairs, key=lambda pair: (pair.claimed, pair.reason != FLOAT_NAME))
    raise UsageError(f"No source was found for {spelled(most_likely_meant.quantized)}: {most_likely_meant.reason}.")


def _require_paths(pair: Pair) -> None:
    """The config may name files that are absent, as long as no pair that is checked needs them."""
    settings = pair.settings
    model = spelled(pair.quantized)
    files = {"source": pair.source, "imatrix": settings.imatrix}
    if settings.run.enabled:
        files["sample inputs"] = settings.run.inputs
    for role, path in files.items():
        # The first shard of a source may be all that is missing, which the check reports.
        if path and _is_absent(path) and not is_shard(path):
            raise UsageError(f"{path.as_posix()}, named as the {role} of {model}, does not exist.")
    for folder in (settings.source_model_dir, settings.quantized_model_dir):
        if folder and not os.path.isdir(folder):
            raise UsageError(f"{folder.as_posix()}, named as a model folder of {model}, is not a folder.")


def _require_run_for_its_flags(options: Options, pairs: list[Pair]) -> None:
    if not pairs or any(pair.settings.run.enabled for pair in pairs):
        return
    for declared in declared_in(Checking):
        if declared.option.needs_run and getattr(options, declared.name) != declared.default:
            raise UsageError(f"{declared.option.flag} has no effect without --run.")
