"""When a finding is the one that a baseline has too."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from validator.report.facts.auxiliary import AuxiliaryFacts
from validator.report.findings import Finding
from validator.report.names import StepName
from validator.report.types import ModelReport

# They compare files and settings, so one subject can have many differences, and a message holds no measured figure.
_COMPARING_STEPS = (StepName.AUXILIARY, StepName.METADATA)
# Keys, numbers and quoted values: what stays of a message when another version words it anew.
_DATA = re.compile(r'"[^"]*"|[\w.\[\]-]*[\d_][\w\[\]]*|\b(?:true|false)\b')
_CUT_SHORT = re.compile(r"\bmore\b|\.\.\.")


class Identity(NamedTuple):
    rule: str
    subject: str
    difference: str = ""
    """Empty for a fault of a tensor, which stays the same one while its figures move."""


class Identities:
    """Names the faults of a model, in terms that the other of the two reports can have too."""

    def __init__(self, model: ModelReport, other: ModelReport) -> None:
        self._roles = {model.quantized: "\0model", model.source: "\0source"}
        folders = model.facts(AuxiliaryFacts) or AuxiliaryFacts()
        self._paths = {model.quantized, model.source, folders.source_model_dir, folders.quantized_model_dir}
        own, theirs = model.provenance, other.provenance
        self._is_worded_alike = bool(own and theirs and own.version == theirs.version)
        # A subject of `metadata` is one key, so between versions it says enough.
        steps = _COMPARING_STEPS if self._is_worded_alike else (StepName.AUXILIARY,)
        self._comparing = {finding.rule for step in model.steps if step.step in steps for finding in step.findings}
        self._fingerprints = {file.name: file.fingerprint for file in own.quantized_files} if own and theirs else {}

    def place(self, rule: str, subject: str) -> Identity:
        """A finding about a whole model stays the same when the model moves."""
        return Identity(rule, self._roles.get(subject, subject))

    def of(self, finding: Finding, subject: str, rule: str) -> set[Identity]:
        place = self.place(rule, subject)
        if finding.rule not in self._comparing and not subject.endswith(".json"):
            return {place}
        return {place, *(place._replace(difference=each) for each in self._differences(finding, subject))}

    def _differences(self, finding: Finding, subject: str) -> Iterator[str]:
        has_message = subject == finding.subject and subject not in finding.also
        if has_message:
            listed = finding.related if self._is_worded_alike else ()
            yield from map(self._comparable, listed or finding.message.split("; "))
        # Of settings the message names each difference. Of any other file it only says that there is one.
        names_all = (
            has_message and subject.endswith(".json") and (finding.related or not _CUT_SHORT.search(finding.message))
        )
        if not names_all and subject in self._fingerprints:
            yield self._fingerprints[subject]

    def _comparable(self, text: str) -> str:
        text = " ".join(word for word in text.split() if word not in self._paths)
        return text if self._is_worded_alike else " ".join(sorted(set(_DATA.findall(text))))
