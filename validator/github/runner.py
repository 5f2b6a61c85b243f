"""Talking to the runner: the log, annotations, outputs and the job summary."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TextIO

from validator.render.escape import MAX_NAME, printable
from validator.render.markdown.full import markdown
from validator.render.view.types import Cause, ModelView, ReportView
from validator.report import Severity, and_more, first_few
from validator.report.summary import WEIGHTS_NOT_CHECKED

# A larger summary is dropped whole.
MAX_SUMMARY_BYTES = 2**20
# The runner keeps ten annotations of each level for a step. Some warnings are left for what is not a finding.
MAX_ANNOTATIONS = {Severity.ERROR: 10, Severity.WARNING: 6}


@dataclass(frozen=True)
class Runner:
    environ: Mapping[str, str] = field(repr=False)
    token: str = field(repr=False)
    stream: TextIO = field(default_factory=lambda: sys.stdout)

    def _print(self, text: str) -> None:
        if self.token:
            text = text.replace(self.token, "***")
        with suppress(OSError):
            print(text, file=self.stream, flush=True)

    def say(self, line: str) -> None:
        self._print(f"quantvet: {printable(line)}")

    def log(self, text: str) -> None:
        """Print text that quotes a model, with the runner's commands switched off around it."""
        resume = os.urandom(16).hex()
        self._print(f"::stop-commands::{resume}\n{text.rstrip()}\n::{resume}::")

    def annotate(self, level: str, *lines: str, title: str = "quantvet", file: str | None = None) -> None:
        properties = {"file": file, "title": title}
        named = ",".join(f"{key}={_property(value)}" for key, value in properties.items() if value)
        self._print(f"::{level} {named}::" + "%0A".join(map(_data, lines)))

    def annotate_findings(self, view: ReportView) -> None:
        """Make an annotation for each cause in each model, and one for all models whose weights were not checked."""
        self._annotate_unchecked([model for model in view.models if model.why_unchecked])
        real_files = {model.path for family in view.families for model in family.models}
        for severity, most in MAX_ANNOTATIONS.items():
            found = [(model, cause) for model in view.models for cause in model.causes if cause.severity is severity]
            for model, cause in found[:most]:
                file = model.path if model.path in real_files else None
                self.annotate(severity.value, _problem(model, cause), f"Fix: {cause.fix}", title=cause.rule, file=file)

    def _annotate_unchecked(self, models: Sequence[ModelView]) -> None:
        if not models:
            return
        first = models[0]
        # A team that accepts models without a source is reminded of it, but not warned.
        level = "notice" if all(model.unchecked_by_choice for model in models) else "warning"
        paths = first_few([model.path for model in models])
        message = f"{WEIGHTS_NOT_CHECKED} in {paths}: {first.why_unchecked}"
        self.annotate(level, message, title=WEIGHTS_NOT_CHECKED, file=first.path)

    def set_outputs(self, outputs: Mapping[str, str]) -> None:
        self._append("GITHUB_OUTPUT", "".join(_assignment(name, value) for name, value in outputs.items()))

    def add_summary(self, view: ReportView) -> None:
        try:
            used = os.path.getsize(self.environ.get("GITHUB_STEP_SUMMARY", ""))
        except OSError:
            used = 0
        gap = "\n" if used else ""
        self._append("GITHUB_STEP_SUMMARY", gap + markdown(view, MAX_SUMMARY_BYTES - used - len(gap)))

    def _append(self, variable: str, text: str) -> None:
        if not (path := self.environ.get(variable)):
            return
        try:
            with open(path, "ab") as file:
                file.write(text.encode("utf-8", "backslashreplace"))
        except OSError as error:
            self.annotate("warning", f"The file of {variable} cannot be written: {error.strerror}.")


def _problem(model: ModelView, cause: Cause) -> str:
    """A binary file has no line to show an annotation at, so the text names the path."""
    first = cause.every[0]
    others = sum(1 + len(occurrence.others) for occurrence in cause.every) - 1
    place = and_more(printable(first.place, MAX_NAME), others)
    if first.place == model.path:
        return f"{place}: {first.message}"
    return f"{model.path}: {place}: {first.message}"


def _assignment(name: str, value: str) -> str:
    if value.isprintable():
        return f"{name}={value}\n"
    delimiter = f"quantvet-{os.urandom(16).hex()}"
    return f"{name}<<{delimiter}\n{value}\n{delimiter}\n"


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
