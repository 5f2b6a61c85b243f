"""Talking to the runner: the log, annotations, outputs and the job summary."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TextIO

from validator.render.escape import MAX_NAME, printable
from validator.render.markdown import markdown
from validator.report import Report, Severity, by_rule, total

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
        with suppress(OSError):
            print(text.replace(self.token, "***") if self.token else text, file=self.stream, flush=True)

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

    def annotate_findings(self, report: Report) -> None:
        """One annotation for each rule of each model. A binary file has no line to show it at, so it names the path."""
        for severity, most in MAX_ANNOTATIONS.items():
            groups = [(model, group) for model in report.models for group in by_rule(model.findings, severity)]
            for model, group in groups[:most]:
                first, others = group[0], total(group) - 1
                subject = printable(first.subject, MAX_NAME) + (f" and {others:,} more" if others else "")
                where = subject if first.subject == model.quantized else f"{model.quantized}: {subject}"
                self.annotate(
                    severity.value,
                    f"{where}: {first.message}",
                    f"Fix: {first.hint}",
                    title=first.rule,
                    file=None if model.is_placeholder else model.quantized,
                )

    def set_outputs(self, outputs: Mapping[str, str]) -> None:
        end = f"quantvet-{os.urandom(16).hex()}"
        lines = (
            f"{name}={value}\n" if value.isprintable() else f"{name}<<{end}\n{value}\n{end}\n"
            for name, value in outputs.items()
        )
        self._append("GITHUB_OUTPUT", "".join(lines))

    def add_summary(self, report: Report) -> None:
        used = 0
        with suppress(OSError):
            used = os.path.getsize(self.environ.get("GITHUB_STEP_SUMMARY", ""))
        self._append("GITHUB_STEP_SUMMARY", "\n" * bool(used) + markdown(report, MAX_SUMMARY_BYTES - used - 1))

    def _append(self, variable: str, text: str) -> None:
        if not (path := self.environ.get(variable)):
            return
        try:
            with open(path, "ab") as file:
                file.write(text.encode("utf-8", "backslashreplace"))
        except OSError as error:
            self.annotate("warning", f"The file of {variable} cannot be written: {error.strerror}.")


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
