"""Second-guesses the comparison of bytes for the files that transformers saves anew."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from validator.report import Finding, Severity
from validator.rules import auxiliary as rules
from validator.steps.auxiliary.contents import Outcome
from validator.steps.auxiliary.inventory import Inventory, Origin
from validator.steps.side_files import folder
from validator.steps.side_files.pooling import pooling_file

# The files whose whole meaning is compared, so that their bytes need not be the same.
_UNDERSTOOD = frozenset(
    {folder.CONFIG, folder.GENERATION_CONFIG, *folder.PROCESSOR_CONFIGS}
    | {folder.TOKENIZER, folder.TOKENIZER_CONFIG, folder.SPECIAL_TOKENS, folder.ADDED_TOKENS}
    | {folder.CHAT_TEMPLATE, folder.PROCESSOR_CHAT_TEMPLATE}
)
# Files whose contents a later or earlier transformers keeps inside another file.
_MOVABLE = frozenset({folder.SPECIAL_TOKENS, folder.ADDED_TOKENS, folder.CHAT_TEMPLATE, folder.PROCESSOR_CHAT_TEMPLATE})
# What else a checkpoint cannot be loaded without: a processor, its own code, sentence-transformers' modules.
_NEEDED_ENDINGS = (*folder.PROCESSOR_CONFIGS, ".py", "modules.json", "/config.json", ".jinja")
_DOCUMENT_ENDINGS = (".md", ".png", ".jpg", ".pdf", "license", "notice")


class Review(NamedTuple):
    missing: list[Finding]
    outcomes: list[Outcome]
    changes: list[Finding]


def review(inventory: Inventory, outcomes: list[Outcome], origin: Origin) -> Review:
    """Replace what the bytes said of config and tokenizer files by what those files mean."""
    differing = {outcome.name for outcome in outcomes if outcome.is_changed}.union(inventory.missing, inventory.extra)
    changes: list[Finding] = []
    if differing:
        from validator.steps.auxiliary.changes import changes_of_meaning  # it brings in every comparison

        changes += changes_of_meaning(inventory, differing, origin)
    unreadable = {*inventory.source.problems, *inventory.copy.problems}
    pooling = pooling_file(inventory.source)
    if pooling not in unreadable and all(change.subject != pooling for change in changes):
        outcomes = [_saved_anew(outcome) if outcome.name == pooling else outcome for outcome in outcomes]
    if origin is Origin.COPIED:
        return _review_copy(inventory, outcomes, changes, unreadable)

    reviewed = [_against_checkpoint(outcome, unreadable) for outcome in outcomes]
    changed = {change.subject for change in changes}
    return Review(
        missing=[
            _missing_from_checkpoint(name, inventory, origin) for name in inventory.missing if name not in changed
        ],
        outcomes=[outcome for outcome in reviewed if outcome.name not in changed],
        changes=changes,
    )


def _review_copy(inventory: Inventory, outcomes: list[Outcome], changes: list[Finding], unreadable: set[str]) -> Review:
    """Of files that were meant to be copied, excuse only those that mean exactly the same."""
    changed = {change.subject for change in changes if change.rule != rules.TOKENIZER_RESPELT.id} | unreadable
    tokenizer_is_same = changed.isdisjoint(folder.TOKENIZER_FILES)

    def means_the_same(name: str) -> bool:
        return tokenizer_is_same if name in folder.TOKENIZER_FILES else name not in changed

    def has_moved(name: str) -> bool:
        return name in _MOVABLE and tokenizer_is_same and inventory.copy.has(folder.TOKENIZER_CONFIG)

    reviewed = [
        _saved_anew(outcome) if outcome.name in _UNDERSTOOD and means_the_same(outcome.name) else outcome
        for outcome in outcomes
    ]
    missing = [_moved(name) if has_moved(name) else _missing(name, inventory) for name in inventory.missing]
    # A tokenizer that behaves otherwise has the same rules on every route, in place of the one for changed bytes.
    differing = {outcome.name for outcome in outcomes if outcome.is_changed and folder.is_of_tokenizer(outcome.name)}
    faults = [
        replace(change, formerly=rules.SIDE_FILE_CHANGED.id)
        for change in changes
        if change.severity is Severity.ERROR and change.subject in differing and not unreadable
    ]
    explained = {fault.subject for fault in faults}
    return Review(missing, [outcome for outcome in reviewed if outcome.name not in explained], faults)


def _saved_anew(outcome: Outcome) -> Outcome:
    if outcome.is_changed:
        return outcome.excused("it was saved anew, and means the same as the source's")
    return outcome


def _against_checkpoint(outcome: Outcome, unreadable: set[str]) -> Outcome:
    if outcome.name == folder.CONFIG and outcome.is_changed and outcome.name not in unreadable:
        return outcome.excused("it was saved anew; the metadata step compares its settings")
    if outcome.name in _UNDERSTOOD and not unreadable:
        return _saved_anew(outcome)
    if outcome.is_changed and outcome.name.lower().endswith(_DOCUMENT_ENDINGS):
        return outcome.excused("it differs from the source's, but no loader reads it")
    return outcome


def _moved(name: str) -> Finding:
    return rules.SIDE_FILE_REFORMATTED.at(name, "it is gone, and the other tokenizer files say the same without it")


def _missing(name: str, inventory: Inventory, severity: Severity = Severity.ERROR) -> Finding:
    message = f"it is in {inventory.source.root.as_posix()} but not in {inventory.copy.root.as_posix()}"
    return rules.SIDE_FILE_MISSING.at(name, message, severity=severity)


def _missing_from_checkpoint(name: str, inventory: Inventory, origin: Origin) -> Finding:
    from validator.steps.side_files.processors import PROCESSOR, has_processor_part

    copy = inventory.copy
    if name in folder.TOKENIZER_FILES and copy.has_vocabulary:
        return _missing_from_tokenizer(name, inventory)
    if name in folder.PROCESSOR_CONFIGS and has_processor_part(copy, name):
        return rules.SIDE_FILE_REFORMATTED.at(name, f"it is gone, and {PROCESSOR} holds its settings")
    is_needed = name in folder.TOKENIZER_FILES or name.endswith(_NEEDED_ENDINGS)
    if origin is Origin.EXPORTED or not is_needed:
        return _missing(name, inventory, Severity.NOTE)
    # Not every script or module in a repository is one that the model loads.
    is_certain = name in folder.TOKENIZER_FILES or name in folder.PROCESSOR_CONFIGS
    was_merged = name in folder.PROCESSOR_CONFIGS and any(map(copy.has, folder.PROCESSOR_CONFIGS))
    return _missing(name, inventory, Severity.ERROR if is_certain and not was_merged else Severity.WARNING)


def _missing_from_tokenizer(name: str, inventory: Inventory) -> Finding:
    """Judge a missing file of a tokenizer that is otherwise there, and whose meaning was compared as far as it goes."""
    both_are_complete = inventory.source.has(folder.TOKENIZER) and inventory.copy.has(folder.TOKENIZER)
    if name in folder.SENTENCEPIECE_MODELS and not both_are_complete:
        return rules.SIDE_FILE_NOT_COMPARED.at(name, "the model has the tokenizer in another form only")
    if name in (folder.TOKENIZER, folder.TOKENIZER_CONFIG):
        return _missing(name, inventory, Severity.WARNING)
    return _moved(name)
