"""From the options to the pairs, step by step: select, draft, keep what changed, finish, deal, fetch."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from validator.job import Progress, quiet
from validator.plan.changes import Changes, changes_of
from validator.plan.config.project import Project, load_project
from validator.plan.conventions import FLOAT_NAME
from validator.plan.discovery import Discovery, typed_location
from validator.plan.globs import is_glob
from validator.plan.hub.address import is_remote, spelled
from validator.plan.hub.fetching import Hub
from validator.plan.inspection import Inspector
from validator.plan.layers import layer_of_flags, parse_part
from validator.plan.names import is_shard
from validator.plan.options import Checking, Options, declared_in
from validator.plan.pairs import Draft, Pairer, without_sources
from validator.plan.selection import ANY_MODEL, Selected, named_models, project_models
from validator.report import Finding
from validator.rules.sources import SOURCE_NOT_USED
from validator.settings import Pair
from validator.system.errors import UsageError
from validator.system.paths import absolute


class NoModels(UsageError):
    """Nothing names a model, and the workspace holds none."""


@dataclass(frozen=True)
class Plan:
    pairs: list[Pair]
    """A model on the Hub stands here under its address; `Planner.fetched` makes it local."""
    shard: tuple[int, int] | None = None
    dealt_from: str | None = None


class Planner:
    """Raises UsageError if the call is wrong. A `project` stands in for the config file."""

    def __init__(self, options: Options, project: Project | None = None, progress: Progress = quiet) -> None:
        is_here = absolute(options.workspace) == absolute(Path())
        workspace = Path() if is_here else options.workspace
        self._shard = parse_part(options.shard, "--shard") if options.shard else None
        self._changes = changes_of(options, workspace)
        if options.paths_are_changes:
            options = replace(options, paths=())
        if "" in (*options.paths, options.source):
            raise UsageError("A model's path is empty; is a variable unset?")
        # A quant config or a context file is about a quantized model, whatever its name.
        self._implies_quantized = bool(options.quant_config or (options.contexts and not options.paths))
        self._options = _with_contexts(options, workspace)
        self._flags = layer_of_flags(self._options, workspace)
        self._project = project or load_project(options.config, workspace)
        self._source = _source_of(self._options)

        self.hub = Hub(workspace, progress)
        self._discovery = Discovery(workspace, self.hub)
        self._inspector = Inspector(workspace, self.hub)
        self._selected = self._select()
        self._pairer = Pairer(self._selected.models, self._project, self._discovery, self._inspector)

    def plan(self) -> Plan:
        pairs = list(self._finished_pairs())
        needed = set(without_sources(pairs))
        pairs = [pair for pair in pairs if pair.quantized in needed]
        self._require_named_source_to_serve(pairs)
        pairs = self._with_remarks(pairs)
        plan = self._dealt(pairs)
        for pair in plan.pairs:
            _require_paths(pair)
        _require_run_for_its_flags(self._options, plan.pairs)
        return plan

    def files(self) -> list[Path]:
        """List the local files that the check will read, without needing their contents."""
        from validator.plan.needed import needed_files

        drafts = self._drafts_of_interest()
        open_drafts = [draft for draft in drafts if not draft.is_final and draft.pair.source is None]
        candidates = {path for draft in open_drafts for path in self._pairer.candidates(draft)}
        return needed_files([draft.pair for draft in drafts], candidates, self._discovery)

    def fetched(self, pair: Pair) -> Pair:
        """Make a pair ready for the engine: fetch what lies on the Hub, and say how to get a source if it has none."""
        pair = self.hub.fetch_pair(pair)
        if pair.source or pair.unavailable:
            return pair
        from validator.plan.hints import source_hint

        return replace(pair, source_hint=source_hint(pair.quantized, self._discovery, self._inspector))

    def _select(self) -> Selected:
        options = self._options
        typed = options.paths
        if not typed and options.quantized_model_dir:
            typed = (options.quantized_model_dir,)
        if typed:
            selected = named_models(list(map(typed_location, typed)), self._project, self._discovery)
        else:
            selected = project_models(self._project, self._discovery, self._changes)
        if selected.models or self._changes:
            return selected
        message = f"There is no {ANY_MODEL} to check in {', '.join(typed) or 'the workspace'}."
        if typed or self._source or self._project.entries:
            raise UsageError(message)
        raise NoModels(message)

    def _called_quantized(self) -> list[Path]:
        """List the models that somebody named outright, in a way that no shell can have expanded."""
        selected = self._selected
        options = self._options
        is_from_config = not (options.paths or options.quantized_model_dir)
        is_implied = self._implies_quantized and len(selected.models) == 1
        if is_from_config or options.paths_are_quantized or is_implied:
            return [*selected.outright, *self._named_in_config]
        return self._named_in_config

    @cached_property
    def _named_in_config(self) -> list[Path]:
        patterns = (pattern for entry in self._project.entries for pattern in entry.patterns)
        return [pattern for pattern in patterns if not is_remote(pattern) and not os.path.isdir(pattern)]

    def _drafts_of_interest(self) -> list[Draft]:
        drafts = self._pairer.drafts(self._source, self._flags, self._called_quantized())
        changes = self._changes
        if changes is None or self._settings_changed:
            return drafts
        changes.add_ignored({model for draft in drafts for model in (draft.pair.quantized, draft.pair.source) if model})
        return [draft for draft in drafts if self._may_concern(changes, draft)]

    @cached_property
    def _settings_changed(self) -> bool:
        return self._changes is not None and self._changes.touch_settings(self._project)

    def _may_concern(self, changes: Changes, draft: Draft) -> bool:
        pair = draft.pair
        if changes.touch_pair(pair, draft.settings_files) or changes.took_source_of(pair):
            return True
        if draft.is_final or pair.source or is_remote(pair.quantized):
            return False
        # Its source is still to be found by content, and may be any float model.
        if draft.rivals or draft.search_in:
            local = [path for path in self._pairer.candidates(draft) if not is_remote(path)]
            return _concern_any(changes, [pair.quantized, *local])
        return changes.touch_folder_of(pair.quantized) or self._some_float_changed

    @cached_property
    def _some_float_changed(self) -> bool:
        return self._changes is not None and _concern_any(self._changes, self._pairer.workspace_floats)

    def _finished_pairs(self) -> Iterator[Pair]:
        for draft in self._drafts_of_interest():
            pair = self._pairer.finish(draft)
            if pair and self._still_concerns(pair, draft):
                yield pair

    def _still_concerns(self, pair: Pair, draft: Draft) -> bool:
        changes = self._changes
        if changes is None or self._settings_changed or changes.touch_pair(pair, draft.settings_files):
            return True
        if any(map(changes.touch_model, draft.rivals)):  # a second candidate can leave a model without a source
            return True
        needs_source = pair.claimed or self._inspector.holds_quantization(pair.quantized)
        has_lost_source = pair.source is None and self._some_float_was_replaced(changes, draft)
        return needs_source and (changes.took_source_of(pair) or has_lost_source)

    def _some_float_was_replaced(self, changes: Changes, draft: Draft) -> bool:
        """A source that was found by content no longer fits once its values change, which must not go unnoticed."""
        return any(changes.touch_model(path) for path in self._pairer.candidates(draft) if not is_remote(path))

    def _require_named_source_to_serve(self, pairs: list[Pair]) -> None:
        if self._source is None or self._changes or not pairs or any(pair.source for pair in pairs):
            return
        pair = max(pairs, key=lambda pair: (pair.claimed, pair.reason != FLOAT_NAME))
        raise UsageError(f"No source was found for {spelled(pair.quantized)}: {pair.reason}.")

    def _with_remarks(self, pairs: list[Pair]) -> list[Pair]:
        """Add what is to be said about the call as a whole."""
        if caveat := self._options.source_caveat:
            pairs = [_with_caveat(pair, caveat) for pair in pairs]
        return [_with_findings(pair, self._selected.findings) for pair in pairs[:1]] + pairs[1:]

    def _dealt(self, pairs: list[Pair]) -> Plan:
        if self._shard is None:
            return Plan(pairs)
        from validator.plan.shards import deal

        index, count = self._shard
        dealt = deal(pairs, count, self._discovery.workspace)
        return Plan([pair for pair in pairs if dealt.shard_of[pair.quantized] == index], self._shard, dealt.digest)


def _with_findings(pair: Pair, findings: tuple[Finding, ...]) -> Pair:
    return replace(pair, findings=(*pair.findings, *findings))


def _with_caveat(pair: Pair, caveat: str) -> Pair:
    """Say that a context file named no source, wherever the user may believe that it did."""
    if pair.source is None:
        return replace(pair, reason=f"{caveat}, and {pair.reason}")
    if pair.source_was_named:
        return pair
    message = f"{caveat}, so the model was compared with {spelled(pair.source)}"
    hint = "Give source_model_path in the context file, or pass --source."
    return _with_findings(pair, (SOURCE_NOT_USED.at(spelled(pair.quantized), message, hint),))


def _concern_any(changes: Changes, models: list[Path]) -> bool:
    return any(changes.touch_model(model) or changes.touch_folder_of(model) for model in models)


def _with_contexts(options: Options, workspace: Path) -> Options:
    if not options.contexts:
        return options
    from validator.plan.config.context import with_contexts

    return with_contexts(options, workspace)


def _source_of(options: Options) -> Path | None:
    if not options.source:
        return None
    source = typed_location(options.source)
    if not (is_remote(source) or is_glob(source) or os.path.lexists(source)):
        raise UsageError(f"The source {source.as_posix()} does not exist.")
    return source


def _require_paths(pair: Pair) -> None:
    """The config may name files that are absent, as long as no pair that is checked needs them."""
    settings = pair.settings
    model = spelled(pair.quantized)
    files = {"source": pair.source, "imatrix": settings.imatrix}
    if settings.run.enabled:
        files["sample inputs"] = settings.run.inputs
    for role, path in files.items():
        # The first shard of a source may be all that is missing, which the check reports.
        if path and not (os.path.lexists(path) or is_shard(path) or is_remote(path)):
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
